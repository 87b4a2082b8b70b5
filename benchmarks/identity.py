"""How far apart copies and different operations are, by the mismatch that `surgnb.video.fingerprint` decides on.

    python benchmarks/identity.py FOLDER real clips synthetic tiny theatre trainer

The recordings are kept in FOLDER. Copies are made by the ffmpeg program.
"""

import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
from common import DATA, run_studies, show

from surgnb.synthetic.scene import PHASES, SITES, SyntheticOperation, plan_operation, render_frames
from surgnb.video.codec.encoder import write_video
from surgnb.video.fingerprint import (
    MAX_MATCH_DISTANCE,
    FrameHasher,
    compute_hash_distance,
    compute_video_fingerprint,
    compute_video_hash,
    list_time_offsets,
    matches_any_fingerprint,
)
from surgnb.video.sources import Source, open_source


def ffmpeg(out: Path, *arguments: object, fps: float | None = None) -> Source:
    """What ffmpeg writes to `out`. With `fps`, that is a folder of frames."""
    if not out.exists():
        (out if fps else out.parent).mkdir(parents=True, exist_ok=True)
        target = out / "%05d.jpg" if fps else out
        subprocess.run(["ffmpeg", "-v", "error", *map(str, arguments), "-threads", "1", target], check=True)
    return open_source(out, fps)


def measure(title: str, originals: list[Source], copies: Mapping[str, list[Source]]) -> None:
    """Hold each copy against its original both ways round, and all originals against each other."""
    rows = []
    for kind, made in copies.items():
        pairs = [*zip(originals, made, strict=False), *zip(made, originals, strict=False)]
        found = []
        for known, new in pairs:
            sketch = compute_video_hash(FrameHasher(known))
            found.append(
                compute_hash_distance(sketch, FrameHasher(new), list_time_offsets(sketch.duration, sketch.period, new))
            )
        taken = sum(matches_any_fingerprint(new, [compute_video_fingerprint(known)]) for known, new in pairs)
        rows.append({"pairs of": kind, "pairs": len(pairs), "taken for one": taken, "worst mismatch": max(found)})
    show(f"{title}. A mismatch under {MAX_MATCH_DISTANCE} is a copy.", pd.DataFrame([*rows, different(originals)]))


def different(originals: list[Source]) -> dict[str, object]:
    """Every pair, at every shift of up to two seconds or that their lengths allow: the lengths are not let decide."""
    viewers = [FrameHasher(source) for source in originals]
    sketches = [compute_video_hash(viewer) for viewer in viewers]
    found = []
    for known, new in permutations(range(len(originals)), 2):
        sketch = sketches[known]
        shifts = np.union1d(list_time_offsets(sketch.duration, sketch.period, originals[new]), np.arange(-16, 17))
        found.append(compute_hash_distance(sketch, viewers[new], shifts))
    identities = [compute_video_fingerprint(source) for source in originals]
    taken = sum(
        matches_any_fingerprint(one, identities[:place] + identities[place + 1 :])
        for place, one in enumerate(originals)
    )
    return {
        "pairs of": "different operations",
        "pairs": len(found),
        "taken for one": taken,
        "worst mismatch": min(found),
    }


def remade(folder: Path, originals: list[Source], recipes: Mapping[str, str]) -> dict[str, list[Source]]:
    """Copies by each of `recipes`: a suffix or a folder's frame rate, and then ffmpeg's options."""
    copies = {}
    for number, (kind, recipe) in enumerate(recipes.items()):
        ending, *options = recipe.split()
        fps = None if ending.startswith(".") else float(ending)
        copies[kind] = [
            ffmpeg(folder / f"{one.path.stem}-{number}{'' if fps else ending}", "-i", one.path, *options, fps=fps)
            for one in originals
        ]
    return copies


def real(folder: Path) -> None:
    """The five whole operations, which come as folders of a frame every four seconds."""
    originals = [open_source(path, 25) for path in sorted((DATA / "cholec80-frames" / "frames").iterdir())]
    recordings = []
    for one in originals:
        if not (path := folder / f"{one.path.name}.mp4").exists():
            write_video(path, one.read(one.get_sample_times()), one.timeline_summary.rate)
        recordings.append(open_source(path))
    recipes = {
        "H.264, 426 x 240, CRF 35": ".mp4 -s 426x240 -crf 35 -preset veryfast",
        "H.264, 96 x 54, CRF 32": ".mkv -s 96x54 -crf 32",
        "MPEG-4 in AVI, 160 x 120, 1 fps": ".avi -s 160x120 -r 1 -c:v mpeg4 -q:v 20",
        "first 8 s trimmed": ".mp4 -ss 8 -s 160x120 -preset veryfast",
    }
    measure("Five real operations", originals, {"H.264": recordings} | remade(folder, recordings, recipes))


