"""Listing an archive of 300 operations in 1,200 files, which must take under 10 s.

    python benchmarks/archive.py FOLDER

The archive is synthetic, and is kept in FOLDER. Its files are small, so this measures the search and the cost for each file.
Then the real clips are cut in several ways, to see how many of their cuts are found and what each look costs.
"""

import subprocess
import sys
import time
import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from common import DATA, SHORT, show

from surgnb.cohort.discovery.catalog import find_sources
from surgnb.core.errors import ErrorList
from surgnb.synthetic.scene import SITES, plan_operation, render_frames
from surgnb.video.codec.encoder import write_video
from surgnb.video.multipart.continuity import JoinDecision, decide_joins

OPERATIONS = 6 if SHORT else 300
PARTS, FRAMES, FPS = 4, 25, 25  # for each operation, in each part, and in a second
LIMIT = 10  # seconds
ENCODE = "-threads 1 -preset ultrafast -segment_time {0} -force_key_frames expr:gte(t,n_forced*{0})"
RECIPES = {
    "copied at key frames": "-c copy -segment_time 4",
    "copied between key frames": "-c copy -segment_time 10.9 -break_non_keyframes 1",
    "encoded again": ENCODE.format(2.3),
    "encoded at 5 fps": "-r 5 " + ENCODE.format(3),
    "encoded at 1 fps": "-r 1 " + ENCODE.format(5),
    "with half a second lost": r"-vf select=gte(mod(t\,3.5)\,0.5),setpts=N/25/TB " + ENCODE.format(3),
}


def write_archive(folder: Path) -> None:
    """A folder for each operation, within folders by date, and the same file names in all."""
    for number in range(OPERATIONS):
        home = folder / f"2026/{number // 28 + 1:02}/{number % 28 + 1:02}"
        if not (home / f"Ch1_{PARTS:03}.mp4").exists():
            phases = np.full(PARTS * FRAMES, "Suturing")
            plan = plan_operation(np.random.default_rng(number), phases, FPS, (160, 120), SITES["first"], 0.5)
            for part, frames in enumerate(np.split(np.stack(list(render_frames(plan))), PARTS), 1):
                write_video(home / f"Ch1_{part:03}.mp4", frames, FPS)


def listing(folder: Path) -> None:
    write_archive(folder)
    rows = []
    for parts in None, "folder":
        wall, cpu = time.perf_counter(), time.process_time()
        with warnings.catch_warnings(action="ignore"):
            sources = find_sources([folder], ErrorList(), parts=parts)
        times = {"seconds": time.perf_counter() - wall, "CPU seconds": time.process_time() - cpu, "limit": LIMIT}
        whole = sum(
            len(source.paths) == PARTS == len(list(source.path.parent.iterdir())) for source in sources.values()
        )
        rows.append({"--parts": parts or "not given", "operations": len(sources), "whole": whole, **times})
    show(f"{OPERATIONS} operations in {OPERATIONS * PARTS} files", pd.DataFrame(rows))


def cut_clips(clips: list[Path], folder: Path, recipe: str) -> list[Path]:
    """The parts of all the clips, in one folder."""
    if not folder.exists():
        folder.mkdir(parents=True)
        for number, clip in enumerate(clips):
            options = [
                *recipe.split(),
                "-f",
                "segment",
                "-reset_timestamps",
                "1",
                "-segment_start_number",
                100 * number,
            ]
            command = ["ffmpeg", "-v", "error", "-threads", 1, "-i", clip, *options, folder / "%03d.mkv"]
            subprocess.run(list(map(str, command)), check=True)
    return sorted(folder.iterdir())


def real_cuts(folder: Path) -> None:
    clips = sorted(DATA.glob("cholec80-clips/clip*.mp4"))[: 2 if SHORT else None]
    rows = []
    for name, recipe in list(RECIPES.items())[: 1 if SHORT else None] if clips else ():
        cuts = list(pairwise(cut_clips(clips, folder / name.replace(" ", "-"), recipe)))
        cpu = time.process_time()
        decisions = decide_joins(cuts)
        each = 1000 * (time.process_time() - cpu) / len(cuts)
        within = np.array([first.stem[0] == second.stem[0] for first, second in cuts])
        found = np.array([decision.value for decision in decisions])
        counts = {decision.value: (found[within] == decision.value).sum() for decision in JoinDecision}
        kept = f"{(found[~within] == 'apart').sum()} of {(~within).sum()}"
        rows.append({"cut": name, "cuts": within.sum(), **counts, "clips kept apart": kept, "CPU ms a cut": each})
    if rows:
        show("Real 480p clips", pd.DataFrame(rows))


if __name__ == "__main__":
    listing(Path(sys.argv[1]) / "synthetic")
    real_cuts(Path(sys.argv[1]) / "real")
