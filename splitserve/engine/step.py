"""What one engine step computes, and what its tokens do to its sequences. Pure."""

from dataclasses import dataclass, field

from splitserve.engine.runner import Chunk
from splitserve.engine.sequence import Sequence
from splitserve.policy.step_costs import StepWork


@dataclass(slots=True)
class Step:
    sequences: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)  # one for each of `sequences`
    # Those of `sequences` that were decoding already. Each has blocks for `gain` more tokens.
    decoding: list[Sequence] = field(default_factory=list)
    gain: int = 1
    prefilling: list[Sequence] = field(default_factory=list)  # the rest of `sequences`
    # Sequences that have just been given blocks for KV that is to be pulled into them.
    to_pull: list[Sequence] = field(default_factory=list)
    to_load: list[Sequence] = field(default_factory=list)  # the same, from host memory
    num_new_requests: int = 0
    most_rank_tokens: int = 0  # of prompts, on any one attention-dp rank

    def add_chunk(self, sequence: Sequence, budget: int) -> int:
        """Take the sequence's next tokens, and return how many."""
        start = sequence.num_computed
        token_ids = sequence.tokens[start : start + budget]
        assert token_ids
        samples = start + len(token_ids) == len(sequence.tokens)
        self.sequences.append(sequence)
        self.chunks.append(
            Chunk(token_ids, start, sequence.blocks, sequence.sampling if samples else None)
        )
        if not sequence.has_run:
            sequence.has_run = True
            self.num_new_requests += 1
        return len(token_ids)

    def add_prefill(self, sequence: Sequence, budget: int) -> int:
        self.prefilling.append(sequence)
        return self.add_chunk(sequence, budget)

    def work(self) -> StepWork:
        prefill_tokens, pairs, decodes, context = 0, 0.0, 0, 0
        for sequence, chunk in zip(self.sequences, self.chunks, strict=True):
            count = len(chunk.token_ids)
            if count == 1 and chunk.sampling is not None and sequence.num_generated:
                decodes += 1
                context += chunk.start + 1
            else:
                prefill_tokens += count
                pairs += count * (chunk.start + count / 2)
        return StepWork(
            prefill_tokens, pairs, decodes, context, self.num_new_requests, self.most_rank_tokens
        )

    def advance(self, tokens: list[int]) -> list[Sequence]:
        """Append the sampled tokens, and return the sequences that gained one."""
        sampled = iter(tokens)
        advanced = []
        for sequence, chunk in zip(self.sequences, self.chunks, strict=True):
            token = None if chunk.sampling is None else next(sampled)
            if sequence.finish_reason:  # cancelled while the step ran
                continue
            sequence.num_computed += len(chunk.token_ids)
            if token is not None:
                sequence.append(token)
                sequence.is_decoding = True
                advanced.append(sequence)
        return advanced

    def next_draft(self) -> "Step":
        """One more token for each decode that goes on. A step has `gain - 1` such kept drafts."""
        draft = Step()
        for sequence in self.decoding:
            if not sequence.finish_reason:
                draft.add_chunk(sequence, 1)
        return draft
