"""Skill training, comparison and evaluation on whole cohorts: data leakage and input validation."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from surgnb import Cohort, InputError, InputWarning, SkillAssessor
from surgnb.cohort.skill import load_cohort_tips, load_skill_labels
from surgnb.learn.backbones import Backbone, BackboneSpec, save_backbone
from surgnb.skill.comparison import compare_skill
from surgnb.skill.evaluation import evaluate_skill
from surgnb.skill.inference import scoring
from surgnb.skill.registry import MODELS
from surgnb.skill.training.trainer import SkillTrainer
from surgnb.synthetic.cohort import write_cohort
from surgnb.video.sources import Recording

CATARACT = Path(os.environ.get("SURGNB_TEST_DATA", Path(__file__).resolve().parents[2] / "shared/data")) / "cataract101"


@pytest.fixture(scope="module")
def synthetic_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("skill")
    torch.manual_seed(0)
    save_backbone(Backbone(BackboneSpec("tiny", "test_resnet", (64, 64), (0.5,) * 3, (0.25,) * 3)), root / "backbone")
    write_cohort(root / "cohort", 8, length=15, size=(64, 48), cut=True)
    return root


@pytest.fixture
def settings(synthetic_root, tmp_path, monkeypatch):
    monkeypatch.setenv("SURGNB_CACHE", str(tmp_path / "cache"))
    return {"backbone": synthetic_root / "backbone", "width": 4, "epochs": 2, "clip": 6}


@pytest.fixture
def cohort_directory(synthetic_root, tmp_path):
    return shutil.copytree(synthetic_root / "cohort", tmp_path / "cohort")


def edit_csv(path, transform):
    transform(pd.read_csv(path)).to_csv(path, index=False)


@pytest.mark.parametrize("name", MODELS)
def test_score_is_deterministic_and_survives_save_and_load(name, cohort_directory, settings, tmp_path):
    assessor, video = (
        SkillAssessor(name, **settings).fit(Cohort.open(cohort_directory)),
        cohort_directory / "videos/case08.mp4",
    )
    assessor.save(tmp_path / "model")
    first, repeated, loaded = (
        item.predict(video) for item in (assessor, assessor, SkillAssessor.load(tmp_path / "model"))
    )
    assert 0 < first.score == repeated.score == loaded.score < 1
    assert first.influence.shape == first.times.shape and first.influence.any()
    assert (first.attention is None) == (name in ("no-attention", "no-temporal"))
    assert (first.spatial is None) == (name in ("no-attention", "no-spatial"))
    assert all(len(array) == len(first.times) for array in (first.attention, first.spatial) if array is not None)


@pytest.mark.parametrize("augment", [False, True])
def test_recordings_are_decoded_once_and_training_is_deterministic(augment, cohort_directory, settings, monkeypatch):
    decoded, read = [], Recording.read
    monkeypatch.setattr(
        Recording,
        "read",
        lambda self, times, *_: decoded.extend([self.path.name] * (len(times) > 1)) or read(self, times),
    )
    runs = [
        SkillAssessor("whole-video", augment=augment, **settings).fit(Cohort.open(cohort_directory)) for _ in range(2)
    ]
    assert sorted(decoded) == [f"case0{index}.mp4" for index in range(1, 7)]
    assert runs[0].model.history == runs[1].model.history


def test_test_split_does_not_affect_weights(cohort_directory, settings):
    before = SkillAssessor("whole-video", **settings).fit(Cohort.open(cohort_directory)).model.network.state_dict()
    edit_csv(
        cohort_directory / "videos.csv",
        lambda videos: videos.assign(skill=videos.skill.mask(videos.split == "test", "novice")),
    )
    edit_csv(cohort_directory / "tips.csv", lambda tips: tips[tips.video < "case07"])
    shutil.copy(cohort_directory / "videos/case07.mp4", cohort_directory / "videos/case08.mp4")
    after = SkillAssessor("whole-video", **settings).fit(Cohort.open(cohort_directory)).model.network.state_dict()
    torch.testing.assert_close(before, after, rtol=0, atol=0)


def test_no_test_surgeon_leaks_into_either_training_stage(cohort_directory, settings, tmp_path, monkeypatch):
    edit_csv(cohort_directory / "videos.csv", lambda videos: videos.drop(columns="split"))
    cohort, training_surgeons, tested = Cohort.open(cohort_directory), {}, []
    first_stage, second_stage, predict_videos = (
        scoring.train_clip_network,
        scoring.train_temporal_network,
        SkillTrainer.predict_videos,
    )

    def record_surgeons(stage):
        def train(split, *args):
            network, history = stage(split, *args)
            training_surgeons[network] = {
                cohort.videos.surgeon[item.source.path.stem] for item in [*split.train, *split.val]
            }
            return network, history

        return train

    def predict_and_check_leakage(trainer, trained_model, videos):
        tested.extend(videos)
        for stage in filter(None, [trained_model.network.first, trained_model.network.second]):
            assert training_surgeons[stage].isdisjoint(cohort.videos.surgeon[list(videos)])
        return predict_videos(trainer, trained_model, videos)

    monkeypatch.setattr(scoring, "train_clip_network", record_surgeons(first_stage))
    monkeypatch.setattr(scoring, "train_temporal_network", record_surgeons(second_stage))
    monkeypatch.setattr(SkillTrainer, "predict_videos", predict_and_check_leakage)
    arguments = cohort, tmp_path / "out", ["aggregation", "whole-video"], 4
    text = str(compare_skill(*arguments, **settings))
    assert sorted(tested) == sorted(2 * list(cohort.videos.index)) and len(training_surgeons) == 8
    assert (
        str(compare_skill(*arguments, **settings)) == text and len(training_surgeons) == 8
    )  # the second call trains nothing


def test_compare_builds_all_tables_with_external_cohort_without_tips(cohort_directory, settings, tmp_path):
    external_directory = write_cohort(tmp_path / "other", 4, length=10, size=(64, 48), cut=True, site="second")
    (external_directory / "tips.csv").unlink()
    tables = compare_skill(
        Cohort.open(cohort_directory), tmp_path / "out", folds=1, external=Cohort.open(external_directory), **settings
    ).tables
    assert list(tables) == ["4-I", "4-II", "4-III", "4-IV", "4-V", "4-VI", "4-VII"]
    assert [len(table.numbers) for table in tables.values()] == [2, 2, 6, 7, 4, 12, 7]
    assert tables["4-II"].numbers[["expert", "novice"]].to_numpy().tolist() == [[4, 4], [1, 3]]
    assert tables["4-VI"].note.count("does not clearly beat") == 10
    with pytest.raises(InputError, match="same recording"):
        compare_skill(
            Cohort.open(cohort_directory), tmp_path / "out", folds=1, external=Cohort.open(cohort_directory), **settings
        )


@pytest.mark.skipif(not CATARACT.is_dir(), reason="needs the Cataract-101 tables")
def test_duration_baseline_on_cataract101(tmp_path):
    cohort = Cohort.open(CATARACT, labels_only=True)
    with pytest.raises(InputError, match="there are 4 surgeons"):
        compare_skill(cohort, tmp_path, folds=5)
    with pytest.warns(InputWarning, match="only the baselines"):
        tables = compare_skill(cohort, tmp_path, folds=2).tables
    assert tables["4-I"].numbers.auc.item() == pytest.approx(0.999, abs=5e-4)
    assert tables["4-III"].numbers.auc.tolist() == pytest.approx([0.998, 0.5], abs=5e-4)  # two fits, pooled
    assert tables["4-III"].numbers.accuracy[1] == 56 / 101


def test_default_model_depends_on_training_tips(cohort_directory, settings):
    edit_csv(cohort_directory / "tips.csv", lambda tips: tips[tips.video == "case02"])
    assert SkillAssessor(**settings).fit(Cohort.open(cohort_directory)).model.settings.model == "aggregation"
    edit_csv(
        cohort_directory / "tips.csv", lambda tips: tips.assign(video="case08", time=0).head(1)
    )  # a test video's tips do not count
    assert SkillAssessor(**settings).fit(Cohort.open(cohort_directory)).model.settings.model == "no-spatial"
    with pytest.raises(InputError, match="selection requires instrument tips"):
        SkillAssessor("selection", **settings).fit(Cohort.open(cohort_directory))


def test_three_tip_formats_parse_to_equal_keypoints(cohort_directory):
    (cohort_directory / "tips").mkdir()
    (cohort_directory / "tips.csv").write_text("video,frame,tip,x,y\ncase01,2,tip,16,36\ncase01,2,entry,1,1\n")
    (cohort_directory / "tips/case02.csv").write_text("scorer,a,a\nbodyparts,tip,tip\ncoords,x,y\nimg002.png,16,36\n")
    (cohort_directory / "tips/case03.xml").write_text(
        "<annotations><meta><original_size><width>640</width><height>480</height></original_size></meta>"
        '<track label="Tip"><points frame="2" outside="0" points="160,360"/></track></annotations>'
    )
    tips = load_cohort_tips(Cohort.open(cohort_directory), ["tip"])
    assert [keypoints[["time", "x", "y"]].to_numpy().tolist() for keypoints in tips.values()] == [
        [[0.5, 0.25, 0.75]]
    ] * 3


@pytest.mark.parametrize(
    ("name", "transform", "message"),
    [
        ("tips", lambda tips: tips.assign(x=tips.x * 3), "outside the frame"),
        ("tips", lambda tips: tips.assign(x=tips.x / 64, y=tips.y / 48), "between 0 and 1"),
        ("tips", lambda tips: tips.assign(time=tips.time * 25), "past its end"),
        ("tips", lambda tips: tips.assign(video="x" + tips.video), "names xcase01"),
        ("videos", lambda videos: videos.assign(skill="expert"), "are expert, and both classes"),
        ("videos", lambda videos: videos.assign(skill="expret"), "no known order"),
        ("videos", lambda videos: videos.drop(columns="skill"), "no skill labels"),
    ],
)
def test_invalid_tables_raise_before_training(name, transform, message, cohort_directory, settings):
    edit_csv(cohort_directory / f"{name}.csv", transform)
    with pytest.raises(InputError, match=message):
        SkillAssessor(**settings).fit(Cohort.open(cohort_directory))


def test_rating_rule_is_saved_and_must_match_skill_column(cohort_directory, settings, tmp_path):
    pd.DataFrame({"video": [f"case0{n}" for n in range(1, 9)], "Flow": [9, 2] * 4}).to_csv(
        cohort_directory / "ratings.csv", index=False
    )
    SkillAssessor(rating_threshold=6, **settings).fit(Cohort.open(cohort_directory)).save(tmp_path / "model")
    rule = SkillAssessor.load(tmp_path / "model").settings.rating_rule
    assert (rule.items, rule.threshold) == (("Flow",), 6)
    assert str(settings["backbone"].parent) not in json.dumps(json.loads((tmp_path / "model/config.json").read_text()))
    with pytest.raises(InputError, match="disagrees with the skill column on case02"):
        load_skill_labels(Cohort.open(cohort_directory), replace(rule, threshold=1))


def test_predict_scores_only_the_span(cohort_directory, settings):
    cohort = Cohort.open(cohort_directory)
    assessor = SkillAssessor(**settings).fit(cohort)
    assert assessor.predict(cohort.sources["case08"], span=(0.5, 1.1)).times.tolist() == [0.5, 0.75, 1]
    with pytest.raises(InputError, match="no sample between"):
        assessor.predict(cohort.sources["case08"], span=(100, 200))


def test_feature_cohort_supports_only_whole_video_model(settings, tmp_path):
    videos = pd.DataFrame(
        {"video": list("abcdef"), "skill": ["expert", "novice"] * 3, "surgeon": list("xxyyzz"), "fps": 2}
    )
    for index, name in enumerate(videos.video):
        np.save(tmp_path / f"{name}.npy", np.random.default_rng(index).random((10 + index, 3)))
    cohort = Cohort.from_tables(videos, folder=tmp_path)
    with pytest.raises(InputError, match="backbone has no effect"):
        SkillAssessor(epochs=1, backbone="never loaded").fit(cohort)
    SkillAssessor(epochs=1).fit(cohort).save(tmp_path / "model")
    assert SkillAssessor.load(tmp_path / "model").predict(tmp_path / "f.npy", fps=2).attention.shape == (15,)
    with pytest.raises(InputError, match="requires images"):
        SkillAssessor("baseline").fit(cohort)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("case01,87", "not a probability"),
        ("case01,", "not a probability"),
        ("case01,1\ncase01.mp4,0", "twice"),
        ("x,1", "names x"),
    ],
)
def test_invalid_score_table_raises(rows, message, cohort_directory, tmp_path):
    (tmp_path / "scores.csv").write_text(f"video,score\n{rows}\n")
    with pytest.raises(InputError, match=message):
        evaluate_skill(tmp_path / "scores.csv", cohort_directory)
