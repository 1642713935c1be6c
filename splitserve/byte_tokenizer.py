"""A tokenizer that needs no download, for deployments that have no real model."""

from pathlib import Path

from splitserve.files import write_atomically, write_json

EOS_TOKEN_ID = 2
_SPECIAL = ("<unk>", "<s>", "</s>")
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_byte_tokenizer(folder: Path, vocab_size: int) -> None:
    """Three special tokens, one token for each byte, then filler words up to `vocab_size`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"\u0120w{index}" for index in range(len(pieces), vocab_size)]  # U+0120 is a space
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_SPECIAL))
    write_atomically(folder / "tokenizer.json", tokenizer.to_str())
    write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "unk_token": "<unk>",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": _CHAT_TEMPLATE,
        },
    )
