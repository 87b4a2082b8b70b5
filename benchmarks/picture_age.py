"""What it costs to give a phase model older pictures than the ones that its labels describe.

    python benchmarks/picture_age.py FOLDER guesses clips

`clips` uses the model and the recordings that `recording_speed.py` keeps in FOLDER.
"""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from common import run_studies, show
from phase_accuracy import fitted
from phase_accuracy import guesses as folds
from recordings import CLIPS, default_model, recording

from surgnb import PhaseRecognizer
from surgnb.phase.training.registry import make_settings
from surgnb.video.sources import open_source


def ages(interval: float, offset: float = 0) -> np.ndarray:
    """The ages of three hours of pictures, to the nearest second, with key frames so many seconds apart."""
    since = (np.arange(3 * 3600) + offset) % interval
    return np.where(since <= make_settings().picture_age, since.round(), 0).astype(int)


AGES = {  # in seconds, over and over
    "exact": [0],
    "a key frame every 30 frames at 29.97 fps": ages(1.001),
    "every 60 at 29.97 fps": ages(2.002),
    "every 50 at 25 fps": ages(2),
    "every 250 at 25 fps": ages(10),
    "2 s apart, and trimmed to the worst offset": ages(2, 0.99),
    "all 1 s old": [1],
    "all 2 s old": [2],
}


def guesses(folder: Path) -> None:
    """Accuracy on 20 real operations in five folds. Each fold has three default models, which learnt from exact features."""
    rows = []
    for run, seed in product(folds(), range(3)):
        recognizer = fitted(run.cohort, run.train, seed=seed)
        for name in run.test:
            source = run.cohort.sources[name]
            times = source.get_sample_times()
            features, truth = source.read_features(times), run.cohort.get_phase_indices(name, times)
            for row, ages in AGES.items():
                np.save(folder / "aged.npy", features[(np.arange(len(times)) - np.resize(ages, len(times))).clip(0)])
                for mode in "online", "hindsight":
                    found = recognizer.predict(folder / "aged.npy", fps=1, hindsight=mode == "hindsight")
                    right = found.phases == np.array(run.cohort.phase_names)[truth]
                    rows.append((mode, name, row, 100 * right[truth >= 0].mean()))
    table = pd.DataFrame(rows, columns=["mode", "video", "pictures", "accuracy"])
    table = table.groupby(["mode", "video", "pictures"], sort=False).mean().reset_index()
    table["lost"] = table.groupby(["mode", "video"]).accuracy.transform("first") - table.accuracy
    summary = table.groupby(["mode", "pictures"], sort=False).agg(
        accuracy=("accuracy", "mean"), points_lost=("lost", "mean"), standard_error=("lost", "sem")
    )
    show("cholec80-guesses, the mean of 20 operations", summary.reset_index())


def clips(folder: Path) -> None:
    """The clips have no labels, so this counts the samples whose phase differs from that of exact pictures.

    Any other pictures change some answers, so the control is exact pictures from a tenth of a second later.
    """
    model, rows = PhaseRecognizer.load(default_model(folder)).model, []
    kinds = {"the four clips": CLIPS} | {kind: [recording(folder, kind, 0.5)] for kind in ("1080p", "1080p-gop60")}
    for kind, paths in kinds.items():
        for source in map(open_source, paths):
            ways = {"key frames": model.get_frame_times(source), "the control": source.get_sample_times() + 0.1}
            exact = model.extractor.extract_features(source, source.get_sample_times())
            for way, times in ways.items():
                found = model.extractor.extract_features(source, times)
                for answer, read in (
                    ("the model", model.network.probabilities),
                    ("each frame alone", model.network.reduce_features),
                ):
                    changed = read(found).argmax(1) != read(exact).argmax(1)
                    rows.append((kind, way, answer, len(changed), changed.sum()))
    table = pd.DataFrame(rows, columns=["recordings", "pictures", "answer", "samples", "another phase"])
    show("Against exact pictures", table.groupby(["recordings", "answer", "pictures"], sort=False).sum().reset_index())


if __name__ == "__main__":
    run_studies(__doc__, (guesses, clips))
