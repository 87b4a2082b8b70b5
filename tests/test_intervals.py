"""Every 95% interval has adequate coverage or is withheld. benchmarks/interval_coverage.py is the long form."""

import json
import pickle
import re
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from surgnb import PhaseRecognizer, SkillAssessor
from surgnb.phase.comparison import compare, compute_paired_differences
from surgnb.phase.evaluation import compute_score_intervals, evaluate
from surgnb.phase.opera_plus.hmm import estimate_accuracy
from surgnb.skill.evaluation import evaluate_skill, serialize_evaluation

STORED_MODELS = Path(__file__).parent / "format2"


def evaluate_scores(directory, scores, outcome=None, **columns):
    truth = pd.DataFrame({"video": [f"v{index}" for index in range(len(scores))], **columns})
    truth.to_csv(directory / "truth.csv", index=False)
    truth[["video"]].assign(score=scores).to_csv(directory / "scores.csv", index=False)
    return evaluate_skill(directory / "scores.csv", directory / "truth.csv", outcome=outcome)


@pytest.mark.parametrize(
    "scenario",
    ["classes: perfect but for 1 surgeon in 10", "graded: skewed errors", "phase: near 100%", "difference: 3 seeds"],
)
def test_simulated_coverage(scenario, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    measure_coverage = import_module("interval_coverage").measure_coverage
    results = measure_coverage([scenario], 50, cluster_counts=(2, 3, 5, 20), layouts=["clustered"])
    assert results.groupby("interval").coverage.mean().min() >= 90 and results.coverage.min() >= 84
    assert (results.given[results["count"] == 20] == 100).all()


@pytest.mark.parametrize("video_count", [2, 3, 5, 20, 60])
def test_perfect_classifier_interval_has_nonzero_width(video_count, tmp_path):
    is_expert = np.arange(video_count) % 2
    scores = evaluate_scores(tmp_path, 0.1 + 0.8 * is_expert, skill=np.where(is_expert, "expert", "novice"))
    assert not re.search(r"\((\S+) to \1\)", repr(scores))
    auc = scores.compute_metrics("model")["auc"]
    assert auc.low < 0.95 if video_count >= 5 else "no interval" in pickle.loads(pickle.dumps(auc)).format_text()


def test_error_interval_is_withheld_for_three_surgeons(tmp_path):
    loss = np.tile(np.arange(10) * 10.0, 3)
    scores = evaluate_scores(
        tmp_path, loss + np.repeat([1.11, 1.12, 1.13], 10), "loss", loss=loss, surgeon=np.repeat([*"abc"], 10)
    )
    result = serialize_evaluation(scores)
    assert result["mae"] == {"value": pytest.approx(1.12), "low": None, "high": None}
    assert result["withheld"]["mae"] == "fewer than 6 surgeons" and "does not clearly beat" in result["verdict"]
    assert "1.12 (no interval: fewer than 6 surgeons)" in repr(scores) and "always answers the mean" in repr(scores)


def test_evaluate_matches_published_delong_and_wilson_intervals(data, tmp_path):
    cases = pd.read_csv(data / "statistics/delong1988.csv")
    skill = np.where(cases.popind == 1, "expert", "novice")
    auc = evaluate_scores(tmp_path, cases.alb / 10, skill=skill).compute_metrics("model")["auc"]
    assert auc == pytest.approx((0.7366, 0.5549, 0.9182), abs=1e-4)
    for row in pd.read_csv(data / "statistics/thesis_wilson.csv").drop_duplicates(["k", "n"]).itertuples():
        estimates = evaluate_scores(tmp_path, (np.arange(row.n) < row.k) * 1.0, skill="expert").compute_metrics("model")
        assert estimates["sensitivity"] == pytest.approx((row.estimate, row.low, row.high), abs=0.005)


def test_a_model_and_a_rater_are_scored_against_the_same_reference(tmp_path):
    rng = np.random.default_rng(0)
    ability = rng.uniform(10, 30, 400)
    first, second, model = ability + rng.normal(0, 2, (3, 400))
    videos = [f"v{index}" for index in range(400)]
    ratings = pd.DataFrame({"video": videos * 2, "rater": np.repeat(["P", "Q"], 400), "flow": [*first, *second]})
    ratings.to_csv(tmp_path / "ratings.csv", index=False)
    pd.DataFrame({"video": videos, "score": model}).to_csv(tmp_path / "scores.csv", index=False)
    result = serialize_evaluation(evaluate_skill(tmp_path / "scores.csv", tmp_path / "ratings.csv"))
    expected = (np.abs(model - first).mean() + np.abs(model - second).mean()) / 2
    assert result["model_against_raters"]["mae"]["value"] == pytest.approx(expected)
    assert result["mae"]["value"] < 0.92 * expected and result["raters"]["mae"]["value"] == pytest.approx(
        expected, rel=0.07
    )


def test_identical_phase_scores_interval_has_nonzero_width(tmp_path):
    rows = "".join(f"{video},Open,0,5\n{video},Cut,5,9\n" for video in "ab")
    (tmp_path / "phases.csv").write_text("video,phase,start,end\n" + rows)
    value, low, high = compute_score_intervals(evaluate(tmp_path / "phases.csv", tmp_path / "phases.csv"))["accuracy"]
    assert value == high == 100 and low < 50


def test_expected_accuracy_interval_reaches_100_and_requires_five_videos():
    assert estimate_accuracy([0.995, 0.99, 0.98, 1, 1] * 4)["high"] == 100
    assert estimate_accuracy([0.95] * 4)["low"] is None


def test_paired_difference_includes_seed_variance():
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([["a", "b"], range(3), range(40)], names=["model", "seed", "video"])
    gaps = np.repeat([-4, -2, 1, 0, 0, 0], 40) + rng.normal(0, 0.1, 240)
    by_video = pd.DataFrame({"accuracy": 80 + gaps, "jaccard": 60 + gaps}, index).reset_index()
    assert (compute_paired_differences(by_video, [("a", "b")]).high > 0).all()
    assert compute_paired_differences(by_video[by_video.seed == 0], [("a", "b")]).high.isna().all()


def test_compare_withholds_intervals_for_one_seed(feature_cohort, tmp_path):
    compare(feature_cohort([""] * 6), tmp_path / "out", ["frame", "lstm"], folds=2, epochs=1)
    assert pd.read_csv(tmp_path / "out/differences.csv").low.isna().all()
    assert "no interval: one seed" in (tmp_path / "out/index.html").read_text()


def copy_with_config(name, directory, **changes):
    shutil.copytree(STORED_MODELS / name, directory / name)
    path = directory / name / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return directory / name


def test_stored_phase_model_withholds_interval_for_two_videos(tmp_path):
    expected = {"accuracy": 90.0, "low": 55.0, "high": 99.0, "hindsight": 92.0, "videos": 2}
    model = PhaseRecognizer.load(copy_with_config("phase", tmp_path, expected=expected)).model
    assert (
        "about 90%" in model.expected_accuracy_text
        and "95% interval" not in model.expected_accuracy_text
        and model.expected["low"] is None
    )


def test_stored_skill_model_withholds_interval_for_three_surgeons(tmp_path):
    validation = [{"model": "whole-video", "MAE": "1.12 (1.11 to 1.13)"}]
    verdict = "On these 30 videos by 3 surgeons, whole-video beats the majority answer."
    assessor = SkillAssessor.load(
        copy_with_config("skill", tmp_path, validation=validation, verdict=verdict, margin=2.0)
    )
    assert "1.12 (no interval" in repr(assessor) and "whole-video beats" not in repr(assessor)
    assert assessor.model.get_prediction_interval(10) is None
