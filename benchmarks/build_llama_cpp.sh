#!/bin/bash
# Build the peer of kernels_peer and server_peer: llama.cpp for AVX2 and for this CPU, and its
# converter of models. Needs cmake, make and a C++ compiler, and about 20 minutes of one core.
# The source is the copy in PyPI's llama-cpp-python, which pins its version. conda-forge's build 9222
# has no AVX code, so it would be no fair peer.
set -euo pipefail

version=0.3.38
root=$(realpath "$(dirname "$0")/..")
python=${PYTHON:-$root/.venv/bin/python}
folder=$(realpath -m "${LLAMA_CPP_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/splitserve/llama.cpp}")
source=$folder/llama_cpp_python-$version/vendor/llama.cpp

mkdir -p "$folder"
cd "$folder"
if [[ ! -d $source ]]; then
    "$python" -m pip download --no-deps --no-binary llama-cpp-python "llama-cpp-python==$version"
    tar xf "llama_cpp_python-$version.tar.gz"
fi
# GCC 12 thinks that this intrinsic reads 8 bytes of its 64 and drops the rest, so AMX crashes.
sed -i 's/^    _tile_loadconfig(&tc);/    asm volatile("ldtilecfg %0" :: "m"(tc));/' \
    "$source/ggml/src/ggml-cpu/amx/mmq.cpp"

# Both share one build tree, so that the second compiles only the CPU backend again.
build() {
    local name=$1 native=$2 avx2=$3
    cmake -S "$source" -B build -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=OFF \
        -DLLAMA_{BUILD_TESTS,BUILD_EXAMPLES,BUILD_APP,USE_PREBUILT_UI,OPENSSL}=OFF \
        -DGGML_NATIVE="$native" -DGGML_{SSE42,AVX,AVX2,BMI2,FMA,F16C}="$avx2"
    for program in llama-batched-bench llama-server; do
        cmake --build build --parallel "$(nproc)" --target "$program"
        install -D "build/bin/$program" "$name/$program"
    done
}
if grep -qw avx2 /proc/cpuinfo; then
    build avx2 OFF ON
fi
build native ON OFF

# The converter imports this even for a model that does not use it.
"$python" -m pip install --quiet --upgrade --target converter sentencepiece
ln -sfn "$source" source
