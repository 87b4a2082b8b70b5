"""Settings, estimators and commands that both tasks share, and custom models."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from surgnb import Cohort, InputError, PhaseRecognizer, SkillAssessor
from surgnb.learn.backbones import load_backbone
from surgnb.phase.comparison import compare

SURGNB = Path(sys.executable).with_name("surgnb")
CUSTOM_MODEL_SOURCE = """
from torch import nn
from surgnb.phase.temporal import TemporalModel, latest

class Recent(TemporalModel):
    def __init__(self, channels, phases):
        super().__init__()
        self.head = nn.Linear(channels, phases)

    def forward(self, features, state=None):
        past = features if state is None else latest(self, features, state, 2)
        means = nn.functional.pad(past, (0, 0, 1, 0)).unfold(1, 2, 1).mean(-1)
        return self.head(means[:, -features.shape[1] :])
"""


def define_model_class(source=CUSTOM_MODEL_SOURCE):
    exec(source, names := {"__name__": "script"})
    return names["Recent"]


def test_custom_class_train_save_load_stream_and_compare(feature_cohort, tmp_path):
    cohort, model_class = Cohort.open(feature_cohort()), define_model_class()
    PhaseRecognizer(model_class, learning_rate=0.03).fit(cohort).save(tmp_path / "model")
    with pytest.raises(InputError, match="custom class Recent"):
        PhaseRecognizer.load(tmp_path / "model")
    loaded, source = PhaseRecognizer.load(tmp_path / "model", model=model_class), cohort.sources["v3"]
    prediction = loaded.predict(source)
    assert (prediction.probabilities.argmax(1) == cohort.get_phase_indices("v3", prediction.times)).mean() > 0.85
    stream = loaded.stream()
    steps = [stream.step(row).probabilities for row in source.read_features(prediction.times)]
    np.testing.assert_allclose(steps, prediction.probabilities, atol=1e-5)
    runs = compare(cohort, tmp_path / "out", ["tecno", model_class], folds=1, epochs=2).runs
    assert runs.model.tolist() == pd.read_csv(tmp_path / "out/table2.csv").model.tolist() == ["tecno", "Recent"]


def test_modified_class_invalidates_cached_runs(feature_cohort, tmp_path, capsys):
    cohort = Cohort.open(feature_cohort())
    for source, reused in (
        (CUSTOM_MODEL_SOURCE, False),
        (CUSTOM_MODEL_SOURCE, True),
        (CUSTOM_MODEL_SOURCE.replace(".mean(-1)", ".amax(-1)"), False),
    ):
        compare(cohort, tmp_path / "out", [define_model_class(source)], folds=1, epochs=1)
        assert ("already done" in capsys.readouterr().err) == reused


def test_non_causal_class_is_rejected():
    with pytest.raises(InputError, match="sees the future"):
        PhaseRecognizer(define_model_class(CUSTOM_MODEL_SOURCE.replace("(0, 0, 1, 0)", "(0, 0, 0, 1)")))


def test_custom_class_on_command_line(surgnb, feature_cohort, tmp_path, monkeypatch):
    cohort, model_option = feature_cohort(), ["--model", "my_phase_models:Recent"]
    (tmp_path / "my_phase_models.py").write_text(CUSTOM_MODEL_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    assert surgnb("phase", "train", cohort, *model_option, "--epochs", 1, "--out", "model").status == 0
    assert "my_phase_models" not in (tmp_path / "model/config.json").read_text()
    assert surgnb("phase", "predict", "model", cohort, "--out", "out").refused("--model package.module:Recent")
    assert surgnb("phase", "predict", "model", cohort, *model_option, "--out", "out").status == 0
    assert (
        len(surgnb("phase", "stream", "model", cohort / "features/v3.npy", "--fps", 1, *model_option).out.splitlines())
        == 30
    )
    assert (
        "Recent"
        in surgnb(
            "phase",
            "compare",
            cohort,
            "--models",
            f"frame,{model_option[1]}",
            "--folds",
            1,
            "--epochs",
            1,
            "--out",
            "both",
        ).out
    )
    assert surgnb("phase", "train", cohort, "--model", "absent:Recent", "--out", "other").refused("cannot be imported")


@pytest.mark.parametrize("estimator", [PhaseRecognizer, SkillAssessor])
def test_each_backbone_type_works_for_both_tasks(estimator, operations, tiny_backbone, phase_model, tmp_path):
    def make_backbone():
        return nn.Sequential(nn.Conv2d(3, 4, 56, 56), nn.ReLU())

    recording = operations / "videos/case06.mp4"
    for index, backbone in enumerate([load_backbone(tiny_backbone), phase_model, make_backbone()]):
        trained = estimator(backbone=backbone, epochs=1).fit(operations)
        trained.save(tmp_path / str(index))
        loaded = estimator.load(tmp_path / str(index), **({"backbone": make_backbone()} if index == 2 else {}))
        assert repr(loaded.predict(recording)) == repr(trained.predict(recording))
        torch.testing.assert_close(
            loaded.model.extractor.backbone.state_dict(), trained.model.extractor.backbone.state_dict()
        )


@pytest.mark.parametrize(
    ("estimator", "settings", "message"),
    [
        (PhaseRecognizer, {"epoch": 3}, "no setting called 'epoch'"),
        (PhaseRecognizer, {"epochs": "3"}, "epochs must be of type int"),
        (PhaseRecognizer, {"finetune_epochs": 2}, "no effect on opera-plus without finetune"),
        (PhaseRecognizer, {"finetune_batch": 8}, "without finetune"),
        (PhaseRecognizer, {"model": nn.Linear}, "subclass of"),
        (SkillAssessor, {"model": "aggregation", "features": "spatial"}, "no effect on aggregation"),
        (SkillAssessor, {"dropout": -1}, "at least 0"),
    ],
)
def test_invalid_setting_is_rejected(estimator, settings, message):
    with pytest.raises(InputError, match=message):
        estimator(**settings)


def test_second_fit_resets_sampling_rate(feature_cohort):
    slow_cohort, default_cohort = feature_cohort(name="slow"), feature_cohort()
    (slow_cohort / "videos.csv").write_text((slow_cohort / "videos.csv").read_text().replace(",1,", ",1/2,"))
    recognizer = PhaseRecognizer("frame", epochs=1)
    assert [recognizer.fit(cohort).rate for cohort in (slow_cohort, default_cohort)] == [0.5, 1]


@pytest.mark.parametrize(("estimator", "task"), [(PhaseRecognizer, "phase"), (SkillAssessor, "skill")])
def test_fit_rejects_loaded_estimator(estimator, task, operations):
    with pytest.raises(InputError, match="would drop the loaded weights"):
        estimator.load(Path(__file__).with_name("format1") / task).fit(operations)


def test_training_calls_epoch_callback_and_plots_curves(operations, tiny_backbone, tmp_path):
    epochs = []
    recognizer = PhaseRecognizer("lstm", backbone=tiny_backbone, finetune=True, finetune_epochs=1, epochs=2)
    recognizer.fit(operations, on_epoch=epochs.append).save(tmp_path)
    history = PhaseRecognizer.load(tmp_path).model.history
    assert [epoch["loss"] for epoch in epochs] == [epoch["loss"] for stage in history.values() for epoch in stage]
    assert [len(stage) for stage in history.values()] == [1, 2] and "<img" in (tmp_path / "training.html").read_text(
        "utf-8"
    )


def test_commands_log_device_and_precision(surgnb, phase_model, operations, tiny_backbone, tmp_path):
    recording, training_options = operations / "videos/case06.mp4", ["--backbone", tiny_backbone, "--epochs", 1]
    for command in [
        ["extract", recording, "--backbone", tiny_backbone],
        ["phase", "train", operations, *training_options, "--out", tmp_path / "phase"],
        ["phase", "predict", phase_model, recording, "--out", tmp_path / "phases"],
        ["phase", "stream", phase_model, recording],
        [
            "phase",
            "compare",
            operations,
            *training_options,
            "--models",
            "frame",
            "--folds",
            1,
            "--out",
            tmp_path / "compared",
        ],
        ["skill", "train", operations, *training_options, "--out", tmp_path / "skill"],
        ["skill", "predict", tmp_path / "skill", recording, "--out", tmp_path / "scores"],
        [
            "analyze",
            recording,
            "--phase-model",
            phase_model,
            "--skill-model",
            tmp_path / "skill",
            "--step",
            "Suturing",
            "--out",
            tmp_path / "both",
        ],
    ]:
        outcome = surgnb(*command, "--device", "cpu", "--precision", "fp32")
        assert outcome.status == 0 and outcome.err.count("Computing on the CPU in float32") == 1, command


def test_cache_command_shows_and_clears_cache(surgnb, operations, tiny_backbone, empty_cache):
    surgnb("extract", operations, "--backbone", tiny_backbone)
    assert str(empty_cache) in surgnb("cache").out and list(empty_cache.rglob("*.npy"))
    assert subprocess.run([SURGNB, "cache", "--clear"]).returncode == 0
    assert surgnb("cache", "--clear").status == 0 and not list(empty_cache.rglob("*.npy"))


def test_zero_seed_count_is_rejected(surgnb, feature_cohort, tmp_path):
    assert surgnb("phase", "compare", feature_cohort(), "--seeds", "00", "--out", tmp_path / "out").refused("--seeds")


def test_unencodable_name_is_escaped_on_console(feature_cohort):
    process = subprocess.run(
        [SURGNB, "check", feature_cohort(phases=["Wstęp", "Cut"])],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert process.returncode == 0 and rb"Wst\u0119p" in process.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_non_utf8_file_name_does_not_abort_batch(surgnb, phase_model, operations, tmp_path):
    (tmp_path / "archive").mkdir()
    for index, name in enumerate([b"M\xfcller.mp4", b"plain.mp4"], start=5):
        shutil.copy(operations / f"videos/case0{index}.mp4", tmp_path / "archive" / os.fsdecode(name))
    assert surgnb("phase", "predict", phase_model, tmp_path / "archive", "--out", tmp_path / "out").status == 0
    assert len(pd.read_csv(tmp_path / "out/review.csv")) == 2


def test_reencoded_training_video_is_excluded_from_evaluation(surgnb, phase_model, operations, tmp_path):
    from surgnb import read_frames
    from surgnb.video.codec.encoder import write_video

    copy = shutil.copytree(operations, tmp_path / "copy")
    frames = [frame[::2, ::2].copy() for _, frame in read_frames(operations / "videos/case01.mp4", rate=2)]
    write_video(copy / "videos/case01.mp4", frames, 2)
    surgnb("phase", "predict", phase_model, copy, "--out", tmp_path / "out")
    shutil.copy(tmp_path / "out/phases.csv", tmp_path / "copied.csv")
    for predicted in tmp_path / "out", tmp_path / "copied.csv":
        scores = json.loads(surgnb("phase", "evaluate", predicted, copy / "phases.csv", "--json").out)
        assert list(scores["per_video"]) == Cohort.open(copy).videos.query("split == 'test'").index.tolist()


def test_batch_table_flags_training_videos(phase_model, operations, tmp_path):
    videos = [operations / "videos" / name for name in ("case01.mp4", "case06.mp4")]
    table = PhaseRecognizer.load(phase_model).predict_batch(videos, tmp_path, images=False)
    assert table.set_index("video").trained_on.to_dict() == {"case01": "yes", "case06": "no"}
