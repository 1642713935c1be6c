"""A Python in which Dynamo's real SGLang handlers run, over an engine of ours in SGLang's place.

The engine blocks as SGLang's does (`srt/disaggregation/` in 0.5.21). Prefill computes only once
decode has joined its room, on the rank `room % N` unless another is named. Decode waits for KV from
that rank, and gives every token. A side that is left alone waits until it is aborted.

Workers meet through files in the folder that `SGLANG_ROOMS` names. Each request holds `held-*`,
and its rank is logged in `ranks`. `hold` stops prefill, `fail` makes decode give an error, and
`say` has the tokens to answer with. `options-MODE` has the last sampling parameters.
"""

import argparse
import asyncio
import dataclasses
import json
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.deploy import trtllm_python
from tests.deploy.trtllm_python import answer_to

_TOKEN_S = 0.01
_NUM_DRAFTS = 2  # so a chunk has three tokens


@dataclasses.dataclass
class RequestTimes:
    api_server_dispatch_finish_time: float = 1.0


class Engine:
    def __init__(self, flags):
        self._flags, self._rooms, self._requests = flags, Path(os.environ["SGLANG_ROOMS"]), {}
        self.server_args = flags
        self.tokenizer_manager = SimpleNamespace(
            server_args=flags, rid_to_state=self._requests, abort_request=self._abort
        )

    async def async_generate(self, *, input_ids, sampling_params, rid, **options):
        (self._rooms / f"options-{self._flags.disaggregation_mode}").write_text(
            json.dumps(sampling_params)
        )
        return self._generate(input_ids, sampling_params["max_new_tokens"], rid, options)

    def _abort(self, rid, abort_all):
        if rid in self._requests:
            self._requests[rid].is_aborted = True

    async def _generate(self, prompt, max_tokens, rid, options):
        state = self._requests[rid] = SimpleNamespace(is_aborted=False, time_stats=RequestTimes())
        mode, room = self._flags.disaggregation_mode, options.get("bootstrap_room")
        held = self._rooms / f"held-{os.getpid()}-{mode}-{room or rid}"
        held.touch()

        async def until(condition):
            while not (state.is_aborted or condition()):
                await asyncio.sleep(0.005)
            return not state.is_aborted

        def output(tokens, reason=None):
            meta_info = {"id": rid, "finish_reason": reason}
            if options.get("return_logprob"):
                meta_info["output_token_logprobs"] = [(-token / 1000, token) for token in tokens]
            return {"output_ids": tokens, "meta_info": meta_info}

        try:
            if mode == "prefill":
                await self._prefill(prompt, room, options["data_parallel_rank"], until)
                yield output([0], {"type": "abort" if state.is_aborted else "length"})
                return
            if mode == "decode":
                kv = self._rooms / f"kv-{room}-from-{room % self._num_prefill_ranks()}"
                if await until(lambda: kv.exists() and kv.stat().st_size):
                    assert json.loads(kv.read_text()) == prompt
            tokens, script = answer_to(prompt, max_tokens), self._rooms / "say"
            if script.exists():
                tokens = json.loads(script.read_text())
            while tokens and not state.is_aborted:
                if (self._rooms / "fail").exists():
                    held.unlink()
                    yield output([0], json.loads((self._rooms / "fail").read_text()))
                fresh, tokens = tokens[: 1 + _NUM_DRAFTS], tokens[1 + _NUM_DRAFTS :]
                yield output(fresh, None if tokens else {"type": "length"})
                await asyncio.sleep(_TOKEN_S)
            if tokens:
                yield output([], {"type": "abort"})
        finally:
            held.unlink(missing_ok=True)
            del self._requests[rid]

    async def _prefill(self, prompt, room, named_rank, until):
        rank = room % self._flags.dp_size if named_rank is None else named_rank
        has_joined = await until(lambda: list(self._rooms.glob(f"held-*-decode-{room}")))
        if has_joined and await until(lambda: not (self._rooms / "hold").exists()):
            with (self._rooms / "ranks").open("a") as log:
                print(rank, file=log)
            (self._rooms / f"kv-{room}-from-{rank}").write_text(json.dumps(prompt))

    def _num_prefill_ranks(self):
        return int(os.environ["SGLANG_PREFILL_RANKS"])


async def serve(flags):
    from dynamo.common.constants import DisaggregationMode
    from dynamo.runtime import DistributedRuntime
    from dynamo.sglang.request_handlers import DecodeWorkerHandler, PrefillWorkerHandler

    loop, mode = asyncio.get_running_loop(), flags.disaggregation_mode
    runtime = DistributedRuntime(loop, os.environ["DYN_DISCOVERY_BACKEND"], "tcp")
    config = SimpleNamespace(
        serving_mode=DisaggregationMode[mode.upper()],
        server_args=flags,
        dynamo_args=SimpleNamespace(use_sglang_tokenizer=False),
    )
    kind = PrefillWorkerHandler if mode == "prefill" else DecodeWorkerHandler
    handler = kind(Engine(flags), config, None)
    endpoint = runtime.endpoint(flags.endpoint.removeprefix("dyn://"))
    stopping = asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    serving = asyncio.ensure_future(endpoint.serve_endpoint(handler.generate))
    await stopping.wait()
    await endpoint.unregister_endpoint_instance()
    serving.cancel()
    os._exit(0)


class _Address:
    def __init__(self, host, port):
        self.to_host_port_str = lambda: f"{host}:{port}"


def main():
    assert sys.argv[1:3] == ["-m", "dynamo.sglang"]
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--endpoint")
    parser.add_argument("--disaggregation-mode", default="aggregated")
    parser.add_argument("--dp-size", type=int, default=1)
    parser.set_defaults(
        disaggregation_bootstrap_port=1, dist_init_addr=None, skip_tokenizer_init=False
    )
    flags, _ = parser.parse_known_args(sys.argv[3:])
    trtllm_python._ABSENT += ("sglang",)
    trtllm_python._DEFINED |= {
        "APIServerReqTimeStats": RequestTimes,
        "VideoDecoderWrapper": type("VideoDecoderWrapper", (), {}),
        "GenerateReqInput": dict,
        "NetworkAddress": _Address,
        "get_local_ip_auto": lambda: "127.0.0.1",
    }
    sys.meta_path.insert(0, trtllm_python._StandIns())
    from dynamo.sglang.request_handlers import cancellation

    cancellation.resolved_server_args = lambda server_args: server_args
    asyncio.run(serve(flags))


if __name__ == "__main__":
    main()
