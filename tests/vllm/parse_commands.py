"""Run in the engine's Python: what Dynamo's own parser for that engine makes of each command.

Usage: parse_commands.py ENGINE COMMANDS.json RESULTS.json. A refused command gives null.
"""

import asyncio
import dataclasses
import importlib
import json
import sys
from pathlib import Path
from unittest.mock import MagicMock


def parse_vllm(arguments):
    from dynamo.vllm.args import parse_args

    config = parse_args(arguments)
    return vars(config.engine_args) | _where(config) | {"mode": config.disaggregation_mode.value}


def parse_sglang(arguments):
    # SGLang's parser loads beside vLLM's packages. Its engine needs CUDA, and is only named here.
    sys.path.insert(0, str(Path(sys.prefix, "sglang")))
    sys.modules["IPython.display"] = MagicMock()
    importlib.import_module("sglang").Engine = MagicMock()
    from dynamo.sglang.args import parse_args

    config = asyncio.run(parse_args(arguments))
    settings = {name: getattr(config.server_args, name) for name in _fields(config.server_args)}
    return settings | _where(config.dynamo_args) | {"mode": config.serving_mode.value}


def _fields(record):
    return getattr(record, "__struct_fields__", None) or vars(record)


def _where(config):
    return {"where": f"{config.namespace}.{config.component}.{config.endpoint}"}


def _plain(value):
    return vars(value) if dataclasses.is_dataclass(value) else repr(value)


if __name__ == "__main__":
    engine, commands, out = sys.argv[1:]
    results = {}
    for name, arguments in json.loads(Path(commands).read_text()).items():
        try:
            results[name] = {"vllm": parse_vllm, "sglang": parse_sglang}[engine](arguments)
        except SystemExit:
            results[name] = None
    Path(out).write_text(json.dumps(results, default=_plain))
