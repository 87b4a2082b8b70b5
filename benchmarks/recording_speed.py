"""From recordings to phases with the default model: whole commands with an empty cache, beside plain scripts in the same run.

    python benchmarks/recording_speed.py FOLDER ROW... [--against careful expert] [--minutes 15]

The rows are in `ROWS`, and each prints as it finishes. FOLDER keeps the recordings and the model, which take 4 GB. The expert's
script needs `pip install --no-deps --target FOLDER/peers torchcodec`, and FFmpeg's libraries. Both sides use a GPU if there
is one. Run nothing else on the machine meanwhile.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import DATA, SURGNB, cold, seconds, show, weights_of
from PIL import Image
from recordings import CLIPS, KINDS, default_model, distinct_copies, recording

import surgnb
from surgnb import Cohort, PhaseRecognizer, read_frames
from surgnb.learn.backbones import DEFAULT_BACKBONE, PAPER_BACKBONE
from surgnb.synthetic.cohort import write_cohort
from surgnb.video.loader import map_batches, map_decoded_batches
from surgnb.video.sources import open_source

BASELINES = Path(__file__).with_name("baselines.py")
MOST_TIMED = 160  # pictures. The backbone's time for more is in proportion.


def alone(model: Path, path: Path, precision: str) -> dict[str, float]:
    """Seconds on every core, with nothing to load, for decoding the samples' pictures and for the backbone on them."""
    loaded, source = PhaseRecognizer.load(model, precision=precision).model, open_source(path, fps=25)
    extractor, times = loaded.extractor, loaded.get_frame_times(source)
    decoding = seconds(
        lambda: list(map_decoded_batches(source, times, lambda some: np.zeros(len(some)), extractor.batch))
    )
    count = len(np.unique(source.timeline.find_frame_indices(times)))
    pictures = np.random.default_rng(0).integers(256, size=(min(count, MOST_TIMED), 224, 224, 3), dtype=np.uint8)
    list(map_batches(extractor.embed_images, pictures[:8], extractor.batch))
    backbone = (
        seconds(lambda: list(map_batches(extractor.embed_images, pictures, extractor.batch))) * count / len(pictures)
    )
    return {"decoding alone": decoding, "backbone alone": backbone}


def warm_up(*sources: Path) -> None:
    """Compile surgnb as pip does, and bring the files into memory, so that whichever side runs first does not pay for both."""
    compileall.compile_dir(Path(surgnb.__file__).parent, quiet=1)
    for source in sources:
        for path in source.iterdir() if source.is_dir() else [source]:
            path.read_bytes()


@cache
def script(how: str, model: Path, repeats: int, *sources: Path) -> float:
    """Seconds for one of the baselines. Rows that share a baseline time it once."""
    peers = [f"PYTHONPATH={model.parent / 'peers'}"] if how.startswith("expert") else []
    with tempfile.TemporaryDirectory() as out:
        return cold(["env", *peers, sys.executable, BASELINES, how, model, f"{out}/theirs.npy", *sources], repeats)


def race(model: Path, name: str, source: Path, scripts: list[str], precision: str = "auto", repeats: int = 1) -> None:
    """One row: surgnb, its two floors, and each script with its ratio."""
    warm_up(source, model)
    row = {"input": name, "surgnb": 0.0} | alone(model, source, precision)
    with tempfile.TemporaryDirectory() as out:
        options = ["--out", out, "--precision", precision, *(["--fps", "25"] if source.is_dir() else [])]
        row["surgnb"] = cold([SURGNB, "phase", "predict", model, source, *options], repeats)
    for how in scripts:
        row[how] = script("expert-fp32" if (how, precision) == ("expert", "fp32") else how, model, repeats, source)
        row[f"{how} / surgnb"] = row[how] / row["surgnb"]
    show("A recording to phases, seconds", pd.DataFrame([row]))


def long(kind: str, precision: str, folder: Path, minutes: float, scripts: list[str]) -> None:
    """A recording of one of `LABEL_SCHEMAS`."""
    name = f"{minutes:g} minutes of {kind}" + (", with no bfloat16" if precision == "fp32" else "")
    race(default_model(folder), name, recording(folder, kind, minutes), scripts, precision)


def clip(folder: Path, minutes: float, scripts: list[str]) -> None:
    """A real clip, as the median of three runs."""
    race(default_model(folder), "32 seconds of 480p", CLIPS[1], scripts, repeats=3)


