"""The notebook chores behind the Makefile: edit, save, outputs, export and check."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat

ROOT = Path(__file__).resolve().parent.parent
KERNEL = {"display_name": "python3", "language": "python", "name": "python3"}


def run(tool: str, *arguments: str | Path, cwd: Path = ROOT) -> None:
    """Run a program of this environment, and stop if it fails."""
    if status := subprocess.run([Path(sys.executable).parent / tool, *arguments], cwd=cwd).returncode:
        sys.exit(status)


def notebook(name: str) -> Path:
    return ROOT / "nbs" / f"{name}.ipynb"


def script(name: str) -> Path:
    return ROOT / "scratch" / f"{name}.py"


def edit(*names: str) -> None:
    """Copy notebooks to scripts in scratch/."""
    import jupytext

    (ROOT / "scratch").mkdir(exist_ok=True)
    for name in names:
        jupytext.write(jupytext.read(notebook(name)), script(name), fmt="py:percent")


def save(*names: str) -> None:
    """Put edited scripts back, keeping the outputs and ids of unchanged cells, then format and export."""
    import jupytext
    from jupytext.combine import combine_inputs_with_outputs

    for name in names:
        edited = jupytext.read(script(name), fmt="py:percent")
        if notebook(name).exists():
            edited = combine_inputs_with_outputs(edited, jupytext.read(notebook(name)), "py:percent")
        write(edited, notebook(name))
    run("ruff", "check", "--quiet", "--select", "I", "--fix", *map(notebook, names))
    run("ruff", "format", "--quiet", *map(notebook, names))
    export()


def write(content: nbformat.NotebookNode, path: Path) -> None:
    """Write a notebook without the metadata that changes from run to run."""
    content.metadata = {"kernelspec": KERNEL}
    for cell in content.cells:
        cell.metadata = {}
        for part in [cell, *cell.get("outputs", [])]:
            if "execution_count" in part:
                part.execution_count = None
    nbformat.write(content, path)


def outputs(*names: str) -> None:
    """Run notebooks, except their `gpu` and `slow` cells, and store what they show."""
    from nbclient import NotebookClient

    for name in names:
        content = nbformat.read(notebook(name), as_version=4)
        for cell in content.cells:
            if {"#|gpu", "#|slow"} & set(cell.source.replace(" ", "").splitlines()):
                cell.metadata.tags = ["skip-execution"]
        with tempfile.TemporaryDirectory() as cache:
            NotebookClient(content, timeout=600).execute(
                cwd=ROOT / "nbs", env=os.environ | {"PYTHONPATH": str(ROOT), "SURGNB_CACHE": cache}
            )
        for cell in content.cells:
            if cell.cell_type == "code":  # standard error holds progress bars and local paths
                cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        write(content, notebook(name))


def export(root: Path = ROOT) -> None:
    """Write the package from the notebooks, and README.md from the prose of index.ipynb."""
    run("nbdev_export", cwd=root)
    cells = nbformat.read(root / "nbs" / "index.ipynb", as_version=4).cells
    prose = "\n\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    (root / "README.md").write_text(prose.replace("](../", "](") + "\n", encoding="utf-8")


def check() -> None:
    """Fail if a fresh export differs from the package or README in the working tree."""

    def exported(root: Path) -> dict[Path, bytes]:
        return {
            path.relative_to(root): path.read_bytes() for path in [*root.glob("surgnb/**/*.py"), root / "README.md"]
        }

    with tempfile.TemporaryDirectory() as folder:
        fresh = Path(folder)
        shutil.copytree(ROOT / "nbs", fresh / "nbs")
        shutil.copy(ROOT / "settings.ini", fresh)
        (fresh / "surgnb").mkdir()
        shutil.copy(ROOT / "surgnb" / "__init__.py", fresh / "surgnb")
        export(fresh)
        stale = {path for path, _ in exported(fresh).items() ^ exported(ROOT).items()}
    if stale:
        sys.exit(f"These differ from the notebooks; run `make export`: {', '.join(sorted(map(str, stale)))}")
    print("The exports match the notebooks.")


if __name__ == "__main__":
    {chore.__name__: chore for chore in (edit, save, outputs, export, check)}[sys.argv[1]](*sys.argv[2:])
