"""Whether prefixes are cached, where the spec does not say."""

from deploy.backends import backend_of
from harness.models import with_prefix_caching
from splitserve.config.layout import Role
from splitserve.config.spec import Spec


def is_caching_on(spec: Spec) -> bool:
    return bool(with_prefix_caching(spec).prefix_caching)


def has_cache(spec: Spec, role: Role) -> bool:
    """Some engines' decode workers can have none."""
    return is_caching_on(spec) and (
        role is not Role.DECODE or backend_of(spec).facts.decode_can_cache
    )
