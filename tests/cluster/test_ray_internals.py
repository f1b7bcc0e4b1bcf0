"""Tests that `ray_internals` is the only module that depends on Ray's private parts.

import-linter cannot check this, because it treats an external package as a single module.
"""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import raysuite

PACKAGE_DIRECTORY = Path(raysuite.__file__).parent
PRIVATE_NAME_PATTERN = re.compile(r"\._(?!_)")


def list_private_ray_uses(source):
    """Return the private Ray names that `source` imports or accesses, and its imports of `mock`."""
    nodes, imports = list(ast.walk(ast.parse(source))), []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imports += [(alias.asname or alias.name, prefix + alias.name) for alias in node.names]
    ray_imports = [(name, path) for name, path in imports if path.split(".")[0] == "ray"]
    bound_names = {name.split(".")[0] for name, _ in ray_imports}
    attributes = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    paths = [path for _, path in ray_imports]
    paths += [attribute for attribute in attributes if attribute.split(".")[0] in bound_names]
    mock_paths = [path for _, path in imports if path.startswith("unittest")]
    return [*filter(PRIVATE_NAME_PATTERN.search, paths), *mock_paths]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from ray._private import services", ["ray._private.services"]),
        ("from ray.train.torch import config as c; c._TorchBackend", ["c._TorchBackend"]),
        ("import ray.data; ray._raylet", ["ray._raylet"]),
        ("from unittest.mock import patch", ["unittest.mock.patch"]),
        ("import ray, torch; ray.__version__; torch._foreach_add_", []),
    ],
)
def test_list_private_ray_uses_detects_imports_and_attributes(source, expected):
    assert list_private_ray_uses(source) == expected


def test_only_ray_internals_uses_private_ray_names_or_patches():
    actual = [
        path.relative_to(PACKAGE_DIRECTORY).as_posix()
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if list_private_ray_uses(path.read_text())
    ]
    assert actual == ["cluster/ray_internals.py"]


@pytest.mark.slow
def test_importing_ray_internals_loads_no_ray_library():
    script = "import sys, raysuite.cluster.ray_internals; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"ray.data", "ray.train", "ray.tune", "torch"} & set(modules)