def frames(folder: Path, minutes: float, scripts: list[str]) -> None:
    """A folder with a JPEG file for each second."""
    if not (pictures := folder / f"frames-{minutes:g}min").exists():
        pictures.mkdir()
        for time, picture in read_frames(recording(folder, "480p", minutes)):
            Image.fromarray(picture).save(pictures / f"{round(25 * time):06}.jpg", quality=90)
    race(default_model(folder), f"{minutes:g} minutes of JPEG frames", pictures, ["frames"])


def through_png(folder: Path, minutes: float, scripts: list[str]) -> None:
    """The research scripts' way, which writes every frame to a picture file first."""
    long("480p", "auto", folder, minutes, ["png", "png-opencv"])


def busy(folder: Path, minutes: float, scripts: list[str]) -> None:
    """Predicting three minutes, and training on four short synthetic operations, alone and beside one busy program."""
    if not (made := folder / "short-operations").exists():
        write_cohort(made, videos=4, length=40, fps=2)
    warm_up(model := default_model(folder), source := recording(folder, "480p", 3))
    for command in ["predict", model, source], ["train", made]:
        with tempfile.TemporaryDirectory() as out:
            timed = partial(cold, [SURGNB, "phase", *command, "--out", out, "--force"])
            row = {"command": f"phase {command[0]}", "alone": timed()}
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
                try:
                    row["beside it"] = timed()
                finally:
                    other.kill()
        row["times as long"] = row["beside it"] / row["alone"]
        show(f"One busy program on {os.cpu_count()} cores, seconds", pd.DataFrame([row]))


def cohort(folder: Path, minutes: float, scripts: list[str]) -> None:
    """`surgnb extract` on many recordings: clips on a CPU, and long operations on a GPU."""
    model, (minutes, counts) = default_model(folder), (minutes, [16]) if torch.cuda.is_available() else (0.5, [5, 80])
    for count in counts:
        warm_up(*(paths := distinct_copies(folder / f"cohort-{minutes:g}min", count, minutes)))
        row = {"videos": count, "minutes each": minutes, "surgnb": cold([SURGNB, "extract", *paths])}
        row["careful"] = script("features", model, 1, *paths)
        show(
            "A cohort to features, seconds", pd.DataFrame([row | {"careful / surgnb": row["careful"] / row["surgnb"]}])
        )


def precision(folder: Path, minutes: float, scripts: list[str]) -> None:
    """How many samples' phases the default precision changes, on real operations that the model has not seen."""
    real, rows = Cohort.open(DATA / "cholec80-frames"), []
    for model, backbone in ("opera-lstm", DEFAULT_BACKBONE), ("opera-lstm", PAPER_BACKBONE), ("opera", PAPER_BACKBONE):
        changed = []
        for name, source in real.sources.items():
            others = replace(real, videos=real.videos.assign(split=np.where(real.videos.index == name, "test", "")))
            PhaseRecognizer(model, backbone=backbone).fit(others).save(folder / "left-out", force=True)
            fast, exact = (
                PhaseRecognizer.load(folder / "left-out", precision=way).predict(source) for way in ("auto", "fp32")
            )
            changed.append(fast.phases != exact.phases)
        row = {"samples": sum(map(len, changed)), "changed, %": 100 * np.concatenate(changed).mean()}
        rows.append({"model": model, "backbone": backbone} | row | {"worst video, %": 100 * max(map(np.mean, changed))})
    show("The default precision against fp32", pd.DataFrame(rows))


def synthetic(folder: Path, minutes: float, scripts: list[str]) -> None:
    """A small synthetic recording to phases, with a model of its own. It needs no real data, so it is the short form."""
    made = write_cohort(folder / "synthetic", videos=3, length=30, fps=25, size=(160, 120))
    recognizer = PhaseRecognizer(backbone=weights_of(DEFAULT_BACKBONE, folder), epochs=1, quick=True)
    recognizer.fit(made).save(folder / "own", force=True)
    race(folder / "own", "30 synthetic seconds", made / "videos/case01.mp4", ["careful"])


ROWS = {
    **{kind: partial(long, kind, "auto") for kind in KINDS},
    **{f"{kind}-fp32": partial(long, kind, "fp32") for kind in KINDS},
    **{row.__name__.replace("_", "-"): row for row in (clip, busy, frames, through_png, cohort, precision, synthetic)},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--against", nargs="*", choices=["careful", "expert"], default=["careful", "expert"])
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--short", action="store_true")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    for name in given.rows:
        ROWS[name](given.folder.absolute(), given.minutes, given.against)
