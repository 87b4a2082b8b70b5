"""Tests of the `motion` model, on synthetic tips with no recordings."""

import json

import numpy as np
import pandas as pd
import pytest

from surgnb import Cohort, InputError, InputWarning, SkillAssessor
from surgnb.skill.comparison import compare_skill


def make_tables(rate=1, count=40):
    """Return video and tip tables with random durations, in which a novice's hook moves twice as fast as an expert's."""
    rng, rows = np.random.default_rng(0), []
    videos = pd.DataFrame({"video": [f"v{n}" for n in range(count)], "surgeon": np.arange(count) // 2})
    videos["skill"] = np.where(videos.surgeon % 2, "novice", "expert")
    videos = videos.assign(duration=rng.integers(20, 40, count), width=800, height=600)
    for video in videos.itertuples():
        times = np.arange(0, video.duration, 1 / rate)
        for tip, angular_speed in {"hook": 0.4 if video.skill == "novice" else 0.2, "grasper": 0.3}.items():
            angle = rng.normal(angular_speed, 0.02) * times
            points = {"x": 400 + 200 * np.cos(angle), "y": 300 + 200 * np.sin(angle)}
            rows.append(pd.DataFrame({"video": video.video, "time": times, "tip": tip, **points}))
    return videos, pd.concat(rows, ignore_index=True)


def write_tables(directory, videos, tips):
    directory.mkdir(exist_ok=True)
    videos.to_csv(directory / "videos.csv", index=False)
    tips.to_csv(directory / "tips.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    videos, tips = make_tables()
    directory = write_tables(
        tmp_path_factory.mktemp("motion"), videos.assign(split=["train"] * 28 + ["test"] * 12), tips
    )
    return directory, SkillAssessor().fit(directory)


def test_train_predict_and_evaluate_from_tip_tables(trained, tmp_path, surgnb):
    cohort, model, out = trained[0], tmp_path / "model", tmp_path / "out"
    assert "tips, in 40 videos" in surgnb("check", cohort).out
    assert surgnb("skill", "train", cohort, "--out", model, "--model", "motion").status == 0
    assert surgnb("skill", "predict", model, cohort, "--out", out).status == 0
    predictions = pd.read_csv(out / "scores.csv", index_col="video")
    assert predictions.trained_on.tolist() == ["yes"] * 28 + ["no"] * 12
    assert predictions.score["v39"] == pytest.approx(trained[1].predict(cohort / "v39").score, abs=1e-4)
    assert all(part in (out / "v39.html").read_text() for part in ("range of experts", "speed: hook", "above 0.0"))
    result = json.loads(surgnb("skill", "evaluate", out, cohort, "--json").out)
    assert (result["videos"], result["auc"]["value"]) == (12, 1)
    assert surgnb("skill", "predict", model, cohort, "--out", tmp_path / "other", "--video").refused("no attention")


def test_feedback_ranks_discriminative_measure_first(trained):
    measures = trained[1].predict(trained[0] / "v39").measures.set_index("measure")
    assert measures.value["speed: hook"] == pytest.approx(0.4 * 200 / 800, rel=0.15)
    assert measures.index[0] == "speed: hook" and measures["effect on the score"].iloc[0] < 0
    assert measures["range of experts"]["speed: hook"].startswith("above")


@pytest.mark.parametrize(("rate", "expected"), [(0.5, set()), (1, {"speed"}), (25, {"speed", "smoothness"})])
def test_measure_is_omitted_below_minimum_rate(rate, expected, tmp_path):
    directory = write_tables(tmp_path, *make_tables(rate, 8))
    measure_names = set(SkillAssessor().fit(directory).predict(directory / "v0").measures.measure)
    assert measure_names & {"speed", "smoothness"} == expected and "working area" in measure_names


def test_score_is_invariant_to_resolution_row_order_case_and_time_format(trained, tmp_path):
    videos, tips = make_tables()
    tips = tips.assign(x=2 * tips.x, y=2 * tips.y, tip=tips.tip.str.title(), frame=(25 * tips.time).astype(int))
    videos = videos.assign(width=1600, height=1200, label_fps=25)
    directory = write_tables(tmp_path, videos, tips.drop(columns="time").sample(frac=1, random_state=0))
    scores = [trained[1].predict(cohort / "v39").score for cohort in (directory, trained[0])]
    assert scores[0] == pytest.approx(scores[1])


def test_mismatched_tips_warn_and_missing_tips_raise(trained, tmp_path):
    videos, tips = make_tables(0.5, 2)
    directory = write_tables(tmp_path, videos, tips[tips.video == "v0"].replace("hook", "scissors"))
    with pytest.warns(InputWarning, match="marked at 0.5 Hz.*no tip called hook"):
        trained[1].predict(directory / "v0")
    with pytest.raises(InputError, match="v1 has no tips"):
        trained[1].predict(directory / "v1")
    with pytest.raises(InputError, match="is a whole cohort"):
        trained[1].predict(trained[0])


def test_compare_evaluates_motion_on_source_and_external_site(tmp_path):
    videos, tips = make_tables(count=32)
    source, target = (
        Cohort.from_tables(part, tips=tips[tips.video.isin(part.video)], folder=tmp_path)
        for part in (videos[:24], videos[24:])
    )
    comparison = compare_skill(source, tmp_path / "out", folds=2, external=target)
    assert "motion beats duration alone" in comparison.scores.describe_significance("motion")
    assert comparison.tables["4-VII"].numbers.auc[:5].min() > 0.9


def test_unsupported_options_for_tip_cohort_are_rejected(trained, surgnb, tmp_path):
    train_command = "skill", "train", trained[0], "--out", tmp_path
    assert surgnb(*train_command, "--model", "baseline").refused("no recordings to train baseline")
    assert surgnb(*train_command, "--model", "motion", "--epochs", 3).refused("motion always has epochs")
    assert surgnb("phase", "train", trained[0], "--out", tmp_path).status == 2
