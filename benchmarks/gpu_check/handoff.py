"""KV from a prefill engine in another process to a decode engine in this one."""

import importlib.util
import multiprocessing
import os
import statistics
import time
from contextlib import closing
from multiprocessing.connection import Connection

import torch

from benchmarks.gpu_check.models import BLOCK_SIZE, blocks_for, random_model, random_tokens
from benchmarks.gpu_check.results import Check
from splitserve.engine.gpu.runner import GpuRunner
from splitserve.engine.model import Model
from splitserve.engine.runner import Chunk, Sampling
from splitserve.runtime.transfer import KvAgent, PeerInfo, TransferFailed

_HAS_NIXL = importlib.util.find_spec("nixl_cu12") is not None
_NAME = "hand-off " + ("over NIXL" if _HAS_NIXL else "through a pipe, since NIXL is not installed")
_NUM_READS = 5


def check_handoff(model: Model) -> Check:
    """Decode must go on, bit for bit, as the prefill engine itself does."""
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_prefill, args=(model.head.device, theirs), daemon=True)
    child.start()
    theirs.close()
    try:
        return _decode(model, ours)
    except (EOFError, TransferFailed) as error:
        return Check(_NAME, False, str(error) or "the prefill engine's process ended early")
    finally:
        child.kill()
        child.join()


def _engine(model: Model) -> tuple[GpuRunner, list[int], list[int]]:
    """A runner, the prompt, and a block table that covers one more token."""
    prompt = random_tokens(model, 2047 if model.head.is_cuda else 40, seed=0)
    blocks = list(range(blocks_for(len(prompt) + 1)))
    return GpuRunner(model, len(blocks), BLOCK_SIZE, 1), prompt, blocks


def _prefill(device: torch.device, pipe: Connection) -> None:
    runner, prompt, blocks = _engine(random_model(device))
    runner.pool.zero_()
    first = runner.run([Chunk(prompt, 0, blocks, Sampling())])
    expected = runner.logits([Chunk(first, len(prompt), blocks, Sampling())]).cpu().numpy()
    agent = KvAgent(runner.kv) if _HAS_NIXL else None
    source = agent.describe() if agent else runner.pool.view(torch.uint8).cpu().numpy()
    pipe.send((first, expected, source))
    pipe.poll(None)  # holds the KV until the other side has ended


def _decode(model: Model, pipe: Connection) -> Check:
    runner, prompt, remote = _engine(model)
    local = remote[::-1]
    first, expected, source = pipe.recv()
    step = [Chunk(first, len(prompt), local, Sampling())]

    def continues() -> bool:
        return bool((runner.logits(step).cpu().numpy() == expected).all())

    runner.pool.zero_()
    if continues():
        return Check(_NAME, False, "decode does not depend on the prompt's KV")
    found = f"{runner.pool.nbytes / 1e6:.3g} MB"
    if isinstance(source, PeerInfo):
        with closing(KvAgent(runner.kv)) as agent:
            agent.add_peer(source)
            times_s = []
            for _ in range(_NUM_READS):
                began = time.perf_counter()
                agent.read(source.name, local, remote, timeout_s=60)
                times_s.append(time.perf_counter() - began)
        found += f" in {1000 * statistics.median(times_s):.2f} ms"
        found += f" ({1000 * times_s[0]:.0f} ms for the first read)"
    else:
        runner.pool.view(torch.uint8)[local] = torch.from_numpy(source).to(runner.pool.device)
    passed = continues()
    return Check(_NAME, passed, f"{found}; the next logits {'are equal' if passed else 'differ'}")
