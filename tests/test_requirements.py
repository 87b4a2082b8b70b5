"""settings.ini declares what is imported."""

import ast
import json
import sys
from configparser import ConfigParser
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import surgnb

ROOT = Path(surgnb.__file__).resolve().parent.parent


def declared(*extras):
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini", encoding="utf-8")
    values = [settings["package"]["requirements"], *(settings["extras"][extra] for extra in extras)]
    return {canonicalize_name(Requirement(text).name) for value in values for text in value.split()}


def undeclared(sources, requirements):
    """The libraries that some code imports and that no requirement brings. IPython is there wherever it is asked for."""
    modules = set()
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.Import):
            modules |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module.partition(".")[0])
    assert "torch" in modules
    owners = packages_distributions()
    modules -= {*sys.stdlib_module_names, "surgnb", "IPython"}
    return {name for name in modules if not set(map(canonicalize_name, owners.get(name, []))) & set(requirements)}


def test_the_package_declares_what_it_imports():
    sources = [path.read_text(encoding="utf-8") for path in (ROOT / "surgnb").rglob("*.py")]
    assert undeclared(sources, declared()) == {"albumentations"}
    assert not undeclared(sources, declared("augment"))


def test_the_book_extra_brings_all_that_the_notebooks_import():
    notebooks = [json.loads(path.read_bytes()) for path in ROOT.glob("nbs/[0-9]_*/**/[0-9]*.ipynb")]
    cells = [cell for notebook in notebooks for cell in notebook["cells"] if cell["cell_type"] == "code"]
    sources = ["".join(line for line in cell["source"] if not line.startswith(("!", "%"))) for cell in cells]
    assert not undeclared(sources, declared("book", "augment"))
