"""Run in the engine's Python: put each command through the checks that it would meet on a GPU.

Usage: check_commands.py ENGINE SM COMMANDS.json RESULTS.json. The engine is told which GPU it has,
and that its CUDA libraries are there. No kernel runs and no weight is read.

SGLang resolves and checks all its settings. vLLM does too, and then builds four layers of the model
without memory, which chooses their kernels and checks their shapes.
"""

import argparse
import json
import os
import sys
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch


def check_sglang(arguments, sm, memory_gb):
    from sglang.srt.arg_groups import memory_hook
    from sglang.srt.arg_groups.overrides import resolved_view
    from sglang.srt.layers import quantization
    from sglang.srt.runtime_context import override_platform
    from sglang.srt.server_args import ServerArgs

    # It registers this only where it finds a device.
    quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config
    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)

    def resolved(**changes):
        parsed, dynamos = parser.parse_known_args([*arguments, "--device", "cuda"])
        assert dynamos[::2] == ["--endpoint"], dynamos
        server_args = ServerArgs.from_cli_args(argparse.Namespace(**vars(parsed) | changes))
        server_args.resolve_once()
        server_args.check_server_args()
        return resolved_view(server_args)

    gpu = {"is_cuda": True, "has_flashinfer": True, "has_amx": False, "device_sm": sm}
    gpu |= dict.fromkeys(("is_sm90", "is_hopper_with_cuda_12_3"), sm == 90)
    gpu |= dict.fromkeys(("is_sm100", "is_sm100_or_sm110", "is_blackwell"), sm == 100)
    with (
        override_platform(**gpu, device_capability=divmod(sm, 10)),
        patch.object(torch.cuda, "get_device_capability", lambda *_: divmod(sm, 10)),
        patch.object(memory_hook, "get_device_memory_capacity", lambda _: memory_gb * 1e9 / 2**20),
    ):
        view, own = resolved(), resolved(mem_fraction_static=None)
        return {
            "block_size": view.page_size,
            "attention": view.attention_backend,
            "experts": view.moe_runner_backend,
            "exchange": view.moe_a2a_backend,
            "memory": view.mem_fraction_static,
            "own_memory": own.mem_fraction_static,
        }


class _CudaLibraries:
    """Stands in for those of NVIDIA's image. With the cubins there, vLLM looks for no download."""

    names = ("flashinfer", "flashinfer_cubin", "deep_gemm", "deep_ep", "vllm._C_stable_libtorch")
    names += ("vllm._flashmla_C", "vllm._flashmla_extension_C", "vllm.third_party.flashmla")
    names += ("cuda", "cutlass", "quack", "tilelang", "torchvision")
    names += ("vllm._flashkda_C", "vllm.vllm_flash_attn.cute")
    names += ("vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C")

    def find_spec(self, name, path, target=None):
        is_ours = any(f"{name}.".startswith(f"{each}.") for each in self.names)
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return MagicMock(__spec__=spec, __path__=[], __name__=spec.name)

    def exec_module(self, module):
        pass


class _WithoutMemory(torch.overrides.TorchFunctionMode):
    """Large tensors are made on the meta device, and the others on the CPU."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if function in (torch.empty, torch.zeros, torch.ones, torch.full):
            hollow = function(*arguments, **options | {"device": "meta"})
            if hollow.numel() > 2**16:
                return hollow
        if "device" in options:
            options["device"] = "cpu"
        return function(*arguments, **options)


class _Group(MagicMock):
    """A process group, as its first rank sees it."""

    rank = rank_in_group = local_rank = 0
    is_first_rank = is_last_rank = True


def give_vllm_a_gpu(sm):
    # These two must look for torchvision and cuda before there are stand-ins.
    import transformers.models.auto.image_processing_auto  # noqa: F401
    import tvm_ffi  # noqa: F401
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability

    sys.meta_path.insert(0, _CudaLibraries())
    torch.ops._C = torch.library.register_fake = MagicMock()
    torch.ops._flashkda_C = MagicMock(get_workspace_size=lambda *_, **__: 1)
    torch.cuda.Stream = torch.cuda.Event = MagicMock
    from vllm.platforms.cuda import CudaPlatformBase

    class Gpu(CudaPlatformBase):
        device_type = "cpu"
        get_device_capability = classmethod(lambda *_, **__: DeviceCapability(*divmod(sm, 10)))
        get_device_name = classmethod(lambda *_, **__: "GPU")
        get_device_total_memory = classmethod(lambda *_, **__: 2**37)
        num_compute_units = classmethod(lambda *_, **__: 132)
        is_cumem_allocator_available = classmethod(lambda *_: True)
        device_count = classmethod(lambda *_: 72)

    vllm.platforms.current_platform = Gpu()
    from vllm.model_executor.models import registry
    from vllm.v1.worker import workspace

    registry._run_in_subprocess = lambda inspect: inspect()  # where there would be no GPU
    workspace._manager = MagicMock(get_simultaneous=lambda *shapes: [MagicMock() for _ in shapes])


def check_vllm(arguments, sm, memory_gb):
    from dynamo.vllm.args import parse_args
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    engine_args = parse_args(arguments).engine_args
    engine_args.skip_tokenizer_init = engine_args.language_model_only = True
    config = engine_args.create_engine_config()
    config.model_config.hf_text_config.num_hidden_layers = 4
    parallel = config.parallel_config
    tp, dp = parallel.tensor_parallel_size, parallel.data_parallel_size
    sizes = {"_TP": tp, "_DP": dp, "_EP": tp * dp, "_WORLD": tp * dp}
    sizes |= dict.fromkeys(("_PP", "_PCP", "_DCP"), 1)
    groups = {name: _Group(world_size=size) for name, size in sizes.items()}
    with (
        patch.multiple(parallel_state, **groups),
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        _WithoutMemory(),
    ):
        model = initialize_model(config)
    found = {"block_size": config.cache_config.block_size, "exchange": parallel.all2all_backend}
    for module in model.modules():
        backend = getattr(module, "attn_backend", None) or getattr(module, "backend_cls", None)
        if hasattr(backend, "get_name"):
            found["attention"] = backend.get_name()
        if experts := getattr(getattr(module, "quant_method", None), "experts_cls", None):
            found["experts"] = experts.__name__
    return found


if __name__ == "__main__":
    engine, sm, commands, out = sys.argv[1:]
    check, results = {"vllm": check_vllm, "sglang": check_sglang}[engine], {}
    if engine == "vllm":
        give_vllm_a_gpu(int(sm))
    for name, command in json.loads(Path(commands).read_text()).items():
        with patch.dict(os.environ, command.pop("environment")):
            try:
                results[name] = check(**command, sm=int(sm))
            except Exception as error:
                traceback.print_exc()
                results[name] = {"error": repr(error)}
    Path(out).write_text(json.dumps(results))
