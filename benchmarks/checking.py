"""`surgnb check` and `surgnb phase evaluate` on a cohort of Cholec80's size and layout.

    python benchmarks/checking.py FOLDER

The cohort is kept in FOLDER, and takes 17 GB. Its recordings are the real clips joined to 80 lengths, and its labels are made up.
"""

import sys
from pathlib import Path

import av
import numpy as np
import pandas as pd
from common import SURGNB, cold, show
from recordings import join

from surgnb.core.names import CHOLEC80_PHASES


def write_labels(path: Path, frames: int, random: np.random.Generator, slips: int = 0) -> None:
    """A row for each frame. A prediction has `slips`: short stretches of the wrong phase."""
    phases = np.searchsorted(np.sort(random.integers(frames, size=6)), np.arange(frames))
    for start in random.integers(frames, size=slips):
        phases[start : start + 100] = random.integers(7)
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"Frame": range(frames), "Phase": np.array(CHOLEC80_PHASES)[phases]}).to_csv(
        path, sep="\t", index=False
    )


def write_archive(folder: Path, videos: int) -> Path:
    """Recordings of 17 minutes and up, with 25 phase rows and one tool row for each second, and predictions for half."""
    random = np.random.default_rng(0)
    for number in range(1, videos + 1):
        name = f"video{number:02}"
        if (tools := folder / "tool_annotations" / f"{name}-tool.txt").exists():
            continue
        for inner in "videos", "tool_annotations":
            (folder / inner).mkdir(parents=True, exist_ok=True)
        with av.open(str(join(folder / "videos" / f"{name}.mp4", 16.5 + number * 32 / 60))) as container:
            frames = container.streams.video[0].frames
        write_labels(folder / "phase_annotations" / f"{name}-phase.txt", frames, random)
        if number > videos // 2:
            write_labels(folder / "predicted" / f"{name}-phase.txt", frames, random, slips=50)
        present = pd.DataFrame(random.integers(2, size=(frames // 25, 7))).add_prefix("Tool")
        present.set_axis(25 * present.index).to_csv(tools, sep="\t", index_label="Frame")
    return folder


def main(folder: Path) -> None:
    rows = []
    for videos, splits in (5, []), (80, ["--splits", "cholec80-32-8-40"]):
        cohort = write_archive(folder / f"cohort-{videos}", videos)
        evaluate = [SURGNB, "phase", "evaluate", cohort / "predicted", "--fps", "25"]
        commands = {
            "check": [SURGNB, "check", cohort, *splits],
            "evaluate, against the label files": [*evaluate, cohort / "phase_annotations"],
            "evaluate, against the cohort": [*evaluate, cohort],
        }
        rows += [{"command": name, "videos": videos, "seconds": cold(command, 3)} for name, command in commands.items()]
    rows.append({"command": "--help", "seconds": cold([SURGNB, "--help"], 3)})
    rows.append({"command": "import surgnb", "seconds": cold([sys.executable, "-c", "import surgnb"], 3)})
    show("Whole commands, with an empty cache: the median of three runs", pd.DataFrame(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
