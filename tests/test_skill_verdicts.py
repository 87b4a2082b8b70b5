"""Significance tests must control for confounding by site and clustering by surgeon."""

import json

import numpy as np
import pandas as pd
import pytest

from surgnb import Cohort, InputError
from surgnb.skill.comparison import compare_skill
from surgnb.skill.evaluation import evaluate_skill


def make_video_table(rng, surgeon_count=40, videos_per_surgeon=2):
    """Return a synthetic video table for four sites, whose fractions of experts range from 0.1 to 0.9."""
    site = np.arange(surgeon_count) % 4
    expert = rng.random(surgeon_count) < np.array([0.1, 0.2, 0.8, 0.9])[site]
    surgeons = pd.DataFrame({"surgeon": [f"s{n}" for n in range(surgeon_count)], "site": np.array(list("ABCD"))[site]})
    videos = surgeons.assign(skill=np.where(expert, "expert", "novice")).loc[surgeons.index.repeat(videos_per_surgeon)]
    return videos.assign(video=[f"v{n}" for n in range(len(videos))]).reset_index(drop=True)


def evaluate_scores(directory, videos, scores):
    videos.to_csv(directory / "truth.csv", index=False)
    videos[["video"]].assign(score=np.clip(scores, 0, 1)).to_csv(directory / "scores.csv", index=False)
    return evaluate_skill(directory / "scores.csv", directory / "truth.csv")


def test_site_confounded_scores_are_not_significant(tmp_path):
    significant_count = 0
    for seed in range(20):
        videos = make_video_table(rng := np.random.default_rng(seed))
        scores = 0.2 + 0.6 * videos.site.isin(["C", "D"]) + rng.normal(0, 0.05, len(videos))
        significant_count += "model beats" in evaluate_scores(tmp_path, videos, scores).describe_significance("model")
    assert significant_count <= 1


def test_informative_scores_beat_site_baseline_regardless_of_site_case(tmp_path):
    videos = make_video_table(rng := np.random.default_rng(0), 80)
    scores = 0.2 + 0.6 * (videos.skill == "expert") + rng.normal(0, 0.15, len(videos))
    clean = evaluate_scores(tmp_path, videos, scores)
    assert "160 videos by 80 surgeons, model beats the site alone and the majority" in clean.describe_significance(
        "model"
    )
    mixed_case = videos.assign(site=videos.site.mask(videos.index % 3 == 2, videos.site.str.lower()))
    assert repr(evaluate_scores(tmp_path, mixed_case, scores)) == repr(clean)


def test_many_videos_from_four_surgeons_are_not_significant(tmp_path):
    videos = make_video_table(np.random.default_rng(0), 4, 25).drop(columns="site")
    videos["skill"] = np.repeat(["expert", "novice"], 50)
    assert "does not clearly beat" in evaluate_scores(tmp_path, videos, np.linspace(1, 0, 100)).describe_significance(
        "model"
    )


def test_duplicate_videos_do_not_narrow_confidence_interval(tmp_path):
    scores = np.random.default_rng(1).random(40)
    once, repeated = (
        evaluate_scores(
            tmp_path,
            make_video_table(np.random.default_rng(0), videos_per_surgeon=videos_per_surgeon),
            scores.repeat(videos_per_surgeon),
        ).compute_metrics("model")
        for videos_per_surgeon in (1, 6)
    )
    for name in "auc", "accuracy":
        assert repeated[name] == pytest.approx(once[name], abs=0.04)


@pytest.fixture
def cohort(tmp_path):
    videos = make_video_table(rng := np.random.default_rng(0), 16).assign(fps=1)
    (directory := tmp_path / "cohort/features").mkdir(parents=True)
    for video, site in zip(videos.video, videos.site, strict=True):
        np.save(directory / f"{video}.npy", (site in "CD") + rng.normal(0, 0.1, (rng.integers(5, 9), 2)))
    videos.to_csv(directory.parent / "videos.csv", index=False)
    return directory.parent


def test_compare_holds_out_whole_sites(cohort, tmp_path, surgnb):
    options = "--epochs", 1, "--width", 2
    assert surgnb("skill", "compare", cohort, "--out", tmp_path / "out", "--hold-out", "site", *options).status == 0
    site = pd.read_csv(cohort / "videos.csv", index_col="video").site
    tested = [site[list(json.loads(run_path.read_text())["videos"])] for run_path in (tmp_path / "out/runs").iterdir()]
    assert sorted("".join(sites) for sites in tested) == [letter * 8 for letter in "ABCD"]
    held_out = pd.read_csv(tmp_path / "out/held-out-scores.csv")
    assert list(held_out) == ["video", "truth", "whole-video", "duration only", "site only", "majority"]
    assert pd.read_csv(tmp_path / "out/sites.csv").surgeons.tolist() == [4] * 4
    summary, thesis = ((tmp_path / f"out/{name}.md").read_text() for name in ("summary", "table-4-V"))
    assert "AUC within sites" in summary and "resample the 16 surgeons" in summary and "Wilson" not in summary
    assert "Wilson, DeLong" in thesis and "site only" in thesis


@pytest.mark.parametrize(("site", "message"), [("", "have none"), ("A", "two or more sites")])
def test_hold_out_site_requires_multiple_sites(site, message, cohort, tmp_path):
    videos = pd.read_csv(cohort / "videos.csv").assign(site=site)
    with pytest.raises(InputError, match=message):
        compare_skill(Cohort.from_tables(videos, folder=cohort), tmp_path / "out", hold_out="site")
