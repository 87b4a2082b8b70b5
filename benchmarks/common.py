"""What the benchmarks share: where the real data are, and how figures are printed."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

DATA = Path(os.environ.get("SURGNB_TEST_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
SURGNB = Path(sys.executable).with_name("surgnb")
SHORT = "--short" in sys.argv  # a small synthetic run with random weights, which shows only that a benchmark works


def weights_of(name: str, folder: Path) -> str:
    """The backbone `name` or, in a short run, a folder with random weights for its architecture."""
    from surgnb.learn.backbones import Backbone, BackboneSpec, save_backbone

    if not SHORT:
        return name
    if not (folder / name).exists():
        spec = BackboneSpec(name, name.partition(".")[0], (224, 224), (0.5,) * 3, (0.25,) * 3)
        save_backbone(Backbone(spec), folder / name)
    return str(folder / name)


def peak_gib(command: list, **environment: str) -> float:
    """The most memory that a command held. It runs under a small parent, since a child's peak starts at its parent's size."""
    parent = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    kibibytes = subprocess.check_output([sys.executable, "-c", parent, *command], env=os.environ | environment)
    return int(kibibytes) / 2**20


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The median wall time of `work`."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2]


def cold(command: list, repeats: int = 1) -> float:
    """The median wall time of a whole command, each time with an empty cache."""

    def run() -> None:
        with tempfile.TemporaryDirectory() as cache:
            ended = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"SURGNB_CACHE": cache})
        if ended.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{ended.stderr}")

    return seconds(run, repeats)


def show(title: str, table: pd.DataFrame, digits: int = 2) -> None:
    """Print a table as Markdown."""
    from surgnb.workflow.experiments import format_markdown_table

    print(f"\n{title}\n\n{format_markdown_table(table.round(digits).fillna(''))}", flush=True)


def run_studies(description: str | None, studies: Sequence[Callable[[Path], None]]) -> None:
    """Run the studies that the command line names, each given the folder that it names first."""
    named = {study.__name__.replace("_", "-"): study for study in studies}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    parser.add_argument("studies", nargs="+", choices=named)
    parser.add_argument("--short", action="store_true")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    for name in given.studies:
        named[name](given.folder)
