"""A spec's devices, where they may be of several kinds."""

from collections import Counter
from collections.abc import Sequence

from msgspec import structs

from splitserve.config.layout import Layout, parse_layout
from splitserve.config.spec import Device, Spec
from splitserve.errors import BadInput
from splitserve.host import num_usable_cores


def device_count(spec: Spec) -> int:
    if spec.devices:
        return spec.devices
    if spec.device == "cpu":
        return num_usable_cores()
    return max((parse_layout(text).num_devices for text in spec.layouts), default=8)


def device_counts(spec: Spec) -> dict[Device, int]:
    """In the order of `Spec.kinds`."""
    return {kind: spec.gpus.get(kind) or device_count(spec) for kind in spec.kinds}


def devices_of(layout: Layout, unnamed: Device) -> Counter[Device]:
    """`unnamed` is the kind of a pool that names none."""
    return Counter(pool.device or unnamed for pool in layout.pools for _ in range(pool.num_devices))


def with_gpus(spec: Spec, also: Sequence[Layout] = ()) -> Spec:
    """The spec with `device`, `devices` and `gpus` in agreement.

    Without `gpus`, the kinds are those that its layouts, and those in `also`, name. With several
    kinds, `device` is one of them and every pool names its own. With one, `gpus` is empty.
    """
    layouts = [*map(parse_layout, spec.layouts), *also]
    if not spec.gpus and not any(pool.device for each in layouts for pool in each.pools):
        return spec
    gpus = Counter(spec.gpus)
    for layout in () if spec.gpus else layouts:
        gpus |= devices_of(layout, spec.device)
    if "cpu" in gpus and len(gpus) > 1:
        raise BadInput("a CPU cannot be mixed with GPUs: name each pool's, as in 2P@h100+3D@h200")
    device = spec.device if spec.device in gpus else next(iter(gpus))
    if len(gpus) == 1:
        devices = gpus[device] if spec.gpus else spec.devices
        return structs.replace(spec, device=device, devices=devices, gpus={})
    return structs.replace(
        spec,
        device=device,
        devices=spec.devices if spec.oversubscribe and spec.devices else gpus.total(),
        gpus=dict(gpus),
        layouts=tuple(str(_named(parse_layout(text), device)) for text in spec.layouts),
    )


def check_devices(spec: Spec, layout: Layout) -> None:
    """Refuse a layout that needs more of some kind than the spec has."""
    counts = device_counts(spec)
    for kind, needed in devices_of(layout, spec.device).items():
        if kind not in counts or (needed > counts[kind] and not spec.oversubscribe):
            what, fix = "devices", "raise --devices"
            if spec.gpus or kind not in counts:
                what, fix = kind, f"give --device {kind}:{needed}"
            raise BadInput(
                f"layout {layout} needs {needed} {what}, and there are {counts.get(kind, 0)}: "
                f"{fix}, or let workers share them with --oversubscribe"
            )


def _named(layout: Layout, unnamed: Device) -> Layout:
    *prefill, last = (structs.replace(pool, device=pool.device or unnamed) for pool in layout.pools)
    return Layout(prefill[0] if prefill else None, last)
