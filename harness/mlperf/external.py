"""Connects to an endpoint that the user runs, and finds the tokenizer of its model."""

from msgspec import structs

from harness.mlperf.endpoint import Endpoint, negotiate
from harness.mlperf.listing import Route, list_models, served_name
from harness.mlperf.progress import Say
from harness.models import checkpoint_of, config_of
from splitserve.config.model_config import UnsupportedModel
from splitserve.config.spec import DEFAULT_MODEL, Spec
from splitserve.errors import BadInput


def connect_external(url: str, spec: Spec, route: Route | None, say: Say) -> tuple[Endpoint, Spec]:
    """If the spec names no model, it takes the endpoint's, so that token ids mean the same."""
    listing = list_models(url, route)
    name = spec.served_model_name or served_name(listing, [spec.model, checkpoint_of(spec)])
    if checkpoint_of(spec) != DEFAULT_MODEL:
        return negotiate(listing, name), spec
    roots = [model.root for model in listing.models if model.id == name and model.root]
    for model in dict.fromkeys((*roots, name)):
        if _is_known(adopted := structs.replace(spec, model=model)):
            return negotiate(listing, name), adopted
    say(
        f"The tokenizer of {name!r} is not known, so prompts are sent as text, and their "
        f"lengths are counted as {DEFAULT_MODEL} would. Name the model with --model."
    )
    return negotiate(listing, name, as_text=True), spec


def _is_known(spec: Spec) -> bool:
    try:
        config_of(spec)
    except UnsupportedModel:
        return True  # its tokenizer is there, and nothing else is needed
    except BadInput:
        return False
    return True
