"""Strict accuracy of the phase models on real Cholec80 labels.

    python benchmarks/phase_accuracy.py STUDY... [--out DIR] [--seeds 0 1] [--model NAME]

The studies are the functions in `STUDIES`. Each finished run is kept in --out, so a study can be interrupted. Only the public
interface trains and predicts, so to measure another version, put it first on PYTHONPATH and give another --out.
"""

import argparse
import json
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import DATA, show
from PIL import Image, ImageOps

from surgnb import Cohort, PhaseRecognizer
from surgnb.phase.metrics import compute_calibration_error, score_video, summarize_scores


@dataclass(frozen=True)
class Run:
    """One training. With None for `train`, the cohort's own split is used."""

    row: str
    cohort: Cohort
    train: Sequence[str] | None
    test: Sequence[str]
    settings: dict[str, Any] = field(default_factory=dict)
    colleague: Sequence[str] = ()  # the videos of the model to start from
    unlabelled: Sequence[str] = ()  # videos to label with a first model, for a second to learn from


def fitted(cohort: Cohort, train: Sequence[str] | None, **settings: Any) -> PhaseRecognizer:
    if train is not None:
        split = np.where(cohort.videos.index.isin(train), "", "unused")
        cohort = replace(cohort, videos=cohort.videos.assign(split=split))
    return PhaseRecognizer(**settings).fit(cohort)


def self_trained(run: Run, first: PhaseRecognizer, **settings: Any) -> PhaseRecognizer:
    """A model that also learns from what `first` says, with hindsight, of the unlabelled videos."""
    guessed = [
        first.predict(run.cohort.sources[name], hindsight=True).segments.assign(video=name) for name in run.unlabelled
    ]
    known = run.cohort.phases[run.cohort.phases.video.isin(run.train)]
    phases = pd.concat([known, *guessed], ignore_index=True)[known.columns]
    return fitted(replace(run.cohort, phases=phases), phases.video.unique(), **settings)


def perform(run: Run, **settings: Any) -> dict[str, Any]:
    """What a newly trained model says of each test video, online and with hindsight."""
    settings |= run.settings
    with tempfile.TemporaryDirectory() as folder:
        if run.colleague:
            fitted(run.cohort, run.colleague, **settings).save(folder)
            settings["init"] = folder
        start = time.process_time()
        recognizer = fitted(run.cohort, run.train, **settings)
        if run.unlabelled:
            recognizer = self_trained(run, recognizer, **settings)
    result = {"seconds": time.process_time() - start, "expected": getattr(recognizer.model, "expected", {})}
    for mode in "online", "hindsight":
        result[mode] = {}
        for name in run.test:
            found = recognizer.predict(run.cohort.sources[name], hindsight=mode == "hindsight")
            result[mode][name] = {
                "phases": [[*run.cohort.phase_names, ""].index(phase) for phase in found.phases],  # idle is wrong
                "truth": run.cohort.get_phase_indices(name, found.times).tolist(),
                "confidence": found.confidence.round(4).tolist(),
                "collapsed": getattr(found, "collapsed", False),
            }
    return result


def scores(videos: Sequence[dict[str, Any]]) -> dict[str, float]:
    """The figures of some videos' answers, with their samples pooled for the calibration error."""
    said, truth, confidence = ([np.array(one[part]) for one in videos] for part in ("phases", "truth", "confidence"))
    summary = summarize_scores([score_video(*pair, 8) for pair in zip(said, truth, strict=True)])
    said, truth, confidence = map(np.concatenate, (said, truth, confidence))
    return {name: summary[name] for name in ("accuracy", "jaccard", "segments")} | {
        "calibration": compute_calibration_error(confidence[truth >= 0], (said == truth)[truth >= 0]),
        "confidence": 100 * confidence.mean(),
        "collapsed": sum(one["collapsed"] for one in videos),
    }


