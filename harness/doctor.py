"""The doctor's checks for a spec, with what only the model can tell them."""

from deploy.backends import backend_of
from deploy.backends.backend import has_mixed_caches, traits_of
from deploy.doctor import Findings, examine
from harness.models import config_of
from harness.plan.from_spec.machines import machine_for
from harness.plan.from_spec.questions import overrides_for
from harness.resolve import has_sliding_window
from splitserve.config.layout import Role, parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import SplitserveError


def examine_machine(spec: Spec) -> Findings:
    return examine(spec, has_virtual_kv=has_virtual_kv(spec))


def has_virtual_kv(spec: Spec) -> bool:
    """Whether a hand-off may have to cross between pools in CUDA's virtual memory."""

    def shares(*, is_planned: bool, is_mixed: bool = False) -> bool:
        return any(
            backend_of(spec).shares_virtual_memory(
                overrides_for(spec, role).engine,
                is_planned=is_planned,
                has_mixed_caches=is_mixed,
            )
            for role in (Role.PREFILL, Role.DECODE)
        )

    if spec.layouts and not any(parse_layout(text).prefill for text in spec.layouts):
        return False
    if not shares(is_planned=False):
        return False  # with any model, so none is read
    try:
        machine_for(spec)
    except SplitserveError:
        return True  # the engine chooses by a model that we cannot plan, or cannot read from here
    is_mixed = has_mixed_caches(has_sliding_window(spec), traits_of(config_of(spec)))
    return shares(is_planned=True, is_mixed=is_mixed)
