"""A skill setting or keyword that is invalid, or that would have no effect, is an error. All cohorts are synthetic."""

import sys

import numpy as np
import pandas as pd
import pytest

from surgnb import Cohort, InputError, SkillAssessor
from surgnb.skill.comparison import compare_skill
from surgnb.synthetic.cohort import write_cohort


@pytest.fixture(scope="module")
def cohorts(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("arguments"), np.random.default_rng(0)
    videos = pd.DataFrame({"video": [*"abcdef"], "skill": ["novice", "expert"] * 3, "surgeon": [*"abcdef"], "fps": 1})
    (root / "features").mkdir()
    for name in videos.video:
        np.save(root / f"features/{name}.npy", rng.normal(size=(8, 2)))
    tips = pd.concat(videos[["video"]].assign(time=time, x=rng.uniform(2, 90, 6), y=9) for time in range(8))
    recordings = write_cohort(root / "recordings", 4, length=10, size=(64, 48), cut=True)
    (recordings / "tips.csv").unlink()
    return {
        "features": Cohort.from_tables(videos, folder=root / "features"),
        "tips": Cohort.from_tables(
            videos.assign(duration=8, width=99, height=99), tips=tips, folder=tmp_path_factory.mktemp("tips")
        ),
        "recordings": Cohort.open(recordings),
    }


@pytest.mark.parametrize(
    ("model", "name", "value"),
    [
        ("motion", "dropout", 0.1),
        ("motion", "weight_decay", 0.1),
        ("motion", "preset", "paper"),
        ("no-spatial", "tips", "Hook"),
        ("no-attention", "largest_gap", 2),
        ("baseline", "tip_weight", 1),
        ("no-temporal", "scaled", True),
        ("aggregation", "video_batch", 2),
    ],
)
def test_setting_that_a_named_model_ignores_raises(model, name, value):
    with pytest.raises(InputError, match=f"{name} has no effect on {model}"):
        SkillAssessor(model, **{name: value})


@pytest.mark.parametrize(
    ("cohort", "name", "value"),
    [
        ("tips", "epochs", 1),
        ("tips", "clip", 256),
        ("features", "backbone", "resnet18"),
        ("features", "clip", 8),
        ("features", "movement", True),
        ("features", "rating_threshold", 3),
        ("features", "rating_items", "depth"),
        ("features", "thesis_adversary", True),
        ("recordings", "tip_weight", 1),
    ],
)
def test_setting_that_the_cohorts_model_ignores_raises(cohorts, tiny_backbone, cohort, name, value):
    settings = {"backbone": tiny_backbone, "epochs": 1} if cohort == "recordings" else {}
    with pytest.raises(InputError, match=f"{name} has no effect"):
        SkillAssessor(**settings, **{name: value}).fit(cohorts[cohort])


def test_setting_unused_by_all_compared_models_raises(cohorts, tmp_path):
    with pytest.raises(InputError, match=r"size has no effect on a cohort of \.npy features"):
        compare_skill(cohorts["features"], tmp_path, folds=2, epochs=1, size=64)


@pytest.mark.parametrize("dropout", [1, 2])
def test_dropout_out_of_range_is_an_error(surgnb, cohorts, tmp_path, dropout):
    result = surgnb("skill", "train", cohorts["recordings"].folder, "--dropout", dropout, "--out", tmp_path)
    assert result.refused("dropout must be below 1")


def test_augment_without_albumentations_names_the_extra(cohorts, tiny_backbone, monkeypatch):
    monkeypatch.setitem(sys.modules, "albumentations", None)
    with pytest.raises(InputError, match=r"\[augment\]"):
        SkillAssessor(backbone=tiny_backbone, augment=True).fit(cohorts["recordings"])


@pytest.mark.parametrize("cohort", ["features", "tips"])
def test_invalid_predict_arguments_raise(cohorts, cohort):
    assessor = SkillAssessor(**{"epochs": 1, "width": 2} if cohort == "features" else {}).fit(cohorts[cohort])
    with pytest.raises(InputError, match="fps is required for an array"):
        assessor.predict(np.zeros((8, 2)))
    for source in np.zeros(8), None, [np.zeros(2)], 3:
        with pytest.raises(InputError, match="source must be"):
            assessor.predict(source)


@pytest.mark.parametrize("span", [(5, 2), (-1, 3), (0, float("nan")), 3, "0-3"])
def test_invalid_span_raises(cohorts, span):
    assessor = SkillAssessor(epochs=1, width=2).fit(cohorts["features"])
    with pytest.raises(InputError, match="span must be"):
        assessor.predict(cohorts["features"].sources["a"], span=span)


def test_compare_skill_calls_on_epoch_for_each_trained_epoch(cohorts, tmp_path):
    records, options = [], {"folds": 2, "epochs": 3, "width": 2}
    compare_skill(cohorts["features"], tmp_path / "first", on_epoch=records.append, **options)
    assert len(records) == 2 * 3 and all(np.isfinite(record["loss"]) for record in records)
    compare_skill(cohorts["features"], tmp_path / "first", on_epoch=records.append, **options)  # reuses both runs
    compare_skill(cohorts["features"], tmp_path / "second", seeds=[1], **options)  # has no callback
    assert len(records) == 2 * 3
