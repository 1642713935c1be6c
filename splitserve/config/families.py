"""Each family's own keys, translated into the fields of `ModelConfig`.

A key of a newer kind of layer is read only for a family that is listed here. In any other config it
stays unread, so that the model is refused instead of being planned as something else.
"""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from splitserve.config.layer_sizes import MOST_LAYERS, Size
from splitserve.config.spec import Count

Keys = dict[str, Any]

_NumLayers = Annotated[int, Meta(ge=1, le=MOST_LAYERS)]
_OTHER_NAMES = {
    "deepseek_ref": "deepseek_v4",
    "minimax_m3_vl": "minimax_m3",
    "minimax_m3_vl_text": "minimax_m3",
}


def translate(keys: Keys) -> None:
    """In place. Raises msgspec.ValidationError, which names the key."""
    family = _take(keys, "model_type", str, "")
    keys["model_type"] = family = _OTHER_NAMES.get(family, family)
    for reader in _READERS.get(family.removesuffix("_text"), ()):
        reader(keys)
    if isinstance(keys.get("moe_layer_freq"), list):
        flags = _take(keys, "moe_layer_freq", list[int])
        keys["mlp_layer_types"] = ["sparse" if each else "dense" for each in flags]


def _get(keys: Keys, name: str, kind: Any, default: Any = None) -> Any:
    if name not in keys and default is None:
        raise msgspec.ValidationError(f"it has no `{name}`")
    try:
        return msgspec.convert(keys.get(name, default), kind)
    except msgspec.ValidationError as error:
        raise msgspec.ValidationError(f"in `{name}`: {error}") from error


def _take(keys: Keys, name: str, kind: Any = Count, default: Any = None) -> Any:
    value = _get(keys, name, kind, default)
    keys.pop(name, None)
    return value


def _rename(keys: Keys, **new_of_old: str) -> None:
    keys |= {new: keys.pop(old) for old, new in new_of_old.items() if old in keys}


def _drop(keys: Keys, pattern: str) -> None:
    """Keys that change neither size nor time."""
    for name in [name for name in keys if re.fullmatch(pattern, name)]:
        del keys[name]


def _layers(keys: Keys) -> range:
    return range(_get(keys, "num_hidden_layers", _NumLayers))


def _state_bytes(keys: Keys, name: str) -> int:
    return 4 if _take(keys, name, str, "float32") == "float32" else 2


def _gated_delta_net(keys: Keys) -> None:
    interval = _take(keys, "full_attention_interval", Count, 4)
    kinds = ["linear_attention" if (i + 1) % interval else "full_attention" for i in _layers(keys)]
    keys.setdefault("layer_types", kinds)
    keys.setdefault("attn_output_gate", True)
    keys["recurrence"] = {
        "kind": "gated delta net",
        "num_key_heads": _take(keys, "linear_num_key_heads"),
        "key_size": _take(keys, "linear_key_head_dim"),
        "num_value_heads": _take(keys, "linear_num_value_heads"),
        "value_size": _take(keys, "linear_value_head_dim"),
        "conv_width": _take(keys, "linear_conv_kernel_dim"),
        "value_bytes": _state_bytes(keys, "mamba_ssm_dtype"),
    }


def _kimi_delta(keys: Keys) -> None:
    sizes = _take(keys, "linear_attn_config", Keys)
    linear = set(_take(sizes, "kda_layers", list[int]))  # Kimi counts them from 1
    kinds = ["linear_attention" if i + 1 in linear else "full_attention" for i in _layers(keys)]
    keys.setdefault("layer_types", kinds)
    num_heads, size = _take(sizes, "num_heads"), _take(sizes, "head_dim")
    keys["recurrence"] = {
        "kind": "Kimi delta attention",
        "num_key_heads": num_heads,
        "key_size": size,
        "num_value_heads": num_heads,
        "value_size": size,
        "conv_width": _take(sizes, "short_conv_kernel_size"),
        "has_full_gate": _take(sizes, "use_full_rank_gate", bool, False),
    }
    _rename(
        keys, mla_use_output_gate="attn_output_gate", routed_expert_hidden_size="moe_latent_size"
    )


