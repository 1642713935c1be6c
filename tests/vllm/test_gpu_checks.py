"""Planned layouts of real models pass vLLM's and SGLang's own checks for their GPU.

With SPLITSERVE_TEST_PLANS=1 the layouts are those that `plan` ranks first, for every model on every
GPU. TensorRT-LLM's checks cannot run here, so its settings are held against its list of keys.
"""

import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest

from deploy import processes
from deploy.backends.engine_keys import flatten
from deploy.backends.trtllm import engine_config
from harness.plan.api import plan
from harness.plan.costs.gpus import GPUS
from harness.resolve import resolve
from harness.workload.load import load_workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from tests.deploy.backends.test_trtllm import TRTLLM_KEYS
from tests.harness.plan.costs.configs import written

HERE = Path(__file__).parent
R1, OSS, QWEN = "DeepSeek-R1-0528", "gpt-oss-120b", "Qwen3-235B-A22B"
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": []}
HOST = {"host_cache_gb": 64}
# The model, its quantization if not its own, the GPU, the layout and further keys of the spec.
CASES = [
    (R1, None, "h200", "1Pdep8+1Ddep32", {}),
    (R1, None, "h200", "1Adep16", {"speculation": "mtp2"}),
    (R1, None, "b200", "1Atep8", {}),
    (R1, None, "gb200", "1Pdep8+1Ddep32", {}),
    (R1, NVFP4, "gb200", "1Pdep4+1Ddep32", {"speculation": "mtp2"}),
    (OSS, None, "h200", "1Ptep2+1Ddep4", {}),
    (OSS, None, "gb200", "1P+1Ddep8", {}),
    (QWEN, None, "gb200", "1Ptep4+1Ddep16", {}),
    ("Llama-3.3-70B-Instruct", None, "b200", "1Ptp2+1Dtp4", {}),
    ("Qwen3.5-397B-A17B-NVFP4", None, "b200", "1Ptep4+1Ddep4", {"speculation": "mtp2", **HOST}),
    ("DeepSeek-V3.2", None, "h200", "1Ptep8+1Ddep16", {}),
    ("GLM-5-NVFP4", None, "b200", "1Atep8", {}),
    ("DeepSeek-V4-Pro", None, "gb200", "1Pdep8+1Ddep16", HOST),
    ("Kimi-K3", None, "gb200", "1Ptep16+1Dtep16", {}),
    ("MiniMax-M3-NVFP4", None, "b200", "1Ptp4+1Ddep4", {}),
]
TRTLLM_BLOCKS = dict.fromkeys((R1, "DeepSeek-V3.2", "GLM-5-NVFP4", "Kimi-K3"), 64)
TRTLLM_BLOCKS |= dict.fromkeys(("DeepSeek-V4-Pro", "MiniMax-M3-NVFP4"), 128)
MACHINES = {"h200": 32, "b200": 32, "gb200": 72}
WORKLOAD = "4000:500"
GATHERS = ("allgather_reducescatter", "none")
# Flags with which DeepSeek-R1 must be refused, which shows that the checks run.
UNFIT = {
    "vllm": ["--tensor-parallel-size", "32", "--data-parallel-size", "1"],
    "sglang": ["--moe-runner-backend", "flashinfer_cutedsl"],
}
UNFIT_BECAUSE = {"vllm": "not divisible by", "sglang": "Invalid quantization"}

pytestmark = pytest.mark.timeout(7200)


def deployments(engine, data, folder):
    """Each with its model's name."""
    configs = {path.name: path for path in sorted(data.glob("serving*/configs/*"))}
    if os.environ.get("SPLITSERVE_TEST_PLANS"):
        for model, device in itertools.product(sorted(data.glob("serving/configs/*")), MACHINES):
            keys = {"device": device, "devices": MACHINES[device], "workload": WORKLOAD}
            spec = Spec(model=str(model), backend=engine, **keys)
            best = plan(spec, load_workload(spec)).layouts[0]
            yield model.name, resolve(spec, parse_layout(best.layout), groups=best.groups)
        return
    for name, quantization, device, layout, keys in CASES:
        model = str(configs[name])
        if quantization:
            config = json.loads((configs[name] / "config.json").read_text())
            model = written(folder / name, config | {"quantization_config": quantization})
        keys = {"device": device, "layouts": (layout,), "workload": WORKLOAD, **keys}
        yield name, resolve(Spec(model=model, backend=engine, **keys), parse_layout(layout))


def command_of(deployment, worker, *further):
    return {
        "arguments": [*worker.arguments[2:], *further],
        "environment": worker.environment,
        "memory_gb": GPUS[deployment.device].memory_gb,
    }


def checked(engine, python, sm, commands, folder):
    (folder / "commands.json").write_text(json.dumps(commands))
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_CACHE_ROOT": str(folder)}
    if engine == "sglang":
        paths = (Path(python).parents[1] / "sglang", HERE.parent / "sglang/environment")
        environment["PYTHONPATH"] = ":".join(map(str, paths))
    words = [HERE / "check_commands.py", engine, str(sm), "commands.json", "results.json"]
    subprocess.run([python, "-P", *words], cwd=folder, env=environment, check=True)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_engine_takes_each_worker_as_planned(engine, vllm_python, test_data, tmp_path):
    commands, settings, with_towers = {90: {}, 100: {}}, {}, set()
    for model, deployment in deployments(engine, test_data, tmp_path):
        for worker in processes.pools(deployment, "."):
            name = f"{model} {deployment.weights} {deployment.device} {worker.group.pool}"
            commands[GPUS[deployment.device].sm][name] = command_of(deployment, worker)
            settings[name] = worker.group.engine
            if "vision" in deployment.traits:
                with_towers.add(name)
            if (model, deployment.device) == (R1, "h200"):
                commands[90]["control"] = command_of(deployment, worker, *UNFIT[engine])
    found = {}
    for sm, each in commands.items():
        found |= checked(engine, vllm_python, sm, each, tmp_path)
    print(*found.items(), sep="\n")
    assert UNFIT_BECAUSE[engine] in found.pop("control")["error"]
    assert {name: each["error"] for name, each in found.items() if "error" in each} == {}
    for name, each in found.items():
        exchange = settings[name].experts.exchange
        assert each["block_size"] == settings[name].block_size, name
        assert not each["attention"].upper().startswith(("TRITON", "FLEX")), name
        assert (each["exchange"] in GATHERS) == (exchange in (None, "gather")), name
        # SGLang's own rule counts on gathering, and on images, which we never send.
        if engine == "sglang" and exchange != "deepep" and name not in with_towers:
            assert each["memory"] <= each["own_memory"] + 0.001, name


def test_tensorrt_llm_has_each_key_and_value(test_data, tmp_path):
    for model, deployment in deployments("trtllm", test_data, tmp_path):
        print(model, deployment.device, deployment.layout)
        for group in deployment.groups:
            config = dict(flatten(engine_config(deployment, group)))
            for key, value in config.items():
                allowed = TRTLLM_KEYS[key]
                assert value in allowed if isinstance(allowed, set) else type(value) is allowed
            assert config["kv_cache_config.tokens_per_block"] == TRTLLM_BLOCKS.get(model, 32)
