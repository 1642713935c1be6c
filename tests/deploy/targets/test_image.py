import re
import subprocess
import sys
import tarfile
from importlib import metadata

from tests.deploy.deployments import deployment_of
from tests.deploy.targets.written import written

_LIST_IMPORTS = """
import sys
import aiohttp, huggingface_hub  # imported only when they are needed
import deploy.targets.download, router.service, router.http.service
print(router.__file__)
print(*{name.partition(".")[0] for name in sys.modules})
"""


def normal(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def test_the_routers_image_holds_all_that_its_processes_import_and_no_engine(tmp_path):
    written(deployment_of("3P+5D"), "compose", tmp_path)
    [archive] = re.findall(r"^ADD (\S+)", (tmp_path / "Dockerfile").read_text(), re.MULTILINE)
    with tarfile.open(tmp_path / archive) as source:
        source.extractall(tmp_path / "opt", filter="data")
    done = subprocess.run(
        [sys.executable, "-P", "-c", _LIST_IMPORTS],
        env={"PYTHONPATH": str(tmp_path / "opt")},
        capture_output=True,
        text=True,
        check=True,
    )
    origin, modules = done.stdout.splitlines()
    assert origin.startswith(str(tmp_path))
    pinned = dict(line.split("==") for line in (tmp_path / "requirements.txt").read_text().split())
    ours = {re.split(r"[^\w.-]", line)[0] for line in metadata.requires("splitserve")}
    owners = metadata.packages_distributions()
    imported = {normal(owner) for module in modules.split() for owner in owners.get(module, ())}
    assert {"ai-dynamo-runtime"} <= imported & ours <= set(pinned)
    assert not {"torch", "numba", "nixl-cu12"} & set(pinned)
