"""Imports follow the layers of docs/architecture.md, through any number of modules."""

import ast
import re
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import pytest

import scstab

ROOT = Path(__file__).parent.parent
PACKAGE = Path(scstab.__file__).parent
LAYERS = re.findall(
    r"^\| `(\w+)` \|", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), re.MULTILINE
)
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
RETIRED_TERMS = re.compile(
    r"\b(?:(?:came|comes?|coming|gives?|giving)[ _]back|stayed|broke|fates?|counterparts?|valleys?"
    r"|islands?|contacts?|trades?|clouds?|out[ _]of[ _]date|given[ _]up)\b",
    re.IGNORECASE,
)


@cache
def parse_module(module):
    return ast.parse(SOURCES[module].read_text(encoding="utf-8"))


@cache
def list_imports(module):
    """Include imports inside functions. The top package loads the others only on first use."""
    package = module if SOURCES[module].name == "__init__.py" else module.rpartition(".")[0]
    imports = set()
    for node in ast.walk(parse_module(module)):
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names = {f"{base}.{alias.name}" for alias in node.names}
            imports |= {name if name in SOURCES else base for name in names}
    return imports - {"scstab"}


def find_transitive_imports(modules):
    imports, queue = set(), list(modules)
    while queue:
        if (module := queue.pop()) in SOURCES:
            queue += list_imports(module) - imports
            imports |= list_imports(module)
    return imports


def list_modules(layer):
    return [name for name in SOURCES if f"{name}.".startswith(f"scstab.{layer}.")]


def get_top_levels(modules):
    """Return the layers and third-party packages of `modules`."""
    return {name.removeprefix("scstab.").partition(".")[0] for name in modules}


def test_every_module_belongs_to_documented_layer():
    assert get_top_levels(SOURCES) == {*LAYERS, "scstab", "__main__"}


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_earlier_layers(layer):
    imported_layers = get_top_levels(find_transitive_imports(list_modules(layer)))
    assert imported_layers.isdisjoint(LAYERS[LAYERS.index(layer) + 1 :])


def test_imports_have_no_cycle():
    assert not [module for module in SOURCES if module in find_transitive_imports([module])]


@pytest.mark.parametrize(
    "layer", ["_kernels", "metrics", "_perturbations", "_reference", "_results"]
)
def test_algorithms_do_not_import_anndata(layer):
    imports = {name for module in list_modules(layer) for name in list_imports(module)}
    assert get_top_levels(imports).isdisjoint({"anndata", "scanpy"})


def test_private_modules_of_get_are_imported_only_by_get():
    importers = {
        module
        for module in SOURCES
        if any(name.startswith("scstab.get.") for name in list_imports(module))
    }
    assert get_top_levels(importers) == {"get"}


def test_only_pl_imports_matplotlib():
    importers = {
        module for module in SOURCES if "matplotlib" in get_top_levels(list_imports(module))
    }
    assert get_top_levels(importers) == {"pl"}


def test_dataframe_attrs_are_never_read():
    readers = [
        module
        for module in SOURCES
        if "h5py" not in list_imports(module)  # HDF5 nodes have attrs too
        for node in ast.walk(parse_module(module))
        if isinstance(node, ast.Attribute) and node.attr == "attrs"
        if isinstance(node.ctx, ast.Load)
    ]
    assert not readers


def test_source_and_manual_use_no_retired_term():
    paths = [*SOURCES.values(), ROOT / "README.md", *ROOT.glob("docs/*.md")]
    occurrences = {
        (path.name, term)
        for path in paths
        if path.name != "migrations.py"
        for term in RETIRED_TERMS.findall(path.read_text(encoding="utf-8").replace("_", " "))
    }
    assert not occurrences
