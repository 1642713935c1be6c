"""One worker's devices, and how a model is spread over them."""

import msgspec

from splitserve.config.spec import Device


class WorkerShape(msgspec.Struct, frozen=True):
    """`tp * attention_dp` devices of one kind. On a CPU they are cores, and nothing is sliced."""

    device: Device
    tp: int = 1  # attention is sliced this many ways
    ep: int = 1  # experts are spread over this many GPUs; at 1, each is sliced over all of them
    attention_dp: int = 1  # this many GPUs each attend to requests of their own

    @property
    def num_devices(self) -> int:
        return self.tp * self.attention_dp

    @property
    def num_gpus(self) -> int:
        return 0 if self.device == "cpu" else self.num_devices

    @property
    def num_threads(self) -> int:
        """The threads that compute a step."""
        return self.num_devices if self.device == "cpu" else 1

    @property
    def suffix(self) -> str:
        return suffix_of(self.tp, self.ep, self.attention_dp)


def suffix_of(tp: int, ep: int, attention_dp: int) -> str:
    """As a layout spells it: `tp2`, `tep8`, `dep32`, or nothing for one device."""
    if attention_dp > 1:
        return f"dep{attention_dp}"
    if ep > 1:
        return f"tep{tp}"
    return f"tp{tp}" if tp > 1 else ""
