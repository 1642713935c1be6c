"""Whether prefixes are cached, where the spec does not say."""

from msgspec import structs

from deploy.backends import backend_of
from harness.workload.workload import Workload
from splitserve.config.spec import Spec


def with_prefix_caching(spec: Spec, *, default: bool = True) -> Spec:
    """The spec with `prefix_caching` decided: by itself, by the user's engine keys, or `default`.

    It is on wherever a deployment is planned or served. Results store the decided spec, so one
    that they leave open is from before there was a cache, and is read with `default` off.
    """
    if spec.prefix_caching is not None:
        return spec
    tables = (spec, spec.prefill, spec.decode)
    is_asked_for = any(backend_of(spec).reuses_prefixes(table.engine) for table in tables)
    return structs.replace(spec, prefix_caching=default or is_asked_for)


def for_mlperf_run(spec: Spec, workload: Workload) -> Spec:
    """MLPerf forbids reuse between queries. A workload that states its sharing is not MLPerf's."""
    return with_prefix_caching(spec, default=workload.states_sharing)


def is_caching_on(spec: Spec) -> bool:
    return bool(with_prefix_caching(spec).prefix_caching)
