"""Run by vLLM's Python: what transformers builds and caches for each config on stdin."""

import json
import re
import sys
from collections import Counter

import torch
from transformers import AutoConfig, AutoModelForCausalLM

# Of a few values for each channel or head, as the norms are, though they have several dimensions.
VECTORS = r"conv1d|bias|A_log|shared_expert_gate|hc_head"


def cached_values(model, num_tokens):
    counts = Counter()
    tokens = torch.ones((1, num_tokens), dtype=torch.long)
    for layer in model(tokens, use_cache=True).past_key_values.layers:
        for name, held in vars(layer).items():
            for each in held.values() if isinstance(held, dict) else [held]:
                if torch.is_tensor(each) and each.ndim > 1:
                    counts[name] += each.numel()
    return counts


def counts_of(keys):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys))
    matrices = [
        each.numel()
        for name, each in model.named_parameters()
        if each.ndim > 1 and not re.search(VECTORS, name)
    ]
    with torch.no_grad():
        short, long = cached_values(model, 256), cached_values(model, 512)
    each_token = (long.total() - short.total()) / 256
    return [sum(matrices), each_token, long["recurrent_states"], long["conv_states"]]


if __name__ == "__main__":
    print(json.dumps({family: counts_of(keys) for family, keys in json.load(sys.stdin).items()}))
