"""What SGLang needs in order to run on a CPU beside vLLM's packages. Every process imports this.

The stand-ins are for imports only: calling anything in one is an error.
"""

import importlib.machinery
import sys
import types

import transformers.utils
from nixl_cu12 import _bindings

_MEDIA = ("torchvision", "torchaudio", "torchcodec")
_ABSENT = (*_MEDIA, "sgl_kernel", "IPython", "sglang.srt.multimodal.processors.qwen_vl")


class _Missing(type):
    def __call__(cls, *arguments, **options):
        raise NotImplementedError(f"{cls.__name__} is a stand-in, and may only be imported")

    def __getattr__(cls, name):
        return _missing(cls.__name__, name)


def _missing(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Missing(f"{owner}.{name}", (), {})


class _StandIns:
    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{each}.") for each in _ABSENT):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = lambda name: _missing(module.__name__, name)


# Transformers remembers these answers, which it must get before there are stand-ins.
for package in _MEDIA:
    getattr(transformers.utils, f"is_{package}_available")()
sys.meta_path.insert(0, _StandIns())

# As it is imported, SGLang registers image processors with Transformers, which needs torchvision.
registry = sys.modules["sglang.srt.configs.utils"] = types.ModuleType("sglang.srt.configs.utils")
registry.register_processor = registry.register_image_processor = lambda *classes: None

# SGLang tells NIXL that its KV is in a GPU's memory.
_bindings.VRAM_SEG = _bindings.DRAM_SEG