def _nemotron_h(keys: Keys) -> None:
    """Each layer is only one of Mamba2, attention, experts or a dense block."""
    _rename(keys, hybrid_override_pattern="layers_block_type", attention_head_dim="head_dim")
    kinds = {"M": "mamba", "linear_attention": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
    blocks = [kinds.get(each, each) for each in _take(keys, "layers_block_type", str | list[str])]
    mixers = {"mamba": "linear_attention", "attention": "full_attention"}
    feeds = {"moe": "sparse", "mlp": "dense"}
    keys["num_hidden_layers"] = len(blocks)
    keys["layer_types"] = ["none" if each in feeds else mixers.get(each, each) for each in blocks]
    keys["mlp_layer_types"] = [feeds.get(each, "none") for each in blocks]
    keys["recurrence"] = {
        "kind": "Mamba2",
        "num_key_heads": _take(keys, "n_groups"),
        "key_size": _take(keys, "ssm_state_size"),
        "num_value_heads": _take(keys, "mamba_num_heads"),
        "value_size": _take(keys, "mamba_head_dim"),
        "conv_width": _take(keys, "conv_kernel"),
        "value_bytes": _state_bytes(keys, "mamba_ssm_cache_dtype"),
    }
    _rename(keys, moe_shared_expert_intermediate_size="shared_expert_intermediate_size")
    _drop(keys, r"mamba_hidden_act|use_mamba_kernels|mtp_.*(block_type|pattern)")


def _indexer(keys: Keys) -> None:
    every = _take(keys, "index_topk_freq", Count, 1)
    offset = _take(keys, "index_skip_topk_offset", Size, 2)
    usual = ["shared" if max(i - offset + 1, 0) % every else "full" for i in _layers(keys)]
    pattern = _take(keys, "index_topk_pattern", str | list[str], usual)
    kinds = _take(keys, "indexer_types", list[str], list(pattern))
    keys["indexer"] = {
        "num_heads": _take(keys, "index_n_heads"),
        "head_size": _take(keys, "index_head_dim"),
        "top_k": _take(keys, "index_topk"),
        "pool_size": _take(keys, "index_kpool", Count, 1),
        "shared_layers": [i for i, kind in enumerate(kinds) if kind in ("shared", "S")],
    }
    named = _get(keys, "layer_types", list[str], [])
    keys["layer_types"] = [each.replace("deepseek_sparse", "full") for each in named]
    _drop(keys, r"index_share_for_mtp_iteration|index_kpool_.*")


def _compression(keys: Keys) -> None:
    keys["compression"] = {
        "ratios": _take(keys, "compress_ratios", list[Literal[0, 4, 128]]),
        "num_output_groups": _take(keys, "o_groups"),
        "output_rank": _take(keys, "o_lora_rank"),
    }


def _minimax_m2(keys: Keys) -> None:
    """Its forerunner had lightning attention in the layers that are marked 0."""
    if all(_get(keys, "attn_type_list", list[int], [])):
        _drop(keys, "attn_type_list")


def _minimax_m3(keys: Keys) -> None:
    sizes = _take(keys, "sparse_attention_config", Keys)
    flags, block = (
        _take(sizes, "sparse_attention_freq", list[int]),
        _take(sizes, "sparse_block_size"),
    )
    keys["layer_types"] = ["block_sparse_attention" if on else "full_attention" for on in flags]
    keys["indexer"] = {
        "num_heads": _take(sizes, "sparse_num_index_heads"),
        "head_size": _take(sizes, "sparse_index_dim"),
        "top_k": _take(sizes, "sparse_topk_blocks") * block,
        "block_size": block,
    }
    _rename(
        keys,
        intermediate_size="moe_intermediate_size",
        dense_intermediate_size="intermediate_size",
        shared_intermediate_size="shared_expert_intermediate_size",
        attention_output_gate="attn_output_gate",
    )


def _llama4(keys: Keys) -> None:
    """A layer with rotary positions attends within chunks, and every fourth has neither."""
    usual = [int((i + 1) % 4 > 0) for i in _layers(keys)]
    rotates = _take(keys, "no_rope_layers", list[int], usual) or usual
    kinds = ["chunked_attention" if each else "full_attention" for each in rotates]
    keys.setdefault("layer_types", kinds)
    keys["n_shared_experts"] = 1
    _rename(
        keys,
        intermediate_size="moe_intermediate_size",
        intermediate_size_mlp="intermediate_size",
        interleave_moe_layer_step="decoder_sparse_step",
        attention_chunk_size="sliding_window",
    )
    if "moe_layers" in keys:
        _sparse_layers(keys, _take(keys, "moe_layers", list[int]))


def _gemma4(keys: Keys) -> None:
    """Its dense block runs beside the experts, as a shared expert does."""
    if _take(keys, "enable_moe_block", bool, False):
        keys["shared_expert_intermediate_size"] = _get(keys, "intermediate_size", Count)
    _rename(keys, top_k_experts="num_experts_per_tok", global_head_dim="full_head_dim")
    if keys.get("attention_k_eq_v"):
        _rename(keys, num_global_key_value_heads="num_full_kv_heads")


def _mimo(keys: Keys) -> None:
    flags = _take(keys, "hybrid_layer_pattern", list[int])
    keys["layer_types"] = ["sliding_attention" if each else "full_attention" for each in flags]
    _rename(
        keys, num_key_value_heads="num_full_kv_heads", swa_num_key_value_heads="num_key_value_heads"
    )
    for name in ("num_attention_heads", "head_dim", "v_head_dim"):
        if keys.get(f"swa_{name}") == keys.get(name):
            _drop(keys, f"swa_{name}")
    _drop(keys, r"swa_rope_theta|attention_chunk_size")


def _step(keys: Keys) -> None:
    _rename(
        keys,
        share_expert_dim="shared_expert_intermediate_size",
        num_attention_groups="num_key_value_heads",
        moe_top_k="num_experts_per_tok",
    )
    if sliding := _take(keys, "attention_other_setting", Keys, {}):
        _rename(keys, num_attention_heads="num_full_heads")
        keys["num_attention_heads"] = _take(sliding, "num_attention_heads")
    if "moe_layers_enum" in keys:
        listed = str(keys.pop("moe_layers_enum"))
        _sparse_layers(keys, [int(each) for each in re.findall(r"\d{1,4}", listed)])
    _drop(keys, r"rope_theta")  # a list, with one for each layer


def _sparse_layers(keys: Keys, listed: list[int]) -> None:
    sparse = set(listed)
    keys["mlp_layer_types"] = ["sparse" if i in sparse else "dense" for i in _layers(keys)]


class _NasPart(msgspec.Struct):
    no_op: bool = False
    replace_with_linear: bool = False
    window_length: None = None
    n_heads_in_group: Count | None = None
    ffn_mult: Annotated[float, Meta(gt=0, le=1024)] | None = None


def _nemotron_nas(keys: Keys) -> None:
    """A search left out some layers' attention, and gave each dense block its own width."""
    blocks = _get(keys, "block_configs", list[dict[Literal["attention", "ffn"], _NasPart]])
    attention, ffn = (
        [each.get(part, _NasPart()) for each in blocks] for part in ("attention", "ffn")
    )
    groups = {each.n_heads_in_group for each in attention if not each.no_op}
    if len(groups) != 1 or any(each.replace_with_linear for each in (*attention, *ffn)):
        return
    hidden = _get(keys, "hidden_size", Count)
    widths = [-(-int(2 * (each.ffn_mult or 0) * hidden / 3) // 256) * 256 for each in ffn]
    keys["num_key_value_heads"] = _get(keys, "num_attention_heads", Count) // (groups.pop() or 1)
    keys["layer_types"] = ["none" if each.no_op else "full_attention" for each in attention]
    keys["mlp_layer_types"] = ["none" if each.no_op else "dense" for each in ffn]
    keys |= {"mlp_widths": widths, "intermediate_size": max(widths)}
    del keys["block_configs"]


_READERS: dict[str, tuple[Callable[[Keys], None], ...]] = {
    "deepseek_v32": (_indexer,),
    "deepseek_v4": (_indexer, _compression),
    "gemma4": (_gemma4,),
    "glm_moe_dsa": (_indexer,),
    "glm5_next": (_kimi_delta, _indexer),
    "kimi_linear": (_kimi_delta,),
    "llama4": (_llama4,),
    "mimo_v2_flash": (_mimo,),
    "minimax_m2": (_minimax_m2,),
    "minimax_m3": (_minimax_m3,),
    "nemotron_h": (_nemotron_h,),
    "nemotron-nas": (_nemotron_nas,),
    "qwen3_next": (_gated_delta_net,),
    "qwen3_5": (_gated_delta_net,),
    "qwen3_5_moe": (_gated_delta_net,),
    "step3p5": (_step,),
    "step3p7": (_step,),
}
