"""From a request to the sequence that a worker of ours generates."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.model_config import read_model_config
from splitserve.engine.sequence import Sequence
from splitserve.runtime.dynamo_adapter import Send
from splitserve.runtime.requests import Request


class SequenceBuilder:
    def __init__(self, deployment: Deployment, group: WorkerGroup) -> None:
        self._max_seq_len = deployment.max_seq_len
        self._vocab_size = read_model_config(Path(deployment.checkpoint)).vocab_size

    @contextlib.asynccontextmanager
    async def open(self, request: Request, send: Send) -> AsyncIterator[tuple[Sequence, Send]]:
        """The sequence, and where its chunks go."""
        yield request.to_sequence(self._max_seq_len, self._vocab_size), send
