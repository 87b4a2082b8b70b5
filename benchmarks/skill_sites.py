"""How often a model that can see only the hospital is said to beat its baselines. All the data are made up.

python benchmarks/skill_sites.py FOLDER site-only site-and-skill
"""

from pathlib import Path

import numpy as np
import pandas as pd
from common import SHORT, run_studies, show

from surgnb import Cohort
from surgnb.skill.comparison import compare_skill

EXPERTS = 0.1, 0.25, 0.75, 0.9  # the share at each site


def made_up_cohort(folder: Path, seed: int, skill: float) -> Cohort:
    """Two videos by each of 48 surgeons at four sites. Features show the site, noise, and `skill` times the label."""
    random, rows = np.random.default_rng(seed), []
    looks = random.normal(size=(len(EXPERTS) + 1, 8))
    folder.mkdir(exist_ok=True)
    for surgeon in range(48):
        site = surgeon % len(EXPERTS)
        expert = random.random() < EXPERTS[site]
        for video in f"{surgeon}a", f"{surgeon}b":
            noise = random.normal(size=(random.integers(10, 20), 8))
            np.save(folder / f"{video}.npy", looks[site] + skill * expert * looks[-1] + noise)
            rows.append({"video": video, "surgeon": surgeon, "site": site, "skill": "expert" if expert else "novice"})
    return Cohort.from_tables(pd.DataFrame(rows).assign(fps=1), folder=folder)


def count_wins(folder: Path, skill: float, runs: int) -> None:
    """Print each run's AUCs, and how many runs beat the baselines."""
    rows = []
    for seed in range(1 if SHORT else runs):
        cohort = made_up_cohort(folder / f"cohort-{skill}-{seed}", seed, skill)
        small = {"width": 8, "epochs": 5, "learning_rate": 0.02}
        scores = compare_skill(cohort, folder / f"out-{skill}-{seed}", folds=3, seeds=[seed], **small).scores
        figures = scores.compute_metrics("whole-video")
        areas = {"AUC": figures["auc"].value, "within sites": figures["within_sites"].value}
        areas["site only"] = scores.compute_metrics("site only")["auc"].value
        rows.append(
            {"seed": seed, **areas, "beats": "whole-video beats" in scores.describe_significance("whole-video")}
        )
    table = pd.DataFrame(rows)
    show(f"whole-video beats its baselines in {table.beats.sum()} of {len(table)} runs", table)
    print(table.drop(columns="seed").mean().round(2).to_string())


def site_only(folder: Path) -> None:
    """No run should win."""
    count_wins(folder, 0, 20)


def site_and_skill(folder: Path) -> None:
    """Runs should win, unless the site alone leaves too little to gain."""
    count_wins(folder, 1, 5)


if __name__ == "__main__":
    run_studies(__doc__, [site_only, site_and_skill])
