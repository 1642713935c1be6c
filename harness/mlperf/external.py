"""Matching a spec to an endpoint that the user runs."""

from msgspec import structs

from harness.mlperf.endpoint import Endpoint, list_models, negotiate, served_name
from harness.mlperf.progress import Say
from harness.models import checkpoint_of, config_of
from splitserve.config.model_config import UnsupportedModel
from splitserve.config.spec import DEFAULT_MODEL, Spec
from splitserve.errors import BadInput


def connect_external(
    url: str, spec: Spec, served_model: str | None, say: Say
) -> tuple[Endpoint, Spec]:
    """If the spec names no model, it takes the endpoint's, so that token ids mean the same."""
    listing = list_models(url)
    name = served_model or served_name(listing, [spec.model, checkpoint_of(spec)])
    if checkpoint_of(spec) != DEFAULT_MODEL or name == DEFAULT_MODEL:
        return negotiate(listing, name), spec
    adopted = structs.replace(spec, model=name)
    try:
        config_of(adopted)
    except UnsupportedModel:
        pass  # its tokenizer is there, and nothing else is needed
    except BadInput:
        say(
            f"The tokenizer of {name!r} is not known, so prompts are sent as text, and their "
            f"lengths are counted as {DEFAULT_MODEL} would. Name the model with --model."
        )
        return negotiate(listing, name, as_text=True), spec
    return negotiate(listing, name), adopted