RECIPES = {
    "remuxed": ".mkv -c copy",
    "half the size, CRF 35": ".mp4 -vf scale=iw/2:ih/2-mod(ih/2\\,2),crop=iw-mod(iw\\,2) -crf 35 -preset veryfast",
    "MPEG-2 in TS, 30 fps": ".ts -s 320x240 -r 30 -c:v mpeg2video -q:v 10",
    "ffmpeg -r 1": ".mp4 -s 320x240 -r 1",
    "folder, ffmpeg's fps=1, 250 x 250": "1 -vf fps=1,scale=250:250",
    "2.3 s trimmed from the start and 2 s from the end": ".mp4 -ss 2.3 -t 27.7 -s 320x240 -preset veryfast",
}


def clips(folder: Path) -> None:
    """Four real clips of 32 s at 25 fps, which show what a change of frame rate does."""
    originals = [open_source(path) for path in sorted((DATA / "cholec80-clips").glob("clip*.mp4"))]
    sparse = {"folder of every 100th frame": "0.25 -vf select=not(mod(n\\,100)),scale=250:250 -fps_mode vfr"}
    measure("Four real clips", originals, remade(folder, originals, RECIPES | sparse))


def planned(seed: int, seconds: int, size: tuple[int, int] = (160, 120)) -> SyntheticOperation:
    """A synthetic operation at 4 fps. All have the same length, site and timing of phases."""
    phases = np.array(list(PHASES))[np.arange(4 * seconds) * len(PHASES) // (4 * seconds)]
    return plan_operation(np.random.default_rng(seed), phases, 4, size, SITES["first"], 0.3)


def drawn(seed: int, seconds: int, size: tuple[int, int]) -> Iterable[np.ndarray]:
    yield from render_frames(planned(seed, seconds, size))


def written(folder: Path, name: str, operations: Iterable[Iterable[np.ndarray]]) -> list[Source]:
    sources = []
    for number, frames in enumerate(operations):
        if not (path := folder / f"{name}{number:03}.mp4").exists():
            write_video(path, frames, 4)
        sources.append(open_source(path))
    return sources


def synthetic(folder: Path) -> None:
    originals = written(folder, "synthetic", (drawn(seed, 32, (160, 120)) for seed in range(200)))
    measure("200 synthetic operations of 32 s", originals, remade(folder, originals[:10], RECIPES))


def tiny(folder: Path) -> None:
    originals = written(folder, "tiny", (drawn(seed, 2, (64, 48)) for seed in range(200)))
    recipes = {"remuxed": RECIPES["remuxed"], "96 x 72, CRF 26": ".mp4 -s 96x72 -crf 26"}
    measure("200 synthetic operations of 2 s at 64 x 48", originals, remade(folder, originals[:10], recipes))


def theatre(folder: Path) -> None:
    rows, columns = np.ogrid[-1:1:120j, -1.33:1.33:160j]
    surround = np.zeros((120, 160, 3), np.uint8)
    surround[:, :24] = np.random.default_rng(0).integers(256, size=(15, 3, 3)).repeat(8, axis=0).repeat(8, axis=1)
    inside = (rows**2 + columns**2 < 0.7)[..., None]

    def filmed(seed: int) -> Iterable[np.ndarray]:
        yield from [surround] * 4 * 16
        yield from (np.where(inside, frame, surround) for frame in drawn(seed, 16, (160, 120)))

    originals = written(folder, "theatre", map(filmed, range(50)))
    title = "50 synthetic operations with one black border, one panel of captions and one idle first half"
    measure(title, originals, remade(folder, originals[:10], dict(list(RECIPES.items())[:2])))


def trainer(folder: Path) -> None:
    bench = planned(0, 32)
    still = np.zeros(len(bench.phases))
    bench = replace(bench, camera=0 * bench.camera, haze=still, blur=still)
    trials = (render_frames(replace(bench, motion=planned(seed, 32).motion)) for seed in range(50))
    originals = written(folder, "trainer", trials)
    title = "50 synthetic trials with one fixed camera and one background, in which only the instruments differ"
    measure(title, originals, remade(folder, originals[:10], dict(list(RECIPES.items())[:2])))


if __name__ == "__main__":
    run_studies(__doc__, [real, clips, synthetic, tiny, theatre, trainer])
