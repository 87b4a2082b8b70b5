"""The site's reference: the public names of each module, read from its notebook. Nothing is imported or run."""

import ast
import copy
import re
from dataclasses import dataclass
from pathlib import Path

import nbformat

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True)
class Module:
    name: str  # such as phase.opera
    title: str
    notebook: str
    code: list[ast.stmt]

    @property
    def package(self) -> str:
        return self.name.partition(".")[0]

    def anchor(self, *names: str) -> str:
        return "-".join([*self.name.split("."), *names])


def read_modules(root: Path) -> list[Module]:
    """The notebooks that export a module of a package, in reading order."""
    modules = []
    for path in sorted(root.glob("nbs/[0-9]*/**/[0-9]*.ipynb")):
        cells = [cell.source for cell in nbformat.read(path, as_version=4).cells]
        name = re.search(r"(?m)^# ?\| default_exp (\w+\.\S+)", "\n".join(cells))
        if name and ".ipynb_checkpoints" not in path.parts:
            code = ast.parse("\n".join(cell for cell in cells if re.match(r"# ?\| exports?\n", cell))).body
            title = cells[0].splitlines()[0].removeprefix("# ")
            modules.append(Module(name[1].removesuffix(".__init__"), title, path.relative_to(root).as_posix(), code))
    return modules


def select_public_definitions(code: list[ast.stmt]) -> list[Definition]:
    """The functions and classes in `code` that are for others to use."""
    found = [node for node in code if isinstance(node, Definition)]
    return [node for node in found if not node.name.startswith("_") or node.name in ("__init__", "__call__")]


def format_entry(node: Definition) -> list[str]:
    """The paragraphs about a function or class: its signature, with a class's fields, and its docstring."""
    head = copy.copy(node)
    head.body = [part for part in node.body if isinstance(part, ast.AnnAssign) and isinstance(node, ast.ClassDef)]
    text = re.sub(r"(`[^`]*`)|<", lambda match: match[1] or "&lt;", ast.get_docstring(node) or "")
    return [f"```python\n{ast.unparse(head).removesuffix(':')}\n```", text]


def format_module_section(module: Module, links: dict[str, str]) -> str:
    """One module's names. `links` leads to the entry of each class, for those that inherit from it."""
    parts = [f"## `{module.name}` {{#{module.anchor()}}}", f"Explained in [{module.title}](../{module.notebook})."]
    targets = [
        node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None) for node in module.code
    ]
    names = [name.id for target in filter(None, targets) for name in ast.walk(target) if isinstance(name, ast.Name)]
    if constants := [f"`{name}`" for name in names if not name.startswith("_")]:
        parts.append(f"Constants and types: {', '.join(constants)}.")
    for node in select_public_definitions(module.code):
        parts += [f"### `{node.name}` {{#{module.anchor(node.name)}}}", *format_entry(node)]
        if isinstance(node, ast.ClassDef):
            bases = [ast.unparse(base).partition("[")[0] for base in node.bases]
            parts += [f"It has the methods of {links[base]} too." for base in bases if base in links]
            parts += [
                paragraph for method in select_public_definitions(node.body) for paragraph in format_entry(method)
            ]
    return "\n\n".join(parts)


def build_reference_pages(root: Path) -> dict[str, str]:
    """Markdown by file name: an overview, then a page for each package."""
    modules = read_modules(root)
    links = {
        node.name: f"[`{node.name}`]({module.package}.md#{module.anchor(node.name)})"
        for module in modules
        for node in select_public_definitions(module.code)
    }
    top = re.findall(r"(?m)^lazy from \.\S+ import (.*)", (root / "surgnb/__init__.py").read_text(encoding="utf-8"))
    first = ", ".join(links[name] for name in sorted(", ".join(top).split(", ")))
    rows = [f"| [`{module.name}`]({module.package}.md#{module.anchor()}) | {module.title} |" for module in modules]
    overview = f"# All modules\n\nMost programs need only what `surgnb` itself holds: {first}.\n\n"
    pages = {"reference/index.md": overview + "\n".join(["| module | subject |", "|---|---|", *rows])}
    for package in dict.fromkeys(module.package for module in modules):
        sections = [format_module_section(module, links) for module in modules if module.package == package]
        pages[f"reference/{package}.md"] = "\n\n".join([f"# surgnb.{package}", *sections]) + "\n"
    return pages
