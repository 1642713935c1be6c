"""Whether prefixes are cached, where the spec does not say."""

from msgspec import structs

from deploy.backends import backend_of
from harness.workload.workload import Workload
from splitserve.config.layout import Role
from splitserve.config.spec import Spec


def with_prefix_caching(spec: Spec, *, default: bool = True) -> Spec:
    """The spec with `prefix_caching` decided: by itself, by the user's engine keys, or `default`.

    It is on wherever a deployment is planned or served. Results store the decided spec, so one
    that they leave open is from before there was a cache, and is read with `default` off.
    """
    if spec.prefix_caching is not None:
        return spec
    by_keys = backend_of(spec).keys_cache_prefixes(spec)
    return structs.replace(spec, prefix_caching=default if by_keys is None else by_keys)


def for_mlperf_run(spec: Spec, workload: Workload) -> Spec:
    """MLPerf forbids reuse between queries. A workload that states its sharing is not MLPerf's."""
    return with_prefix_caching(spec, default=workload.states_sharing)


def is_caching_on(spec: Spec) -> bool:
    return bool(with_prefix_caching(spec).prefix_caching)


def has_cache(spec: Spec, role: Role) -> bool:
    """Some engines' decode workers can have none."""
    return is_caching_on(spec) and (role is not Role.DECODE or backend_of(spec).caches_handoffs)
