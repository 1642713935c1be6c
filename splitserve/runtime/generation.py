"""From a request to the sequence that a worker of ours generates."""

import contextlib
from array import array
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.engine.grammar import GrammarCompiler, grammar_error
from splitserve.engine.load import read_vocab_size, reads_weights
from splitserve.engine.logits import LogitsOptions, Logprobs, SequenceLogits
from splitserve.engine.runner import Sampling
from splitserve.engine.sequence import Sequence
from splitserve.errors import BadInput
from splitserve.runtime.dynamo_adapter import Body, Send
from splitserve.runtime.requests import (
    ALL_OPTIONS,
    OPTIONS_WITHOUT_LOGITS,
    Request,
    fresh_seed,
)

_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_PLAIN = LogitsOptions()
# Decode repeats prefill's token, so this key of `disaggregated_params` has what goes with it.
_FIRST_LOGPROBS = "first_logprobs"


class SequenceBuilder:
    def __init__(self, deployment: Deployment, group: WorkerGroup) -> None:
        folder, has_logits = Path(deployment.checkpoint), reads_weights(deployment)
        self._max_seq_len = deployment.max_seq_len
        self._vocab_size = read_vocab_size(folder)
        self._supported = ALL_OPTIONS if has_logits else OPTIONS_WITHOUT_LOGITS
        self._compiler = GrammarCompiler(folder, self._vocab_size) if has_logits else None

    @contextlib.asynccontextmanager
    async def open(self, request: Request, send: Send) -> AsyncIterator[tuple[Sequence, Send]]:
        """The sequence, and where its chunks go."""
        request.check_options(self._supported)
        max_tokens = request.max_tokens(self._max_seq_len)
        request.check_vocabulary(self._vocab_size)
        tokens = array("i", request.token_ids)
        processor = await self._processor(request, tokens)
        sequence = Sequence(tokens, max_tokens, _sampling(request, processor), request.stop_ids)
        if processor is None:
            yield sequence, send
            return
        yield sequence, _sender(request, sequence, processor, send)
        if processor.failure is not None:
            raise grammar_error(processor.failure)

    async def _processor(self, request: Request, tokens: "array[int]") -> SequenceLogits | None:
        given = request.sampling_options
        stop_ids = frozenset(each for each in request.stop_ids if each < self._vocab_size)
        options = LogitsOptions(
            **{name: given[name] for name in _PENALTIES if given.get(name) is not None},
            min_tokens=(request.stop_conditions.min_tokens or 0) if stop_ids else 0,
            num_top_logprobs=request.output_options.get("logprobs"),
        )
        guided = given.get("guided_decoding")
        if options == _PLAIN and not guided:
            return None
        eos_ids, grammar = stop_ids.intersection(request.eos_token_ids), None
        if self._compiler is None and stop_ids != eos_ids:
            raise BadInput("an emulated engine cannot hold back stop_token_ids until min_tokens")
        if guided and self._compiler:
            grammar = await self._compiler.compile(guided, eos_ids, request.num_choices)
        return SequenceLogits(options, tokens, request.num_answered, stop_ids, grammar)


def _sampling(request: Request, processor: SequenceLogits | None) -> Sampling:
    given = {name: value for name, value in request.sampling_options.items() if value is not None}
    return Sampling(
        temperature=given.get("temperature", 1.0),
        top_k=given["top_k"] if given.get("top_k", 0) > 0 else None,
        top_p=given.get("top_p", 1.0),
        seed=given["seed"] % 2**64 if "seed" in given else fresh_seed(),
        min_p=given.get("min_p", 0.0),
        processor=processor,
    )


def _sender(request: Request, sequence: Sequence, processor: SequenceLogits, send: Send) -> Send:
    """Adds log-probabilities to each chunk, and sends nothing once the grammar has failed."""
    position = len(sequence.tokens)
    handoff = (request.prefill_result or {}).get("disaggregated_params")
    if isinstance(handoff, dict) and _FIRST_LOGPROBS in handoff:
        processor.logprobs[position] = msgspec.convert(handoff[_FIRST_LOGPROBS], Logprobs)

    def send_with_logprobs(chunk: Body) -> None:
        nonlocal position
        if processor.failure is not None:
            return
        if processor.is_spent:
            sequence.sampling = msgspec.structs.replace(sequence.sampling, processor=None)
        start, position = position, position + len(chunk["token_ids"])
        if start in processor.logprobs:
            found = [processor.logprobs.pop(each) for each in range(start, position)]
            chunk["log_probs"] = [each.sampled for each in found]
            chunk["top_logprobs"] = [_alternatives(each) for each in found]
            if "disaggregated_params" in chunk:
                chunk["disaggregated_params"][_FIRST_LOGPROBS] = msgspec.to_builtins(found[0])
        send(chunk)

    return send_with_logprobs


def _alternatives(logprobs: Logprobs) -> list[Body]:
    """The frontend adds each token's text."""
    return [
        {"rank": rank, "token_id": token_id, "token": None, "logprob": logprob}
        for rank, (token_id, logprob) in enumerate(logprobs.top, 1)
    ]
