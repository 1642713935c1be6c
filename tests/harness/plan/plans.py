"""Plans as users ask for them. Each is made once, and shared among the tests."""

import json
import re
from functools import cache

from tests.harness.mlperf.command import splitserve

REFERENCE = "--model llama2-70b --device rtx-pro-6000 --workload openorca"
INTERACTIVE = f"{REFERENCE} --scenario interactive --layout 8A --layout 2p6d --layout 2P+3Dtp2"
QUICK = "--min-duration-s 20"


@cache
def planned(flags):
    outcome = splitserve("plan", *flags.split(), "--json")
    assert outcome.code == 0, outcome.err
    return outcome.document


def rows(flags):
    return {row["layout"]: row for row in planned(flags)["layouts"]}


def only(flags):
    [row] = planned(flags)["layouts"]
    return row


def changed(flags, changes):
    """A second --device is refused, so it takes the place of the first."""
    return f"{re.sub(r'--device [^ ]+', '', flags) if '--device ' in changes else flags} {changes}"


def model_folder(folder, **changes):
    config = {
        "architectures": ["Qwen2ForCausalLM"],
        "num_hidden_layers": 28,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "vocab_size": 152064,
        "max_position_embeddings": 32768,
    }
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def experts_folder(folder):
    """Qwen3-30B-A3B's shape."""
    return model_folder(
        folder,
        architectures=["Qwen3MoeForCausalLM"],
        model_type="qwen3_moe",
        num_hidden_layers=48,
        hidden_size=2048,
        num_attention_heads=32,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    )
