"""Imports run one way through the package's layers."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import geep_nb

PACKAGE_DIRECTORY = Path(geep_nb.__file__).parent
LAYERS = [
    "errors",
    "config",
    "utils",
    "data",
    "backends",
    "embedding",
    "models",
    "training",
    "methods",
    "evaluation",
    "reporting",
    "timing",
    "jobs",
    "cli",
]
TORCH_FREE_LAYERS = ["errors", "config", "utils", "data", "cli"]


def list_imports(source, package):
    """Return the absolute name of everything that `source` imports, lazily or inside a function too."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names.update(f"{module}.{alias.name}" for alias in node.names)
    return names


def iter_layer_imports(layer):
    for path in [*PACKAGE_DIRECTORY.glob(f"{layer}.py"), *PACKAGE_DIRECTORY.glob(f"{layer}/**/*.py")]:
        relative_path = path.relative_to(PACKAGE_DIRECTORY.parent)
        for name in list_imports(path.read_text(encoding="utf-8"), ".".join(relative_path.parent.parts)):
            yield str(relative_path), name


def test_list_imports_finds_relative_lazy_and_nested_imports():
    source = "lazy from ..cli.main import main\nfrom . import audit\ndef load():\n    import geep_nb.timing"
    assert list_imports(source, "geep_nb.jobs") == {"geep_nb.cli.main.main", "geep_nb.jobs.audit", "geep_nb.timing"}


def test_every_module_belongs_to_a_layer():
    names = {path.relative_to(PACKAGE_DIRECTORY).parts[0] for path in PACKAGE_DIRECTORY.rglob("*.py")}
    assert {name.removesuffix(".py") for name in names} - {"__init__", "_modidx"} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_lower_layers(layer):
    allowed_layers = LAYERS[: LAYERS.index(layer) + 1]
    violations = [
        (path, name)
        for path, name in iter_layer_imports(layer)
        if name.startswith("geep_nb.") and name.split(".")[1] not in allowed_layers
    ]
    assert violations == []


@pytest.mark.parametrize("layer", TORCH_FREE_LAYERS)
def test_layer_does_not_import_torch(layer):
    assert [(path, name) for path, name in iter_layer_imports(layer) if name.split(".")[0] == "torch"] == []
