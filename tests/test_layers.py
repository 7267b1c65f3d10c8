"""Imports point down the layers of the architecture page, and no modules import each other in a circle."""

import ast
import graphlib
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"
LAYERS = [
    {"pymc", "numpyro"},
    {"_frontend"},
    {"pytensor", "algebra", "testing"},
    {"_debug"},
    {"_marginal"},
    {"_execute"},
    {"_plan"},
    {"_optimize"},
    {"_discover"},
    {"_graph"},
    {"_ir"},
    {"_base", "dtypes", "errors"},
]
DEPTH = {package: depth for depth, packages in enumerate(LAYERS) for package in packages}
FILES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in FILES else node.module


IMPORTS = {module: set(imported(path)) & FILES.keys() for module, path in FILES.items()}


def points_down(module, other):
    own, target = (name.partition(".")[2].partition(".")[0] for name in (module, other))
    if not own or own == target:
        return True
    return bool(target) and (DEPTH[own] < DEPTH[target] or DEPTH[own] == DEPTH[target] == len(LAYERS) - 1)


def test_imports_point_down():
    assert [(a, b) for a, others in IMPORTS.items() for b in sorted(others) if not points_down(a, b)] == []


def test_no_cycles():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES)
