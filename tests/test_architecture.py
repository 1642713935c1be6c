"""The rules of docs/architecture.md, held against the source."""

import ast
import graphlib
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import get_args

import pytest

from splitserve.config.spec import BackendName

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "harness": {"deploy", "splitserve"},
    "deploy": {"splitserve"},
    "router": {"splitserve"},
    "prefill": {"splitserve"},
    "decode": {"splitserve"},
    "splitserve": set(),
}
MAY_NAME_A_BACKEND = ("deploy.backends", "router.handoff", "splitserve.engine.load")
STEP_COSTS = "splitserve.policy.step_costs"  # a `Deployment` holds them
SOCKETS_TENSORS_AND_CLOCKS = {"asyncio", "socket", "time", "torch", "dynamo", "aiohttp"}


@cache
def modules():
    paths = [path for package in MAY_IMPORT for path in (ROOT / package).rglob("*.py")]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    return {
        name.removesuffix(".__init__"): ast.parse(path.read_text())
        for name, path in zip(names, paths, strict=True)
    }


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in modules() else node.module


def imports_under(prefix):
    inside = [name for name in modules() if f"{name}.".startswith(f"{prefix}.")]
    assert inside
    return [(name, imported) for name in inside for imported in imports_of(modules()[name])]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_down(package):
    above = set(MAY_IMPORT) - MAY_IMPORT[package] - {package}
    assert [pair for pair in imports_under(package) if pair[1].split(".")[0] in above] == []


@pytest.mark.parametrize(
    "package", ["splitserve.config", "splitserve.policy", "splitserve.traffic"]
)
def test_settings_and_policy_are_pure(package):
    assert [
        (name, imported)
        for name, imported in imports_under(package)
        if imported.startswith(("splitserve.runtime", "splitserve.engine"))
        or imported.split(".")[0] in SOCKETS_TENSORS_AND_CLOCKS
    ] == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: set(imports_of(tree)) & set(modules()) for name, tree in modules().items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_no_packages_import_each_other_in_a_circle():
    """At every depth: an import counts between the two siblings in which its ends lie."""
    graph = defaultdict(set)
    for name, tree in modules().items():
        for imported in set(imports_of(tree)) & set(modules()) - {STEP_COSTS}:
            ends = name.split("."), imported.split(".")
            for depth, (ours, theirs) in enumerate(zip(*ends, strict=False)):
                if ours != theirs:
                    graph[*ends[0][:depth], ours].add((*ends[0][:depth], theirs))
                    break
    assert ("harness", "mlperf") in graph["harness", "plan"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "part", ["question", "rows", "costs", "loads", "settings", "search", "simulator", "explain"]
)
def test_below_the_question_nothing_reads_a_spec_a_backend_or_mlperfs_rules(part):
    """A load is handed its `RunRules`, and calls LoadGen's arithmetic."""
    above = ("deploy", "harness.models", "harness.gpus", "harness.plan.from_spec")
    above += ("harness.mlperf",) * (part != "loads")
    pairs = imports_under(f"harness.plan.{part}")
    assert [pair for pair in pairs if pair[1].startswith(above)] == []
    trees = {name: modules()[name] for name, _ in pairs}
    assert [
        name
        for name, tree in trees.items()
        if any(isinstance(node, ast.alias) and node.name == "Spec" for node in ast.walk(tree))
    ] == []


def backend_comparisons(tree):
    """`emulated` is also a basis, so it counts only beside the word backend."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare | ast.MatchValue):
            named = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
            named &= set(get_args(BackendName))
            if named - {"emulated"} or (named and "backend" in ast.unparse(node)):
                yield node.lineno


def test_only_backends_handoffs_and_the_loader_compare_a_backends_name():
    assert list(backend_comparisons(ast.parse("x = spec.backend in ('emulated',)"))) == [1]
    assert [
        f"{name}:{line}"
        for name, tree in modules().items()
        if not name.startswith(MAY_NAME_A_BACKEND)
        for line in backend_comparisons(tree)
    ] == []
