"""Training and evaluation with numeric, ordinal and rating-total outcomes, on synthetic features."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.stats import spearmanr

from surgnb import Cohort, InputError, SkillAssessor
from surgnb.core.errors import InputWarning
from surgnb.skill.comparison import compare_skill
from surgnb.skill.evaluation import evaluate_skill
from surgnb.skill.settings import SkillSettings
from surgnb.skill.training.dataset import load_skill_dataset

SMALL_SETTINGS = {"width": 8, "epochs": 12, "learning_rate": 0.03}
OPTIONS = [part for name, value in SMALL_SETTINGS.items() for part in ("--" + name.replace("_", "-"), value)]


@pytest.fixture
def cohort(tmp_path):
    """Write 48 videos whose features encode skill, labelled with levels, a numeric outcome and two raters' ratings."""
    rng, directory = np.random.default_rng(0), tmp_path / "cohort"
    (directory / "features").mkdir(parents=True)
    ability = rng.random(48)
    videos = pd.DataFrame({"video": [f"v{n}" for n in range(48)], "surgeon": np.arange(48) // 2, "fps": 1})
    videos["split"] = ["train"] * 24 + ["val"] * 8 + ["test"] * 16
    videos["skill"] = np.array(["Novice", "intermediate", "expert"])[(3 * ability).astype(int)]
    videos["Blood loss"] = (1000 - 900 * ability).round()
    videos["success"] = (ability > 0.5) * 1
    videos.to_csv(directory / "videos.csv", index=False)
    for video, level in zip(videos.video, ability, strict=True):
        np.save(directory / f"features/{video}.npy", level + rng.normal(0, 0.05, (rng.integers(4, 8), 6)))
    item_ratings = (1 + 4 * ability.repeat(2)[:, None] + rng.normal(0, 0.5, (96, 5))).round().clip(1, 5)
    ratings = pd.DataFrame(item_ratings, columns=list("abcde")).assign(
        video=videos.video.repeat(2).values, rater=[*"PQ"] * 48
    )
    ratings.to_csv(directory / "ratings.csv", index=False)
    return directory


def test_numeric_outcome_is_denormalized_with_prediction_interval(cohort, tmp_path, surgnb):
    model, out = tmp_path / "model", tmp_path / "out"
    assert surgnb("skill", "train", cohort, "--out", model, "--outcome", "blood_loss", *OPTIONS).status == 0
    assert surgnb("skill", "predict", model, cohort, "--split", "test", "--out", out).status == 0
    predictions = pd.read_csv(out / "scores.csv", index_col="video")
    truth = pd.read_csv(cohort / "videos.csv", index_col="video")["Blood loss"][predictions.index]
    assert (
        list(predictions) == ["score", "low", "high"]
        and truth.between(predictions.low, predictions.high).mean() >= 0.85
    )
    page = (out / "v40.html").read_text()
    assert "Blood loss: <strong>" in page and "95% interval" in page and "reads as" not in page
    result = json.loads(surgnb("skill", "evaluate", out, cohort, "--json", "--page", tmp_path / "page.html").out)
    errors = predictions.score - truth
    expected = errors.abs().mean(), np.sqrt(errors.pow(2).mean()), spearmanr(predictions.score, truth)[0]
    assert [result[name]["value"] for name in ("mae", "rmse", "spearman")] == pytest.approx(expected)
    assert result["rmse"]["value"] < 0.5 * result["baselines"]["majority"]["rmse"]["value"]
    assert "beats duration alone and the majority" in result["verdict"]


def test_ordinal_outcome_with_three_levels(cohort, tmp_path):
    SkillAssessor(**SMALL_SETTINGS).fit(cohort).save(tmp_path / "model")
    predictions = SkillAssessor.load(tmp_path / "model").predict_batch(cohort, tmp_path / "out", split="test")
    truth = pd.read_csv(cohort / "videos.csv").skill[32:].str.lower()
    assert (
        (predictions.skill == truth.values).mean() >= 0.75
        and predictions.low.min() >= 0
        and predictions.high.max() <= 2
    )
    assert "intermediate" in evaluate_skill(tmp_path / "out", cohort).note


def test_total_outcome_reports_inter_rater_error(cohort, tmp_path):
    pd.read_csv(cohort / "videos.csv").drop(columns=["skill", "split"]).to_csv(cohort / "videos.csv", index=False)
    compare_skill(cohort, tmp_path / "out", folds=2, **SMALL_SETTINGS | {"epochs": 1})
    totals = pd.read_csv(cohort / "ratings.csv").set_index(["video", "rater"]).sum(axis=1).unstack()
    held_out = pd.read_csv(tmp_path / "out/held-out-scores.csv", index_col="video")
    assert held_out.truth.to_dict() == totals.mean(axis=1).to_dict() and held_out.stack().between(5, 25).all()
    summary = pd.read_csv(tmp_path / "out/summary.csv", index_col="model")
    assert summary.mae["one rater against the others"] == pytest.approx((totals.P - totals.Q).abs().mean())


def test_binary_column_is_classification_outcome(cohort):
    assessor = SkillAssessor(outcome="success", **SMALL_SETTINGS | {"epochs": 1}).fit(cohort)
    prediction = assessor.predict(cohort / "features/v40.npy", fps=1)
    assert "probability that success is 1" in repr(prediction) and "AUC" in repr(assessor)


def test_probability_is_calibrated_and_abstains_near_threshold(cohort, tmp_path):
    SkillAssessor(outcome="success", **SMALL_SETTINGS).fit(cohort).save(tmp_path / "model")
    assessor = SkillAssessor.load(tmp_path / "model")

    def predict_constant(level):
        np.save(tmp_path / "new.npy", np.full((5, 6), level))
        return assessor.predict(tmp_path / "new.npy", fps=1)

    assert 0.02 < predict_constant(0.0).score < 0.3 and 0.7 < predict_constant(1.0).score < 0.98
    boundary = brentq(lambda level: predict_constant(level).score - 0.5, 0.0, 1.0, xtol=1e-4)
    assert [predict_constant(level).skill for level in (0.0, boundary, 1.0)] == ["0", "too close to call", "1"]


def test_influence_equals_score_change_when_segment_is_removed(cohort, tmp_path):
    assessor = SkillAssessor(outcome="Blood loss", width=4, epochs=2).fit(cohort)
    features = np.random.default_rng(0).random((30, 6))
    np.save(tmp_path / "whole.npy", features)
    np.save(tmp_path / "cut.npy", np.delete(features, [24, 25, 26], axis=0))
    whole, cut = (assessor.predict(tmp_path / f"{name}.npy", fps=1) for name in ("whole", "cut"))
    assert whole.score != cut.score and whole.influence[24:27] == pytest.approx(whole.score - cut.score, abs=1e-3)


def test_test_labels_do_not_affect_predictions(cohort):
    videos, scores = pd.read_csv(cohort / "videos.csv"), []
    for table in videos, videos.assign(**{"Blood loss": videos["Blood loss"].mask(videos.split == "test", 9000)}):
        assessor = SkillAssessor(outcome="Blood loss", width=2, epochs=1).fit(Cohort.from_tables(table, folder=cohort))
        scores.append(repr(assessor.predict(cohort / "features/v40.npy", fps=1)))
    assert scores[0] == scores[1]


def test_graded_models_adapt_to_an_external_site(cohort, tmp_path):
    videos = pd.read_csv(cohort / "videos.csv").drop(columns="split")
    source, target = (Cohort.from_tables(part, folder=cohort) for part in (videos[:12], videos[12:20]))
    tables = compare_skill(
        source, tmp_path / "out", folds=2, external=target, outcome="Blood loss", width=2, epochs=1
    ).tables
    assert list(tables) == ["4-I", "4-II", "4-VI", "4-VII"] and tables["4-VII"].numbers.rmse.between(10, 900).all()


def test_unknown_outcome_error_lists_columns_of_both_tables(cohort):
    with pytest.raises(InputError, match=r"no outcome called blod loss.*Blood loss.*a, b, c, d, e, total"):
        SkillAssessor(outcome="blod loss").fit(cohort)


def test_dataset_includes_target_ratings(cohort, tmp_path):
    shutil.copytree(cohort, target := tmp_path / "away")
    for path in target.glob("features/*.npy"):
        np.save(path, np.load(path) + 1)
    labels = load_skill_dataset(Cohort.open(cohort), Cohort.open(target), SkillSettings(outcome="total")).labels
    assert "On the 96 videos with several raters" in str(labels)
    assert set(labels.ratings.compute_labels().index) == set(labels.table.index)


def test_renamed_result_is_matched_to_truth_by_file(cohort, tmp_path):
    assessor, out = SkillAssessor(**SMALL_SETTINGS, outcome="Blood loss").fit(cohort), tmp_path / "out"
    assessor.predict_batch(cohort, tmp_path / "plain", split="test")
    np.save(other_path := tmp_path / "v40.npy", np.full((5, 6), 9.0))
    assessor.predict_batch(other_path, out, fps=1)
    with pytest.warns(InputWarning, match="v40 is called"):
        assessor.predict_batch(cohort, out, split="test", force=True)
    renamed, original = (evaluate_skill(directory, cohort).scores for directory in (out, tmp_path / "plain"))
    pd.testing.assert_frame_equal(renamed.sort_index(), original.sort_index())


@pytest.mark.parametrize(
    ("skill", "settings", "message"),
    [
        (["student", "consultant"], {}, "no known order"),
        ([1, 2], {}, "could mean either class"),
        (["student", "consultant"], {"levels": "student,resident"}, "'consultant' is not one of the levels"),
        ([1, 2, 3, "many"], {}, "'many' is not a number"),
        (["novice", "expert"], {"outcome": "blood"}, "no outcome called blood.*Blood loss"),
    ],
)
def test_ambiguous_outcome_raises(skill, settings, message, cohort):
    videos = pd.read_csv(cohort / "videos.csv").assign(skill=np.resize(skill, 48))
    with pytest.raises(InputError, match=message):
        SkillAssessor(**settings).fit(Cohort.from_tables(videos, folder=cohort))


def test_score_table_must_match_outcome_unit(cohort, tmp_path, surgnb):
    (tmp_path / "scores.csv").write_text("video,score\nv40,0.2\nv41,0.9\n")
    assert surgnb("skill", "evaluate", tmp_path / "scores.csv", cohort / "ratings.csv").refused(
        "look like probabilities"
    )
    (tmp_path / "scores.csv").write_text("video,score\nv40,300\nv41,900\n")
    for truth in cohort, cohort / "videos.csv":
        assert "RMSE" in surgnb("skill", "evaluate", tmp_path / "scores.csv", truth, "--outcome", "blood loss").out
