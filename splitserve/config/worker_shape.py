"""One worker's devices, and how a model is spread over them."""

import itertools
import math

import msgspec

from splitserve.config.spec import Device

# These come four to a machine, and NVLink joins the machines of a rack.
RACK_DEVICES = ("gb200", "gb300")


def gpus_per_machine(device: Device) -> int:
    return 4 if device in RACK_DEVICES else 8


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
    def num_machines(self) -> int:
        """The fewest that hold the GPUs in equal parts, as every engine requires."""
        fewest = max(1, math.ceil(self.num_gpus / gpus_per_machine(self.device)))
        return next(count for count in itertools.count(fewest) if self.num_gpus % count == 0)

    @property
    def can_join_rack(self) -> bool:
        """On Kubernetes only one pod on each machine can have NVLink to other machines."""
        return self.device in RACK_DEVICES and 2 * self.num_gpus > gpus_per_machine(self.device)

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
