"""Whether a checkpoint holds the precision that was planned.

TensorRT-LLM takes the precision from the checkpoint and has no setting for it.
"""

import json
from pathlib import Path
from typing import Any

import msgspec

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
    """Model Optimizer's record of it, or the config's. None for a scheme that we cannot name."""
    scheme = _table(folder / "hf_quant_config.json", "quantization") or _table(
        folder / "config.json", "quantization_config"
    )
    if not scheme:
        return "bf16"
    name = str(scheme.get("quant_algo") or scheme.get("quant_method")).lower()
    return "nvfp4" if name.startswith("nvfp4") else "fp8" if name.startswith("fp8") else None


def _table(path: Path, key: str) -> dict[str, Any]:
    try:
        # Python's own reader, since transformers writes `Infinity` into some models' configs.
        document = msgspec.convert(json.loads(path.read_bytes()), dict)
        return msgspec.convert(document.get(key) or {}, dict[str, Any])
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise BadInput(f"{path} is damaged: {error}") from error
