"""Does the clip model read movement, and does its page point to where skill showed? All the videos are synthetic.

    python benchmarks/skill_movement.py FOLDER movement shuffled fifth

The settings are the defaults, on pictures of 128 pixels.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from common import run_studies, show
from skill_cohorts import SCORED_SEEDS, moving_cohort

from surgnb import Cohort
from surgnb.learn.statistics import compute_delong_interval
from surgnb.runtime.devices import select_compute
from surgnb.skill.inference.scoring import assess_maps
from surgnb.skill.registry import make_skill_settings
from surgnb.skill.training.trainer import SkillTrainer
from surgnb.synthetic.cohort import select_informative_frames
from surgnb.video.codec.encoder import write_video


def tested(cohort: Cohort, seed: int, explain: bool = False, **chosen: object) -> pd.DataFrame:
    """A row for each test video, from a model of the others. With `explain`, it has the curve that its page would draw."""
    settings = make_skill_settings(size=128, seed=seed, **chosen)
    trainer = SkillTrainer(cohort, None, settings, select_compute("cpu"))
    fold = trainer.make_default_fold(seed)
    model, rows = trainer.train_fold(fold, settings), {}
    for name in fold.test:
        example = trainer.examples[name]
        found = assess_maps(model.network, trainer.loader.load_maps(example), len(example.times), explain)
        rows[name] = {"expert": example.target == 1, "score": model.denormalize_score(found.score)}
        if explain:
            rows[name]["curve"] = np.abs(
                model.denormalize_score(found.score) - model.denormalize_score(found.occluded_scores)
            )
    return pd.DataFrame.from_dict(rows, orient="index")


def area(videos: pd.DataFrame) -> float:
    return compute_delong_interval(videos.expert, videos.score).value


def report(title: str, figures: dict[int, dict[str, float]]) -> None:
    table = pd.DataFrame(figures).add_prefix("seed ")
    show(title, table.assign(mean=table.mean(axis=1)).reset_index(names=""), 3)


def movement(folder: Path) -> None:
    """No single frame shows skill."""
    figures = {}
    for seed in SCORED_SEEDS:
        cohort = moving_cohort(folder, seed, "movement")
        figures[seed] = {"AUC": area(tested(cohort, seed))}
        figures[seed]["AUC without movement"] = area(tested(cohort, seed, movement=False))
    report("Skill in movement alone", figures)


def shuffled_frames(cohort: Cohort, folder: Path, seed: int) -> Cohort:
    """A copy in which each video's decoded frames, with their tips, are in a random order."""
    if not (folder / "videos.csv").exists():
        random, tips, moved = np.random.default_rng(seed), pd.read_csv(cohort.folder / "tips.csv"), []
        for name, source in cohort.sources.items():
            rate = source.timeline.rate
            frames = list(source.read(source.get_sample_times(rate)))
            order = random.permutation(len(frames))
            write_video(folder / "videos" / f"{name}.mp4", (frames[place] for place in order), rate)
            own = tips[tips.video == name]
            moved.append(own.assign(time=order.argsort()[(own.time * float(rate)).round().astype(int)] / float(rate)))
        pd.concat(moved).sort_values(["video", "time"]).to_csv(folder / "tips.csv", index=False)
        shutil.copy(cohort.folder / "videos.csv", folder)
    return Cohort.open(folder)


def shuffled(folder: Path) -> None:
    """The same videos with their frames shuffled, in training and in testing. Tips are then not interpolated."""
    figures = {}
    for seed in SCORED_SEEDS:
        cohort = shuffled_frames(moving_cohort(folder, seed, "movement"), folder / f"shuffled{seed}", seed)
        figures[seed] = {"AUC": area(tested(cohort, seed, largest_gap=0))}
    report("Frames shuffled", figures)


def curve_figures(cohort: Cohort, seed: int, **chosen: object) -> dict[str, float]:
    """The AUC, and how much of the curves' area lies in the telling fifths."""
    videos = tested(cohort, seed, explain=True, **chosen)
    fifths = cohort.videos.fifth.astype(float)
    inside = pd.Series(
        {name: curve[select_informative_frames(len(curve), fifths[name])].sum() for name, curve in videos.curve.items()}
    )
    whole = videos.curve.map(np.sum)
    return {
        "AUC": area(videos),
        "share of all curves' area": inside.sum() / whole.sum(),
        "share of a novice's curve": (inside / whole)[~videos.expert].mean(),
        "share of an expert's curve": (inside / whole)[videos.expert].mean(),
    }


def fifth(folder: Path) -> None:
    """Skill shows in one fifth of each video."""
    report(
        "Skill in one fifth", {seed: curve_figures(moving_cohort(folder, seed, "fifth"), seed) for seed in SCORED_SEEDS}
    )


if __name__ == "__main__":
    run_studies(__doc__, [movement, shuffled, fifth])
