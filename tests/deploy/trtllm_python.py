"""A Python in which the real `dynamo.trtllm` runs, over an engine of ours in TensorRT-LLM's place.

The engine keeps to TensorRT-LLM's hand-off as Dynamo's handlers use it: a prefill keeps its "KV",
here a file in the folder `kv_folder`, until a decode takes it; decode repeats the first token;
and each output holds every token so far. `options-*` beside that folder has the last parameters.
"""

import asyncio
import dataclasses
import importlib.abc
import importlib.machinery
import json
import os
import runpy
import sys
import uuid
import zlib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import yaml

_ABSENT = ("tensorrt_llm", "torch", "transformers", "safetensors", "blake3", "PIL", "nixl", "redis")
_PREFILL_S = 0.4
_TOKEN_S = 0.02


def answer_to(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(259 + zlib.crc32(json.dumps(tokens).encode()) % 60)
    return tokens[len(prompt) :]


@dataclasses.dataclass
class DisaggregatedParams:
    request_type: str | None = None
    disagg_request_id: int | None = None
    first_gen_tokens: list[int] | None = None
    opaque_state: bytes | None = None


@dataclasses.dataclass
class SamplingParams:
    max_tokens: int = 32
    temperature: float | None = None
    stop_token_ids: list[int] | None = None
    # Dynamo's health check sets these.
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    min_p: float | None = None
    min_tokens: int | None = None
    logprobs: int | None = None
    guided_decoding: dict | None = None


class LLM:
    def __init__(self, *, kv_folder, cache_transceiver_config=None, **settings):
        self.args = SimpleNamespace(**settings)
        self._kv_folder = Path(kv_folder)
        self._hands_off = cache_transceiver_config is not None

    def generate_async(self, *, inputs, sampling_params, disaggregated_params, **options):
        params = disaggregated_params or DisaggregatedParams("context_and_generation")
        if (self._kv_folder.parent / f"hang-{os.getpid()}").exists():
            return _Hung()
        assert self._hands_off or params.request_type == "context_and_generation"
        assert self.args.guided_decoding_backend or not sampling_params.guided_decoding
        seen = json.dumps(dataclasses.asdict(sampling_params), default=str)
        (self._kv_folder.parent / f"options-{params.request_type}").write_text(seen)
        return _Generation(list(inputs), sampling_params, params, self._kv_folder)

    async def get_stats_async(self, timeout):
        yield {"numActiveRequests": len(list(self._kv_folder.iterdir()))}

    def shutdown(self):
        pass


def _logprobs_of(token):
    return {token: SimpleNamespace(logprob=-token / 1000, rank=1, decoded_token=f" w{token}")}


class _Hung:
    def abort(self):
        pass

    async def __aiter__(self):
        yield await asyncio.Future()


class _Generation:
    def __init__(self, prompt, sampling, params, kv_folder):
        self._prompt, self._max_tokens, self._params = prompt, sampling.max_tokens, params
        self._has_logprobs = bool(sampling.logprobs)
        self._kv = kv_folder / str(params.disagg_request_id)
        self._is_aborted = False

    def abort(self):
        self._is_aborted = True

    async def __aiter__(self):
        params, tokens = self._params, answer_to(self._prompt, self._max_tokens)
        if params.request_type == "generation_only":
            assert self._kv.read_bytes() == params.opaque_state == json.dumps(self._prompt).encode()
            assert params.first_gen_tokens == tokens[:1]
            self._kv.unlink()
        elif params.request_type == "context_only":
            state = json.dumps(self._prompt).encode()
            self._kv.write_bytes(state)
            params = dataclasses.replace(params, first_gen_tokens=tokens, opaque_state=state)
            await asyncio.sleep(_PREFILL_S)
        for count in range(1, len(tokens) + 1):
            reason = "cancelled" if self._is_aborted else "length" if count == len(tokens) else None
            output = SimpleNamespace(
                token_ids=tokens[:count],
                finish_reason=reason,
                stop_reason=None,
                logprobs=self._has_logprobs and [*map(_logprobs_of, tokens[:count])],
                disaggregated_params=params,
            )
            yield SimpleNamespace(outputs=[output], finished=bool(reason), cached_tokens=0)
            if reason:
                return
            await asyncio.sleep(_TOKEN_S)


_DEFINED = {
    "LLM": LLM,
    "LogitsProcessor": object,
    "DisaggregatedParams": DisaggregatedParams,
    "SamplingParams": SamplingParams,
    "GuidedDecodingParams": dict,
    "RequestError": type("RequestError", (RuntimeError,), {}),
    "BuildConfig": SimpleNamespace(model_fields=MagicMock()),
    "device_count": lambda: 1,
    "get_global_disagg_request_id": lambda machine_id: uuid.uuid4().int >> 65,
    "update_llm_args_with_extra_options": lambda settings, path: (
        settings | yaml.safe_load(Path(path).read_text())
    ),
}


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Each module of the absent packages has the names above, and a mock for any other."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in _ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(**_DEFINED, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


if __name__ == "__main__":
    _DEFINED["BuildConfig"].model_fields.__getitem__.return_value = SimpleNamespace(default=1)
    sys.meta_path.insert(0, _StandIns())
    assert sys.argv[1] == "-m"
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__")
