"""Stand-ins for what needs a GPU: `nvidia-smi`, and TensorRT-LLM under Dynamo's own parser."""

import importlib.util
import os
import shlex
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest

needs_ai_dynamo = pytest.mark.skipif(
    importlib.util.find_spec("dynamo.mocker") is None,
    reason="ai-dynamo is not installed; `make install` adds it",
)


def parse_with_dynamo(arguments):
    """What `python -m dynamo.trtllm` makes of its arguments. It reads four defaults of TRT-LLM."""
    assert arguments[:2] == ["-m", "dynamo.trtllm"]
    limits = ("max_batch_size", "max_num_tokens", "max_seq_len", "max_beam_width")
    llmapi = ModuleType("tensorrt_llm.llmapi")
    llmapi.BuildConfig = SimpleNamespace(
        model_fields=dict.fromkeys(limits, SimpleNamespace(default=1))
    )
    stand_ins = {"tensorrt_llm": ModuleType("tensorrt_llm"), "tensorrt_llm.llmapi": llmapi}
    sys.modules.update(stand_ins)
    try:
        from dynamo.trtllm.args import parse_args
    finally:
        for name in stand_ins:
            del sys.modules[name]
    with mock.patch.dict(os.environ):
        return parse_args(arguments[2:])


def write_python(folder, module):
    """A program for `--worker-python`, which hands its arguments to a module of this folder."""
    program = folder / "their python"
    root, python = shlex.quote(str(Path(__file__).parents[2])), shlex.quote(sys.executable)
    command = f'PYTHONPATH={root} exec {python} -m tests.deploy.{module} "$@"'
    program.write_text(f"#!/bin/sh\n{command}\n")
    program.chmod(0o755)
    return str(program)


def matrix(link, count=8):
    """As `nvidia-smi topo -m` prints it, with its underlining, a NIC and the legend."""
    names = [f"GPU{index}" for index in range(count)]
    lines = ["\t\x1b[4m" + "\t".join(names) + "\tNIC0\tCPU Affinity\tGPU NUMA ID\x1b[0m"]
    for a in range(count):
        cells = [" X " if a == b else link(a, b) for b in range(count)]
        lines.append("\t".join([names[a], *cells, "SYS", "0-31", "", "N/A"]))
    lines += ["NIC0\t" + "SYS\t" * count + " X ", "", "Legend:", "  X    = Self"]
    return "\n".join(lines) + "\n"


def two_sockets(a, b):
    """Pairs on a PCIe switch, and two switches on a socket."""
    return "PIX" if a // 2 == b // 2 else "NODE" if a // 4 == b // 4 else "SYS"


def install_nvidia_smi(
    folder,
    monkeypatch,
    *,
    count=8,
    link=two_sockets,
    driver="590.44",
    used_mib=0,
    reads="OK",
    products=("NVIDIA RTX PRO 6000 Blackwell Server Edition",),
):
    """The GPUs are of the `products` in turn."""
    answers = {
        "--query-gpu=index,uuid*": "".join(f"{i}, GPU-{i}abc-def\n" for i in range(count)),
        "--query-gpu=index,name*": "".join(
            f"{i}, {products[i % len(products)]}, {driver}, 97887, {used_mib}, Enabled\n"
            for i in range(count)
        ),
        '"topo -m"': matrix(link, count),
        '"topo -p2p r"': matrix(lambda a, b: reads, count),
    }
    cases = "".join(f"{pattern}) printf %s '{text}';;\n" for pattern, text in answers.items())
    program = folder / "bin" / "nvidia-smi"
    program.parent.mkdir(exist_ok=True)
    program.write_text(f'#!/bin/sh\ncase "$*" in\n{cases}*) exit 2;;\nesac\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
