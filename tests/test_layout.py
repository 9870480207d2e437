import ast
import inspect
import re
from pathlib import Path

import pytest

import crckit
from crckit.base.registry import OURS

ROOT = Path(__file__).parents[1]
LEVELS = [
    "crckit.cli",
    "crckit.evaluation crckit.plots crckit.saving",
    "crckit.graph crckit.collaborative crckit.linear",
    "crckit.training",
    "crckit.base",
    "extractors.transformers",
    "extractors.features",
    "extractors.networks",
    "extractors.reading",
    "extractors.runtime",
]
DEPTHS = {part: depth for depth, level in enumerate(LEVELS) for part in level.split()}


@pytest.mark.parametrize("part", DEPTHS)
def test_imports_only_point_down(part):
    folder = ROOT / part.replace(".", "/")
    files = list(folder.glob("*.py")) or [folder.with_suffix(".py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    imported = {".".join(module.split(".")[:2]) for module in modules}

    assert [name for name in imported if DEPTHS.get(name, len(LEVELS)) < DEPTHS[part]] == []


@pytest.mark.parametrize("name", [name for names in OURS.values() for name in names.values()])
def test_help_describes_each_parameter_with_its_default(name):
    estimator = getattr(crckit, name)

    listed = re.findall(r"^(\w+) : .*, default=(.*)\n    \S", inspect.getdoc(estimator), re.M)

    assert sorted(listed) == sorted((k, repr(v)) for k, v in estimator().get_params().items())
