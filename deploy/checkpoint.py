"""Whether a checkpoint holds the precision that was planned.

The engines take the precision from the checkpoint, and TensorRT-LLM has no setting for it.
"""

from pathlib import Path

from splitserve.config.model_config import UnsupportedModel
from splitserve.config.quantization import read_quantization
from splitserve.config.spec import Weights
from splitserve.errors import BadInput


def check_precision(checkpoint: str, folder: Path, weights: Weights) -> None:
    """`folder` holds the checkpoint's JSON files; the weights need not be there yet."""
    found = precision_of(folder)
    if found is not None and found != weights:
        raise BadInput(
            f"checkpoint {checkpoint} holds {found} weights, but the settings are for {weights}: "
            f"name another with --checkpoint (docs/deploying.md says how to get it), "
            f"or pass --weights {found}"
        )


def precision_of(folder: Path) -> Weights | None:
    """None for a scheme that we cannot name, which an engine may still serve."""
    try:
        return read_quantization(folder).weights
    except UnsupportedModel:
        return None
