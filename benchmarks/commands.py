"""Every other command, and its Python call, on a small and a large input. Start-up is included, and the cache is empty.

    python benchmarks/commands.py FOLDER watching scoring training tables

The recordings are the real clips, and the models are the defaults. `recording_speed.py` times `phase predict` and `extract`
against scripts, and `checking.py` times `check` and `phase evaluate`.
"""

import shutil
import sys
from pathlib import Path

import pandas as pd
from common import DATA, SURGNB, cold, run_studies, show
from recordings import CLIPS, default_model, recording

from surgnb import PhaseRecognizer, SkillAssessor
from surgnb.synthetic.cohort import write_cohort
from surgnb.synthetic.scene import RATED_STEP

IMPORTS = "import sys; from surgnb import {}; first, second = sys.argv[1:]\n"
STREAM = "stream = PhaseRecognizer.load(first).stream()\nfor _, frame in read_frames(second): stream.step(frame)"


def timed(folder: Path, job: str, given: str, *arguments: object, python: str = "") -> dict[str, object]:
    """One row. `python` is the same job as a program, which has the first two arguments."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    out = [] if job.endswith(("stream", "evaluate")) else ["--out", folder / "out"]
    row = {"job": job, "input": given, "command": cold([SURGNB, *job.split(), *arguments, *out])}
    if python:
        names = ", ".join(name for name in ("PhaseRecognizer", "SkillAssessor", "read_frames") if name in python)
        row["in Python"] = cold([sys.executable, "-c", IMPORTS.format(names) + python, *(arguments * 2)[:2]])
    return row


def synthetic(folder: Path) -> Path:
    """Six synthetic operations of 10 s."""
    path = folder / "synthetic"
    return path if path.exists() else write_cohort(path, videos=6, length=10, fps=8)


def skill_model(folder: Path) -> Path:
    """A default skill model that is barely trained."""
    if not (path := folder / "skill-model").exists():
        SkillAssessor(epochs=1, step=RATED_STEP).fit(synthetic(folder)).save(path)
    return path


def inputs(folder: Path) -> dict[str, Path]:
    return {"32 s of 480p": CLIPS[1], "3 minutes of 1080p": recording(folder, "1080p", 3)}


def watching(folder: Path) -> None:
    """Phases of recordings, and clips of them. FFmpeg's own cut, with the same encoder settings, is the floor of a clip."""
    model, rows = default_model(folder), []
    for given, source in inputs(folder).items():
        python = "PhaseRecognizer.load(first).predict(second)"
        rows.append(timed(folder, "phase predict", given, model, source, python=python))
        rows.append(timed(folder, "phase stream", given, model, source, python=STREAM))
        PhaseRecognizer.load(model).predict_batch(source, folder / "results", force=True)
        rows.append(timed(folder, "phase clips", f"20 s from {given}", folder / "results", "--summary", "20"))
        cut = ["ffmpeg", "-y", "-i", source, "-t", "20", "-preset", "superfast", "-crf", "22", folder / "cut.mp4"]
        rows.append({"job": "ffmpeg", "input": rows[-1]["input"], "command": cold(cut)})
    show("Seconds", pd.DataFrame(rows), 1)


def scoring(folder: Path) -> None:
    """Skill in recordings."""
    model, rows = skill_model(folder), []
    for given, source in inputs(folder).items():
        python = "SkillAssessor.load(first).predict(second)"
        rows.append(timed(folder, "skill predict", given, model, source, python=python))
    rows.append(timed(folder, "skill predict --video", "32 s of 480p", model, CLIPS[1]))
    phases = default_model(folder)
    step = PhaseRecognizer.load(phases).predict(CLIPS[1]).segments.phase.iloc[-1]
    models = "--phase-model", phases, "--skill-model", model, "--step", step
    rows.append(timed(folder, "analyze", "32 s of 480p", CLIPS[1], *models))
    show("Seconds", pd.DataFrame(rows), 1)


def training(folder: Path) -> None:
    """Training and comparing."""
    small, few = synthetic(folder), "6 synthetic videos of 10 s"
    rows = [
        timed(folder, "phase train", few, small, python="PhaseRecognizer().fit(first)"),
        timed(folder, "phase train", "40 operations' features", DATA / "cholec80-tools"),
        timed(folder, "phase compare", few, small, "--models", "tecno,opera-plus", "--folds", "2"),
        timed(folder, "skill train", few, small, python="SkillAssessor().fit(first)"),
        timed(folder, "skill train", "143 trials' tips", DATA / "socal"),
        timed(folder, "skill compare", "143 trials' tips", DATA / "socal"),
    ]
    show("Seconds", pd.DataFrame(rows), 1)


def tables(folder: Path) -> None:
    """The commands that read no pictures."""
    trials = pd.read_csv(DATA / "socal/videos.csv")[["video"]]
    trials.assign(score=trials.index / len(trials)).to_csv(folder / "made-up.csv", index=False)
    rows = [
        timed(folder, "phase report", "6 operations", synthetic(folder)),
        timed(folder, "phase report", "60 operations", DATA / "cholec80-tools"),
        timed(folder, "skill evaluate", "143 trials", folder / "made-up.csv", DATA / "socal"),
    ]
    show("Seconds", pd.DataFrame(rows), 1)


if __name__ == "__main__":
    run_studies(__doc__, (watching, scoring, training, tables))
