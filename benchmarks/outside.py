"""Is time outside the body found in real operations that the model has not seen, and what does looking for it cost?

python benchmarks/outside.py FOLDER development|report

Each real operation is left out in turn, and gets five idle minutes at each end and four stretches of 20 s inside.
FOLDER keeps the five models, and ones that are already there are used. Needs scikit-image.
"""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from common import DATA, run_studies, show
from not_surgery import scenes
from PIL import Image

from surgnb import Cohort, PhaseRecognizer
from surgnb.phase.inference.model import PhaseModel, predict_phases
from surgnb.phase.inference.prediction import PhasePrediction
from surgnb.video.sources import Source, open_source

IDLE, STRETCH, SCENE = 75, 5, 15  # in samples, of 4 s each


def model_without(cohort: Cohort, video: str, folder: Path) -> PhaseModel:
    if not (folder / video).exists():
        videos = cohort.videos.assign(split=np.where(cohort.videos.index == video, "unused", ""))
        PhaseRecognizer().fit(replace(cohort, videos=videos, tools={})).save(folder / video)
    return PhaseRecognizer.load(folder / video).model


def without_detector(model: PhaseModel) -> PhaseModel:
    network = copy.deepcopy(model.network)
    network.familiarity.detector.limit.zero_()
    return replace(model, network=network)


def with_added(source: Source, others: list[list[np.ndarray]], folder: Path) -> tuple[Source, np.ndarray]:
    """A folder of the operation's frames among the next 14 scenes of `others`, and whether each was added."""
    frames = sorted(source.path.iterdir(), key=lambda path: int(path.stem))
    pictures: list = [picture for _ in range(IDLE // SCENE) for picture in others.pop()]
    for number, fifth in enumerate(np.array_split(frames, 5)):
        pictures += [*others.pop()[:STRETCH], *fifth] if number else list(fifth)
    pictures += [picture for _ in range(IDLE // SCENE) for picture in others.pop()]
    for number, picture in enumerate(pictures):
        if isinstance(picture, Path):
            (folder / f"{100 * number}.jpg").symlink_to(picture.resolve())
        else:
            Image.fromarray(picture).save(folder / f"{100 * number}.jpg")
    return open_source(folder, 25), np.array([not isinstance(picture, Path) for picture in pictures])


def seconds(prediction: PhasePrediction) -> float:
    return float((prediction.segments.end - prediction.segments.start).sum())


def accuracy(said: np.ndarray, truth: np.ndarray) -> float:
    return 100 * float(np.mean(said[truth != ""] == truth[truth != ""]))


def scores(model: PhaseModel, source: Source, added: Source, is_added: np.ndarray, truth: np.ndarray) -> dict:
    clean, found = predict_phases(model, source), predict_phases(model, added)
    return {
        "no detector": accuracy(predict_phases(without_detector(model), source).phases, truth),
        "clean": accuracy(clean.phases, truth),
        "with added": accuracy(found.phases[~is_added], truth),
        "with added, no detector": accuracy(predict_phases(without_detector(model), added).phases[~is_added], truth),
        "added samples": is_added.sum(),
        "not marked": (is_added & ~found.outside).sum(),
        "could be shown": (is_added & ~found.hidden).sum(),
        "seconds gained": seconds(found) - seconds(clean) - 4 * STRETCH / model.rate,
        "% of clean marked": 100 * clean.outside.mean(),
    }


def measure(which: str, folder: Path) -> None:
    cohort, rows = Cohort.open(DATA / "cholec80-frames"), {}
    others, random = list(scenes(which, SCENE).values()), np.random.default_rng(0)
    for video, source in cohort.sources.items():
        model = model_without(cohort, video, folder)
        truth = np.array([*cohort.phase_names, ""])[
            cohort.get_phase_indices(video, source.get_sample_times(model.rate))
        ]
        with tempfile.TemporaryDirectory() as frames:
            shuffled = [others[place] for place in random.permutation(len(others))]
            rows[video] = scores(model, source, *with_added(source, shuffled, Path(frames)), truth)
    table = pd.DataFrame(rows).T.astype(float)
    table.loc["mean"] = table.mean()
    show(f"Online accuracy inside the operation, with the {which} pictures", table.reset_index(names="left out"))


def development(folder: Path) -> None:
    measure("development", folder)


def report(folder: Path) -> None:
    measure("report", folder)


if __name__ == "__main__":
    run_studies(__doc__, [development, report])
