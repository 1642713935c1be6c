PYTHON ?= python3
BIN := .venv/bin
VLLM_ENV ?= .venv-vllm
KUBERNETES_ENV ?= .venv-kubernetes
# A benchmark is a module that records rows in docs/benchmarks.md.
BENCHMARKS ?= $(basename $(notdir $(shell grep -l '^from benchmarks.table import.*record' benchmarks/*.py)))
# These run with both sides held to AVX2, and a second time unless that is all the CPU has.
AT_AVX2 := $(filter kernels kernels_peer server_peer,$(BENCHMARKS))
ONLY_AVX2 := $(shell grep -qw avx2 /proc/cpuinfo && ! grep -qw avx512f /proc/cpuinfo && echo yes)
NATIVE := $(filter-out $(if $(ONLY_AVX2),$(AT_AVX2)),$(BENCHMARKS))

.PHONY: install demo test vllm-env test-vllm test-sglang test-kubernetes lint bench constraints
.PHONY: gpu-check gpu-sweep gpu-sweep-pack

install: .venv/installed

# ai-dynamo is for tests only (NVIDIA's mocker and argument parser), which need none of the
# packages that it would bring.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps ai-dynamo==1.6.1
	touch $@

demo: install
	$(BIN)/splitserve sweep examples/demo.toml --out results/demo

# Many tests wait for processes, so two run at once. A file's tests share their deployments.
test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# vLLM for the CPU, in a third party's build: for tests and benchmarks only.
vllm-env: $(VLLM_ENV)/installed

$(VLLM_ENV)/installed: $(wildcard tests/vllm/environment/*)
	tests/vllm/environment/create.sh $(PYTHON) $(VLLM_ENV)
	touch $@

VLLM_TESTS ?= tests/vllm
test-vllm: install vllm-env
	SPLITSERVE_TEST_VLLM=$(abspath $(VLLM_ENV))/bin/python $(BIN)/pytest $(VLLM_TESTS)

# SGLang lies in the same environment. Its tests have no network, so the model is fetched first.
SGLANG_TESTS ?= tests/sglang
test-sglang: install vllm-env
	$(BIN)/python -m deploy.targets.download HuggingFaceTB/SmolLM2-135M-Instruct
	SPLITSERVE_TEST_SGLANG=$(abspath $(VLLM_ENV))/bin/python \
		tests/sglang/isolated.sh $(BIN)/pytest $(SGLANG_TESTS)

# Kubernetes' control plane, from conda-forge. SPLITSERVE_TEST_DATA must hold Dynamo's CRDs.
$(KUBERNETES_ENV)/installed:
	micromamba create --quiet --yes --prefix $(abspath $(KUBERNETES_ENV)) --channel conda-forge \
		kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd
	touch $@

test-kubernetes: install $(KUBERNETES_ENV)/installed
	SPLITSERVE_TEST_KUBERNETES=$(abspath $(KUBERNETES_ENV))/bin $(BIN)/pytest tests/kubernetes

# Needs only torch, Triton and numpy. Without .venv, msgspec is put in build/.
GPU_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check:
	$(GPU_PYTHON) -c "import msgspec" 2>/dev/null || test -d build/gpu-check/msgspec \
		|| $(GPU_PYTHON) -m pip install --quiet --constraint constraints.txt --target build/gpu-check msgspec
	PYTHONPATH=build/gpu-check:$$PYTHONPATH $(GPU_PYTHON) -m benchmarks.gpu_check --out results/gpu-check.json

# With a pack and no .venv, as on a machine with no network, it runs from the pack.
PACK := build/gpu-sweep.tar.xz
FROM_PACK := $(if $(wildcard .venv/installed),,$(wildcard $(PACK)))
gpu-sweep: $(if $(FROM_PACK),,install)
ifdef FROM_PACK
	rm -rf build/gpu-sweep
	$(PYTHON) -m tarfile --extract $(PACK) build/gpu-sweep
	PYTHONPATH="$(CURDIR):$(CURDIR)/build/gpu-sweep" exec $(PYTHON) -m benchmarks.gpu_sweep
else
	$(BIN)/python -m benchmarks.gpu_sweep
endif

PACK_PYTHON ?= 3.12
PACK_DEVICES ?= h100 h200
gpu-sweep-pack: install
	$(BIN)/python -m benchmarks.gpu_sweep.pack --out $(PACK) \
		--python-version $(PACK_PYTHON) --devices $(PACK_DEVICES)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	@failed=; for name in $(NATIVE) $(patsubst %,"% --avx2",$(AT_AVX2)); do \
		echo "== $$name"; $(BIN)/python -m benchmarks.$$name || failed="$$failed $$name"; \
	done; test -z "$$failed" || { echo "failed:$$failed" >&2; exit 1; }

# Pin what .venv holds now. torch brings its own CUDA packages, at versions of its choosing.
constraints:
	$(BIN)/pip freeze --exclude-editable --exclude ai-dynamo | sed 's/+.*//' \
		| grep -Eiv '^(nvidia-|cuda-|triton)' > constraints.txt
