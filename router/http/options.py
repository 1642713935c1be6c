"""Options that Dynamo's frontend accepts and then drops, so that no worker could refuse them."""

from typing import Any

import msgspec

_BYTES_PER_TOKEN = 64  # far more than text needs, even with every character escaped


class _Options(msgspec.Struct, frozen=True):
    logit_bias: Any = None
    suffix: Any = None
    stop: Any = None
    ignore_eos: Any = None
    nvext: Any = None


_DECODER = msgspec.json.Decoder(_Options)


def body_limit_mb(max_seq_len: int) -> int:
    """Tokenizing is slow, so a body that no prompt of legal length could fill is not read."""
    return 1 + max_seq_len * _BYTES_PER_TOKEN // 2**20


def dropped_option(body: bytes) -> str | None:
    """Why this request must be refused. A body that is not ours to judge passes."""
    try:
        options = _DECODER.decode(body)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        return None
    nvext = options.nvext if isinstance(options.nvext, dict) else {}
    if options.logit_bias:
        return "logit_bias is not supported"
    if options.suffix:
        return "suffix is not supported"
    if nvext.get("greed_sampling"):
        return "nvext.greed_sampling is not supported; set temperature to 0"
    if options.stop and (options.ignore_eos or nvext.get("ignore_eos")):
        return "stop is not supported together with ignore_eos"
    return None
