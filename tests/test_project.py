"""The shape of the project: its layers, its notebooks and its wheel."""

import ast
import importlib
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell

ROOT = Path(__file__).resolve().parent.parent
LAYERS = {"core": 0, "runtime": 1, "video": 2, "synthetic": 3, "learn": 4, "report": 5, "cohort": 6, "workflow": 7}
LAYERS |= {"phase": 8, "skill": 8, "review": 9, "cli": 10}
METHODS = {
    "learn": "group_drsl",
    "phase": "attention regularizer temporal opera baselines metrics opera_plus.spatial_heads opera_plus.networks "
    "opera_plus.hmm training.frame_classifier training.finetuning training.spatial_heads",
    "skill": "models.clips models.spatial_attention models.spatial_supervision models.temporal_attention "
    "models.clip_network models.video_network evaluation.baselines evaluation.metrics",
}


def read_book(root):
    """The cells of each notebook in a chapter, by its path under nbs/."""
    paths = [path for path in sorted(root.glob("nbs/*/**/*.ipynb")) if ".ipynb_checkpoints" not in path.parts]
    assert paths, "There are no notebooks to check."
    return {path.relative_to(root / "nbs"): nbformat.read(path, as_version=4).cells for path in paths}


@pytest.fixture(scope="module")
def book():
    return read_book(ROOT)


@pytest.fixture
def tools(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module


def strip_number(name):
    return name.partition("_")[2]


def get_module_name(cells):
    match = re.search(r"(?m)^# ?\| default_exp (\S+)", "\n".join(cell.source for cell in cells))
    return match and match[1]


def join_markdown(cells):
    return "\n\n".join(cell.source for cell in cells if cell.cell_type == "markdown")


def count_lines_between_examples(cells):
    """The most exported lines in a row. A cell of nothing but imports is no example."""
    line_counts = [0]
    for cell in cells:
        if cell.cell_type == "code" and re.match(r"# ?\| export", cell.source):
            line_counts[-1] += count_lines_without_docstrings(cell.source) - 1
        elif cell.cell_type == "code" and not all(
            isinstance(node, ast.Import | ast.ImportFrom) for node in ast.parse(cell.source).body
        ):
            line_counts.append(0)
    return max(line_counts)


def find_broken_links(path, text):
    """The relative links in the Markdown `text` of `path` that lead to no file, or to no heading in it."""
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"(?s)```.*?```|`[^`\n]*`", "", text)):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        if not target.exists():
            yield link
        elif anchor:
            content = target.read_text(encoding="utf-8")
            content = join_markdown(nbformat.reads(content, 4).cells) if target.suffix == ".ipynb" else content
            headings = re.findall(r"(?m)^#+ (.*)", content.lower())
            if anchor not in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]:
                yield link


def test_structure_checks_detect_violations(tmp_path):
    with pytest.raises(AssertionError, match="no notebooks"):
        read_book(tmp_path)
    cells = [new_code_cell(source) for source in ("# | exports\na = 1\nb = 2", "import os", "# | export\nc = 3", "a")]
    assert count_lines_between_examples(cells * 2) == 3
    (tmp_path / "b.md").write_text("# A heading, `here`")
    text = "[a](b.md#a-heading-here) [a](b.md#gone) [a](gone.ipynb) [a](https://example.org) `[a](code)`"
    assert list(find_broken_links(tmp_path / "a.md", text)) == ["b.md#gone", "gone.ipynb"]


def test_every_package_has_a_layer():
    assert {path.parent.name for path in ROOT.glob("surgnb/*/*.py")} == set(LAYERS)


@pytest.fixture(scope="module")
def import_graph():
    """Map each module to the modules that it imports from."""
    graph = {}
    for path in ROOT.glob("surgnb/*/**/*.py"):
        package = ".".join(path.parent.relative_to(ROOT).parts)
        imported = graph[f"{package}.{path.stem}".removesuffix(".__init__")] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(resolve_name("." * node.level + (node.module or ""), package))
    return graph


@pytest.mark.parametrize("package", LAYERS)
def test_package_imports_only_lower_layers(package, import_graph):
    modules = {module: imported for module, imported in import_graph.items() if module.split(".")[1] == package}
    assert any(modules.values())
    edges = {
        (module, f"{name}.cli".split(".")[1])  # the top-level names are the command line's to import
        for module, imported in modules.items()
        for name in imported
        if name.startswith("surgnb")
    }
    assert not [(module, other) for module, other in edges if other != package and LAYERS[other] >= LAYERS[package]]


def test_import_graph_has_no_cycle(import_graph):
    assert set(TopologicalSorter(import_graph).static_order()) >= import_graph.keys()


def test_directory_has_at_most_12_modules():
    module_counts = Counter(path.parent for path in ROOT.glob("surgnb/*/**/*.py") if path.stat().st_size)
    assert max(module_counts.values()) <= 12, module_counts.most_common(1)


def test_notebook_numbers_are_unique(book):
    assert [path.name for path in ROOT.glob("nbs/*.ipynb")] == ["index.ipynb"]
    assert not [str(path) for path in book if not re.fullmatch(r"(\d+_[a-z_]+/)+\d\d_[a-z]\w*\.ipynb", path.as_posix())]
    numbers = Counter(f"{path.parent}/{path.name[:2]}" for path in book)
    assert not [number for number, count in numbers.items() if count > 1]