def measure(study: str, seeds: Sequence[int], out: Path, **settings: Any) -> None:
    """Print each row's scores for each seed, and each operation's if there are few."""
    out.mkdir(parents=True, exist_ok=True)
    answers: dict[tuple[str, str, int], dict[str, Any]] = {}
    for seed in seeds:
        for run in STUDIES[study]():
            path = out / f"{study} {run.row} {settings['model']} {run.test[0]} {seed}.json"
            if not path.exists():
                path.write_text(json.dumps(perform(run, seed=seed, **settings)))
            for mode in "online", "hindsight":
                answers.setdefault((run.row, mode, seed), {}).update(json.loads(path.read_text())[mode])
    rows = [
        {"row": row, "mode": mode, "seed": seed, "videos": name} | scores(videos)
        for (row, mode, seed), found in answers.items()
        for name, videos in [("all", [*found.values()]), *((name, [found[name]]) for name in found if len(found) <= 5)]
    ]
    table = pd.DataFrame(rows)
    show(f"{study}, each seed", table[table.videos == "all"], 1)
    means = table.drop(columns="seed").groupby(["row", "mode", "videos"], sort=False).mean().reset_index()
    show(f"{study}, the mean of seeds {', '.join(map(str, seeds))}", means, 1)


def left_out(
    tools: bool = False, folder: Path = DATA / "cholec80-frames"
) -> Iterator[tuple[Cohort, list[str], list[str]]]:
    """The five real operations: those that follow each one in a ring, and that one. Users seldom have tool labels."""
    cohort = Cohort.open(folder)
    names = list(cohort.sources)
    for place, name in enumerate(names):
        yield cohort if tools else replace(cohort, tools={}), names[place + 1 :] + names[:place], [name]


def frames(row: str = "default", tools: bool = False, **settings: Any) -> list[Run]:
    """Leaving one operation out."""
    return [Run(row, *sides, settings) for sides in left_out(tools)]


def frames_curve() -> list[Run]:
    """From one operation, and from two. `frames` has four."""
    return [Run(str(count), cohort, others[:count], test) for count in (1, 2) for cohort, others, test in left_out()]


def frames_init() -> list[Run]:
    """The one operation of `frames_curve`, starting from a model of the other three."""
    return [Run("3 + 1", cohort, others[:1], test, colleague=others[1:]) for cohort, others, test in left_out()]


def frames_self_trained() -> list[Run]:
    """The two operations of `frames_curve`, and the other two without their labels."""
    return [Run("2 + 2", cohort, others[:2], test, unlabelled=others[2:]) for cohort, others, test in left_out()]


def frames_uncropped() -> Iterator[Run]:
    """The frames come cropped to the scope's picture. Here they get back a recorder's black sides, to compare with `--quick`."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(DATA / "cholec80-frames", folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.jpg"))
        for path in DATA.glob("cholec80-frames/frames/*/*.jpg"):
            with Image.open(path) as picture:
                wide = ImageOps.expand(picture, (picture.width // 5, 0))
            wide.save(Path(folder, *path.parts[-3:]), quality=95)
        yield from (Run("black sides", *sides, {"quick": True}) for sides in left_out(folder=Path(folder)))


def tools(split: str = "test", counts: Sequence[int] = ()) -> list[Run]:
    """The cohort's own split, or the first few of its training videos."""
    cohort = Cohort.open(DATA / "cholec80-tools")
    train, test = (cohort.videos.index[cohort.videos.split == side].tolist() for side in ("train", split))
    return [Run(str(count), cohort, train[:count], test) for count in counts] or [Run("default", cohort, None, test)]


def guesses() -> list[Run]:
    """Five folds, dealt in order."""
    cohort = Cohort.open(DATA / "cholec80-guesses")
    names = list(cohort.sources)
    tests = [names[fold::5] for fold in range(5)]
    return [Run("default", cohort, [name for name in names if name not in test], test) for test in tests]


STUDIES: dict[str, Any] = {
    "frames": frames,
    "frames-quick": lambda: frames("quick", quick=True),
    "frames-tools": lambda: frames("tool labels", tools=True),
    "frames-finetuned": lambda: frames("fine-tuned", finetune=True),
    "frames-curve": frames_curve,
    "frames-init": frames_init,
    "frames-self-trained": frames_self_trained,
    "frames-uncropped": frames_uncropped,
    "tools": tools,
    "tools-validation": lambda: tools("val"),
    "tools-curve": lambda: tools(counts=(2, 4, 8, 16)),
    "guesses": guesses,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument("--out", type=Path, default=Path("scratch/phase-accuracy"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--model", default="opera-plus")
    given = parser.parse_args()
    for study in given.studies:
        measure(study, given.seeds, given.out, model=given.model)
