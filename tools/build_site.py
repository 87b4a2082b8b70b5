"""Build the Quarto site in _docs/ from the README, the docs and the notebooks' stored outputs, and check its links.

No notebook is run. The sources are copied to _proc/ in the repository's own layout, so one relative link serves both.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import yaml
from bs4 import BeautifulSoup
from reference import build_reference_pages

ROOT = Path(__file__).resolve().parent.parent
STAGE, SITE = ROOT / "_proc", ROOT / "_docs"


def split_front_matter(text: str) -> tuple[str, str]:
    """A page's first heading and the quoted line under it as Quarto's metadata, and the rest of the page."""
    title, subtitle, rest = re.fullmatch(r"# (.*)\n*(?:> (.*)\n?)?((?s:.*))", text).groups()
    return f"---\n{yaml.safe_dump({'title': title, 'subtitle': subtitle or ''})}---\n", rest


def write_page(name: str | Path, text: str) -> None:
    """Stage a Markdown page. The README is the site's index."""
    (STAGE / name).parent.mkdir(parents=True, exist_ok=True)
    (STAGE / name).write_text("".join(split_front_matter(text.replace("README.md)", "index.md)"))), encoding="utf-8")


def stage_notebook(path: Path) -> None:
    """Copy a notebook without nbdev's directives. What `export` hides, which is the imports, is folded away."""
    content = nbformat.read(path, as_version=4)
    metadata, content.cells[0].source = split_front_matter(content.cells[0].source)
    for cell in content.cells:
        if cell.cell_type == "code" and (directive := re.match(r"# ?\| (\w+) ?(.*)\n?", cell.source)):
            replacements = {
                "default_exp": f"# This notebook defines surgnb.{directive[2]}",
                "export": "#| code-fold: true\n#| code-summary: Imports and other details\n",
                "gpu": "# Needs a GPU, and was not run for this page.\n",
            }
            cell.source = replacements.get(directive[1], "") + cell.source[directive.end() :]
    content.cells.insert(0, nbformat.v4.new_raw_cell(metadata))
    target = STAGE / path.relative_to(ROOT)
    target.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(content, target)


def stage_chapters(folder: Path) -> Iterator[str | dict]:
    """Stage the notebooks under `folder`, and give their part of the sidebar: a section for each folder."""
    for path in sorted(folder.glob("[0-9]*")):
        if path.is_dir():
            yield {
                "section": path.name.partition("_")[2].replace("_", " ").capitalize(),
                "contents": list(stage_chapters(path)),
            }
        elif path.suffix == ".ipynb":
            stage_notebook(path)
            yield path.relative_to(ROOT).as_posix()


def stage_manual() -> list[str]:
    """Stage the Markdown pages, and give those of docs/ in the order in which the README's tables link them."""
    shutil.copytree(ROOT / "docs", STAGE / "docs")
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        write_page("index.md" if path.name == "README.md" else path.relative_to(ROOT), path.read_text(encoding="utf-8"))
    rows = [line for line in (ROOT / "README.md").read_text(encoding="utf-8").splitlines() if line.startswith("|")]
    listed = re.findall(r"docs/[\w-]+\.md", "".join(rows))
    return list(dict.fromkeys(listed + sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))))


def stage_site() -> None:
    """Lay out the Quarto project."""
    for folder in STAGE, SITE:
        shutil.rmtree(folder, ignore_errors=True)
    manual = stage_manual()
    reference = build_reference_pages(ROOT)
    for name, text in reference.items():
        write_page(name, text)
    contents = [
        "index.md",
        {"section": "Manual", "contents": manual},
        *stage_chapters(ROOT / "nbs"),
        {"section": "Reference", "contents": list(reference)},
        {"section": "Project", "contents": ["CONTRIBUTING.md", "CHANGELOG.md"]},
    ]
    project = {
        "project": {"type": "website", "render": ["*.md", "docs/*.md", "reference/*.md", "nbs/**/*.ipynb"]},
        "website": {
            "title": "surgnb",
            "sidebar": {"style": "docked", "search": True, "collapse-level": 1, "contents": contents},
            "page-navigation": True,
        },
        "format": {
            "html": {
                "toc": True,
                "html-math-method": "mathml",
                "code-overflow": "wrap",
                "grid": {"body-width": "1000px"},
            }
        },
        "execute": {"enabled": False},
    }
    (STAGE / "_quarto.yml").write_text(yaml.safe_dump(project))


def find_broken_links(site: Path) -> list[str]:
    """The links and pictures that lead to no file of the site, or to no place in it. Links to other sites are not tried."""
    pages = {path.resolve(): BeautifulSoup(path.read_bytes(), "html.parser") for path in site.rglob("*.html")}
    places, broken = {path: {tag["id"] for tag in page.select("[id]")} for path, page in pages.items()}, set()
    for path, page in pages.items():
        for address in {tag.get("href") or tag.get("src") or "" for tag in page.select("[href], [src]")}:
            if not (parts := urlsplit(address)).scheme and not parts.netloc:
                target = (path.parent / unquote(parts.path)).resolve() if parts.path else path
                target = target / "index.html" if target.is_dir() else target
                unrendered = target.suffix in (".md", ".ipynb")
                if (
                    unrendered
                    or not target.is_file()
                    or (parts.fragment and unquote(parts.fragment) not in places.get(target, ()))
                ):
                    broken.add(f"{path.relative_to(site.resolve())}: {address}")
    return sorted(broken)


def main() -> None:
    quarto = shlex.split(os.environ.get("QUARTO", "quarto"))
    if not shutil.which(quarto[0]):
        sys.exit(
            "The site needs Quarto, from quarto.org or conda-forge. Put it on the path, or set QUARTO to its command."
        )
    stage_site()
    subprocess.run([*quarto, "render", STAGE, "--log-level", "warning"], check=True)
    shutil.move(STAGE / "_site", SITE)
    if broken := find_broken_links(SITE):
        sys.exit("\n".join(["Broken links:", *broken]))
    print(f"Built {len(list(SITE.rglob('*.html')))} pages with no broken link. Open {SITE / 'index.html'}")


if __name__ == "__main__":
    main()
