"""How prefill and decode workers are called: one file for each engine's contract."""

from router.handoff.contract import Handoff
from router.handoff.leased import EmulatedHandoff, LeasedHandoff
from router.handoff.sglang import SglangHandoff
from router.handoff.trtllm import TrtllmHandoff
from router.handoff.vllm import VllmHandoff
from splitserve.config.engines import ENGINES
from splitserve.config.spec import BackendName

_HANDOFFS: dict[BackendName, type[Handoff]] = {
    "embedded": LeasedHandoff,
    "emulated": EmulatedHandoff,
    "trtllm": TrtllmHandoff,
    "vllm": VllmHandoff,
    "sglang": SglangHandoff,
}


def handoff_for(backend: BackendName) -> Handoff:
    return _HANDOFFS[backend](ENGINES[backend])
