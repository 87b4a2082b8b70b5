"""`motion` on the real trials of SOCAL. The folds by surgeon are drawn anew for each of five seeds.

python benchmarks/skill_socal.py FOLDER by-surgeon by-site
"""

from dataclasses import replace
from pathlib import Path

import pandas as pd
from common import DATA, run_studies, show

from surgnb import Cohort
from surgnb.cohort.splits import Fold, make_site_folds
from surgnb.learn.group_drsl import ADAPTATION_METHODS
from surgnb.runtime.devices import select_compute
from surgnb.skill.comparison import collect_run_scores, compare_skill, pool_run_scores
from surgnb.skill.evaluation.metrics import METRIC_HEADINGS, SkillScores, compute_all_metrics
from surgnb.skill.registry import make_skill_settings
from surgnb.skill.training.trainer import SkillTrainer
from surgnb.workflow.experiments import RunId

OUTCOMES = "blood_loss", "skill", "success"
FIGURES = "rmse", "mae", "spearman", "in_order_within_sites", "auc", "within_sites"
SEEDS = range(5)


def socal(seed: int) -> Cohort:
    """The cohort with its rows shuffled, since their order decides the folds."""
    videos, tips = (pd.read_csv(DATA / f"socal/{name}.csv") for name in ("videos", "tips"))
    return Cohort.from_tables(videos.sample(frac=1, random_state=seed), tips=tips, folder=DATA / "socal")


def figures_of(scores: SkillScores) -> pd.DataFrame:
    """A row for each model and baseline."""
    rows = {
        name: {METRIC_HEADINGS[key]: figures[key].value for key in FIGURES if key in figures}
        for name, figures in compute_all_metrics(scores).items()
    }
    return pd.DataFrame(rows).T.dropna(axis=1, how="all").rename_axis("model")


def compared(folder: Path, outcome: str, seed: int) -> pd.DataFrame:
    """One comparison's figures. Its verdict is printed."""
    scores = compare_skill(socal(seed), folder, seeds=[seed], outcome=outcome, force=True).scores
    print(scores.describe_significance("motion"), flush=True)
    return figures_of(scores)


def by_surgeon(folder: Path) -> None:
    """Five folds by surgeon."""
    for outcome in OUTCOMES:
        runs = pd.concat([compared(folder / "by-surgeon", outcome, seed) for seed in SEEDS]).groupby(
            "model", sort=False
        )
        first = runs[runs.obj.columns[0]]
        table = runs.mean().assign(**{"first figure, least": first.min(), "greatest": first.max()})
        show(f"{outcome}, by surgeon: means over {len(SEEDS)} seeds", table.reset_index(), 3)


def by_site(folder: Path) -> None:
    """Each of the seven sites held out in turn, with no weighting of the training sites and with each method."""
    cohort, measured = socal(0), {}
    for outcome in OUTCOMES:
        settings = make_skill_settings("motion", outcome=outcome)
        trainer = SkillTrainer(cohort, None, settings, select_compute("cpu"))
        trainer.dataset = replace(trainer.dataset, motion_feature_cache=measured)
        folds = [
            Fold(fold.train + fold.val, (), fold.test) for fold in make_site_folds(cohort.videos, trainer.classes, 7)
        ]
        runs = {
            RunId(method, number, 0): {
                "videos": trainer.predict_videos(trainer.train_fold(fold, replace(settings, adapt=method)), fold.test)
            }
            for method in ADAPTATION_METHODS
            for number, fold in enumerate(folds)
        }
        scores = pool_run_scores(trainer.dataset.labels, collect_run_scores(runs, trainer.dataset.labels, folds))
        show(f"{outcome}, by site (vanilla is no weighting)", figures_of(scores).reset_index(), 3)
        print(scores.describe_significance("vanilla"), flush=True)


if __name__ == "__main__":
    run_studies(__doc__, [by_surgeon, by_site])
