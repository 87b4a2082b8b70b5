"""The synthetic cohorts and seeds on which skill models are scored. Settings are tuned on `TUNING_SEEDS` only."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from surgnb import Cohort
from surgnb.learn.backbones import SMALL_BACKBONE
from surgnb.synthetic.cohort import write_cohort

SCORED_SEEDS = (1, 2, 3)
SHUFFLE_SEEDS = tuple(range(11, 21))  # each shuffles the labels of the first scored cohort
TUNING_SEEDS = (100, 101, 102)
SITE_SEEDS = (32, 33, 34, 35)
SITE_TUNING_SEEDS = (31, 131, 132)
SMALL: dict[str, Any] = {
    "backbone": SMALL_BACKBONE,
    "size": 160,
    "width": 64,
    "clip": 48,
    "epochs": 15,
}  # as in the demo


def scored_cohort(folder: Path, seed: int) -> Path:
    """72 cut videos by 12 surgeons: 36 train, 18 validate and 18 test, and no surgeon is in two splits."""
    return write_cohort(folder / f"seed{seed}", videos=72, seed=seed, cut=True)


def drawn(folder: Path, videos: int, seed: int, **options: Any) -> Cohort:
    """The cohort in `folder`, which is drawn if it is not there yet."""
    return Cohort.open(folder if (folder / "videos.csv").exists() else write_cohort(folder, videos, seed, **options))


def moving_cohort(folder: Path, seed: int, shows: str) -> Cohort:
    """96 videos in which no frame shows skill: 48 train, 24 validate and 24 test. They last about 10 s, or 15 with a fifth."""
    length = {"movement": 50, "fifth": 75}[shows]
    return drawn(folder / f"{shows}{seed}", 96, seed, length=length, cut=True, shows=shows)


def first_site(folder: Path, seed: int) -> Cohort:
    """48 videos, in which a badge gives the label away."""
    return drawn(folder / f"first{seed}", 48, seed, length=60, cut=True, cue=True)


def other_site(folder: Path, seed: int, site: str) -> Cohort:
    """Ten labelled videos and 50 to test, with no tips."""
    folder = drawn(folder / f"{site}{seed}", 60, seed, length=60, cut=True, site=site).folder
    (folder / "tips.csv").unlink(missing_ok=True)
    cohort = Cohort.open(folder)
    return replace(cohort, videos=cohort.videos.assign(split=[""] * 10 + ["test"] * 50))
