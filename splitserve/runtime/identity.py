"""What all the workers of a deployment must share, as named facts, and how two such sets differ.

Our workers report theirs in their heartbeat. NVIDIA's publish a model card in discovery, which
lacks the precisions and the weights. The card has one field of free text that is taken from the
environment and that no engine reads, so whoever starts such a worker puts the rest there.
"""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

import msgspec
from blake3 import blake3

from splitserve.config.deployment import Deployment

Identity = dict[str, str]

LABEL_VARIABLE = "DYN_STABLE_ROUTING_ID"
# Each with its key in a model card.
_FILES = {"config.json": "model_info", "tokenizer.json": "tokenizer"}
_DIGEST_LENGTH = 16
_SAMPLES, _SAMPLE_BYTES = 64, 4096  # of each file of weights


def settings_of(deployment: Deployment) -> Identity:
    group = deployment.groups[-1]
    return {
        "backend": deployment.backend,
        "weights": deployment.weights,
        "kv_precision": deployment.kv_dtype(group),
        "block_size": str(group.engine.block_size),
    }


def identity_of(deployment: Deployment) -> Identity:
    """Of a deployment whose checkpoint is a local folder, which need not hold the weights."""
    identity = settings_of(deployment)
    for name in _FILES:
        with contextlib.suppress(FileNotFoundError):
            content = Path(deployment.checkpoint, name).read_bytes()
            identity[name] = blake3(content).hexdigest()[:_DIGEST_LENGTH]  # as Dynamo hashes it
    return identity


def weights_of(checkpoint: str) -> Identity:
    """A hub id, or a digest of samples of a folder's weights, since reading all takes minutes."""
    if not Path(checkpoint).is_absolute():
        return {"checkpoint": checkpoint}
    digest, paths = hashlib.sha256(), sorted(Path(checkpoint).glob("*.safetensors"))
    try:
        for path in paths:
            with path.open("rb") as file:
                stride = path.stat().st_size // _SAMPLES
                for index in range(_SAMPLES):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, index * stride))
    except OSError:  # the engine will say why
        return {}
    return {"weights_digest": digest.hexdigest()[:_DIGEST_LENGTH]} if paths else {}


def identity_in(card_json: str) -> Identity:
    """A worker that was started by hand has no label, and is judged by the card's own fields."""
    card: dict[str, Any] = msgspec.json.decode(card_json)
    identity = {"block_size": str(card["kv_cache_block_size"])}
    for name, key in _FILES.items():
        for file in (card.get(key) or {}).values():
            if file["path"].endswith(name):
                identity[name] = file["checksum"].removeprefix("blake3:")[:_DIGEST_LENGTH]
    with contextlib.suppress(msgspec.MsgspecError):
        label = card["runtime_config"].get("stable_routing_id") or ""
        identity |= msgspec.json.decode(label, type=Identity)
    return identity


def difference(identity: Identity, expected: Identity, whose: str) -> str | None:
    """Only the facts that both have are compared."""
    for name, value in identity.items():
        if expected.get(name, value) != value:
            return f"its {name} is {value}, but {whose} is {expected[name]}"
    return None
