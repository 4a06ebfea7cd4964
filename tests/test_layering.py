"""The shape of the package, read from its import statements."""

import ast
import configparser
import re
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GDAL, TORCH = {"rasterio", "pyogrio"}, {"torch", "transformers"}
BASE = {"errors", "files", "predict", "processes", "recipe", "terminal"}
# Each layer, and the libraries that it may not use. It may use the layers before it.
LAYERS = {
    "roads": GDAL | TORCH,
    "metrics": GDAL | TORCH,
    "imagery": TORCH,
    "vectors": TORCH,
    "dataset": TORCH,
    "model": GDAL,
    "adapters": GDAL,
    "evaluation": set(),
    "training": GDAL,
    "mapping": set(),
    "conversation": set(),
    "review": set(),
}
OPTIONAL = {"distributed", "liger_kernel"}
TOKENIZER_NEEDS = {"protobuf", "sentencepiece"}  # imported by transformers, for Vicuna


def imports(folder):
    """Yield each imported name, split at its dots, wherever in a file it is imported."""
    for path in folder.rglob("*.py") if folder.is_dir() else [folder.with_suffix(".py")]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (f"{prefix}{alias.name}".split(".") for alias in node.names)


def plain(name):
    return re.match(r"[\w-]+", name)[0].lower().replace("-", "_")


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    below, barred = list(LAYERS)[: list(LAYERS).index(layer)], LAYERS[layer]
    names = list(imports(ROOT / "navgpt_lite" / layer))
    ours = {name[1] for name in names if name[0] == "navgpt_lite" and name[1:]}
    assert ours <= {layer, *below, *BASE}
    assert not {name[0] for name in names} & barred


def test_reading_and_scoring_a_dataset_import_neither_gdal_nor_torch():
    code = "import sys, navgpt_lite.dataset.storage, navgpt_lite.metrics; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pyarrow" in loaded and not (GDAL | TORCH) & set(loaded)


def test_the_declared_dependencies_are_the_imported_ones():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = setup["options.extras_require"]
    lists = setup["options"]["install_requires"], extras["review"]
    declared = {plain(name) for names in lists for name in names.split()}
    modules = {name[0] for name in imports(ROOT / "navgpt_lite")} - {"navgpt_lite", *OPTIONAL}
    providers = packages_distributions()
    used = {plain(providers[module][0]) for module in modules - sys.stdlib_module_names}
    assert used == declared - TOKENIZER_NEEDS