def test_notebook_path_matches_its_module(book):
    special_modules = {
        "cli.entry_point": "__main__",
        "phase.evaluation.evaluate": "phase.evaluation.__init__",
        "skill.evaluation.evaluate": "skill.evaluation.__init__",
    }
    mismatches = []
    for path, cells in book.items():
        parts = [strip_number(part) for part in path.with_suffix("").parts if part != "8_internals"]
        expected = ".".join(parts) if parts[0] in LAYERS and parts[-1] != "overview" else None
        if get_module_name(cells) != special_modules.get(expected, expected):
            mismatches.append(f"{path} exports {get_module_name(cells)}")
    assert not mismatches


def test_notebook_links_to_the_next(book):
    for (path, cells), (next_path, _) in pairwise(book.items()):
        link = re.fullmatch(r"Next: \[.+\]\((.+)\)", cells[-1].source)
        assert link and (ROOT / "nbs" / path.parent / link[1]).resolve() == ROOT / "nbs" / next_path, path


def count_lines_without_docstrings(source):
    return len(re.sub(r'(?s) *""".*?"""\n', "", source).splitlines())


def test_no_cell_is_over_60_lines(book):
    longest = {
        str(path): max(count_lines_without_docstrings(cell.source) for cell in cells) for path, cells in book.items()
    }
    assert max(longest.values()) <= 60, ", ".join(path for path in longest if longest[path] > 60)


def test_examples_are_at_most_100_exported_lines_apart(book):
    longest = {str(path): count_lines_between_examples(cells) for path, cells in book.items()}
    assert max(longest.values()) <= 100, ", ".join(path for path in longest if longest[path] > 100)


def test_a_method_notebook_links_its_paper_and_ends_with_exercises(book):
    modules = {get_module_name(cells): cells for cells in book.values()}
    methods = {f"{package}.{name}" for package, names in METHODS.items() for name in names.split()}
    texts = {method: join_markdown(modules[method]) for method in sorted(methods)}
    unlinked = [method for method, text in texts.items() if "](https://" not in text]
    unexercised = [method for method, text in texts.items() if re.findall(r"(?m)^#+ (.*)", text)[-1] != "Exercises"]
    assert not unlinked + unexercised, f"No link: {unlinked}. No exercises: {unexercised}."


def test_links_between_notebooks_and_docs_resolve(book):
    texts = {ROOT / "nbs" / path: join_markdown(cells) for path, cells in book.items()}
    texts |= {path: path.read_text(encoding="utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
    assert not [
        f"{path.relative_to(ROOT)}: {link}" for path, text in texts.items() for link in find_broken_links(path, text)
    ]


def test_notebook_outputs_have_no_error_or_local_path(book):
    outputs = {path: [output for cell in cells for output in cell.get("outputs", [])] for path, cells in book.items()}
    assert not [
        str(path)
        for path, cell_outputs in outputs.items()
        if not cell_outputs or "'output_type': 'error'" in str(cell_outputs)
    ]
    assert not [
        str(path)
        for path, cell_outputs in outputs.items()
        if re.search(r"/tmp/tmp\w{8}\b|/site-packages/", str(cell_outputs))
    ]


def test_recipe_gpu_cells_have_no_output(book):
    recipes = [cells for path, cells in book.items() if strip_number(path.parent.name) == "recipes"]
    flagged = [[cell for cell in cells if cell.source.startswith("# | gpu")] for cells in recipes]
    assert recipes and all(flagged)
    assert not any(cell.outputs for cells in flagged for cell in cells)


def test_site_contains_every_page_and_public_name(book, tools, tmp_path, monkeypatch):
    site = tools("build_site")
    monkeypatch.setattr(site, "STAGE", tmp_path / "stage")
    monkeypatch.setattr(site, "SITE", tmp_path / "site")
    site.stage_site()
    sidebar = (site.STAGE / "_quarto.yml").read_text()
    pages = [f"nbs/{path.as_posix()}" for path in book] + [f"docs/{path.name}" for path in ROOT.glob("docs/*.md")]
    assert not [page for page in pages if page not in sidebar or not (site.STAGE / page).exists()]
    for package in LAYERS:
        reference = (site.STAGE / f"reference/{package}.md").read_text(encoding="utf-8")
        code = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "surgnb" / package).rglob("*.py"))
        names = re.findall(r"(?m)^(?:def|class) ([a-zA-Z]\w*)", code)
        assert names and not [name for name in names if f"### `{name}`" not in reference]


def test_the_wheel_works_outside_the_checkout(tmp_path, operations, tiny_backbone):
    source = shutil.copytree(ROOT / "surgnb", tmp_path / "source/surgnb").parent
    for name in "README.md", "LICENSE", "pyproject.toml", "settings.ini", "setup.py", "MANIFEST.in":
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source], check=True, capture_output=True
    )
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    script = f"""
import surgnb
assert surgnb.__file__.startswith({str(tmp_path / "site")!r})
surgnb.PhaseRecognizer(backbone={str(tiny_backbone)!r}, epochs=1).fit(surgnb.Cohort.open({str(operations)!r})).save("model")
from surgnb.cli.main import main
main(["phase", "predict", "model", {str(operations / "videos/case01.mp4")!r}, "--out", "out"])
"""
    subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        check=True,
    )
    assert (tmp_path / "out/case01.html").exists()


def test_site_link_check_detects_broken_links(tools, tmp_path):
    links = ["b.html#here", "./", "https://example.org/", "b.html#gone", "gone.html", "page.md"]
    (tmp_path / "index.html").write_text("".join(f'<a href="{link}">a</a>' for link in links) + '<img src="gone.png">')
    (tmp_path / "b.html").write_text('<h2 id="here">b</h2>')
    (tmp_path / "page.md").touch()
    broken = tools("build_site").find_broken_links(tmp_path)
    assert broken == [f"index.html: {link}" for link in ("b.html#gone", "gone.html", "gone.png", "page.md")]
