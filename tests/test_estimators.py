"""The estimators follow scikit-learn's conventions, and accept arrays."""

import inspect
import pickle
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.utils.validation import check_is_fitted
from torch import nn

from surgnb import Cohort, InputError, PhaseRecognizer, SkillAssessor, read_frames
from surgnb.phase.temporal import TemporalModel
from surgnb.workflow.settings import get_setting_fields

FORMAT_1, FORMAT_2 = (Path(__file__).with_name(name) for name in ("format1", "format2"))
RECORDING = FORMAT_2 / "cohort/videos/case12.mp4"
STORED_MODELS = [
    (PhaseRecognizer, FORMAT_1 / "phase"),
    (SkillAssessor, FORMAT_1 / "skill"),
    (PhaseRecognizer, FORMAT_2 / "phase"),
    (SkillAssessor, FORMAT_2 / "skill"),
    (SkillAssessor, FORMAT_2 / "motion"),
]
for_each_estimator = pytest.mark.parametrize("estimator_class", [PhaseRecognizer, SkillAssessor])


class LinearModel(TemporalModel):
    def __init__(self, channels, phases):
        super().__init__()
        self.head = nn.Linear(channels, phases)

    def forward(self, features, state=None):
        return self.head(features)


def predict_scores(estimator, source, **options):
    """Return the phase probabilities or the skill score of `source`."""
    prediction = estimator.predict(source, **options)
    return prediction.probabilities if isinstance(estimator, PhaseRecognizer) else prediction.score


@pytest.fixture
def skill_cohort(tmp_path):
    """Return a cohort of noisy features whose mean depends on skill. Its last 8 videos are the test split."""
    rng, names = np.random.default_rng(0), [f"v{index}" for index in range(20)]
    for index, name in enumerate(names):
        np.save(tmp_path / f"{name}.npy", rng.normal(index % 2, 1, (6, 2)))
    videos = {"video": names, "fps": 1, "skill": ["novice", "expert"] * 10, "split": [""] * 12 + ["test"] * 8}
    return Cohort.from_tables(pd.DataFrame(videos), folder=tmp_path)


@for_each_estimator
def test_constructor_parameters_match_setting_fields(estimator_class):
    setting_fields = get_setting_fields(estimator_class.settings_class)
    *parameters, variadic = inspect.signature(estimator_class).parameters.values()
    expected_defaults = dict.fromkeys(setting_fields) | {"device": "auto", "precision": "auto"}
    assert {parameter.name: parameter.default for parameter in parameters} == expected_defaults
    assert estimator_class().get_params() == expected_defaults and variadic.kind == variadic.VAR_KEYWORD
    for name, field in setting_fields.items():
        assert f"{name}: {field.metadata['help']}" in estimator_class.__doc__


@for_each_estimator
def test_set_params_updates_settings_and_repr(estimator_class):
    estimator = estimator_class(epochs=3, device="cpu")
    assert estimator.set_params(seed=0, rate=0.5) is estimator
    assert (estimator.settings.epochs, estimator.settings.rate, estimator.get_params()["rate"]) == (3, "1/2", 0.5)
    assert repr(estimator) == f"{estimator_class.__name__}(rate=0.5, epochs=3, seed=0, device='cpu')"
    assert repr(estimator_class()) == f"{estimator_class.__name__}()"


@for_each_estimator
@pytest.mark.parametrize("invalid", [{"epoch": 3}, {"epochs": 0}, {"device": "abacus"}])
def test_invalid_parameter_is_rejected_without_side_effects(estimator_class, invalid):
    with pytest.raises(InputError):
        estimator_class(**invalid)
    estimator = estimator_class(epochs=3)
    with pytest.raises(InputError):
        estimator.set_params(seed=7, **invalid)
    assert estimator.get_params() == estimator_class(epochs=3).get_params() and estimator.settings.seed == 0


def test_clone_is_unfitted_and_trains_the_same_model(feature_cohort):
    cohort = feature_cohort()
    recognizer = PhaseRecognizer("lstm", epochs=2).fit(cohort)
    check_is_fitted(recognizer)
    with pytest.raises(NotFittedError):
        check_is_fitted(cloned := clone(recognizer))
    assert cloned.get_params() == recognizer.get_params()
    torch.testing.assert_close(cloned.fit(cohort).model.network.state_dict(), recognizer.model.network.state_dict())


def test_clone_of_loaded_estimator_has_its_training_settings(skill_cohort, tmp_path):
    SkillAssessor(width=4, epochs=2, standardize=False).fit(skill_cohort).save(tmp_path / "model")
    loaded = SkillAssessor.load(tmp_path / "model")
    with pytest.raises(InputError, match="keeps its training settings"):
        loaded.set_params(epochs=1)
    assert clone(loaded).fit(skill_cohort).model.settings == loaded.settings


@pytest.mark.parametrize(("estimator_class", "model_directory"), STORED_MODELS)
def test_loaded_estimator_can_be_pickled_and_cloned(estimator_class, model_directory):
    loaded = estimator_class.load(model_directory, device="cpu", precision="fp32")
    expected = predict_scores(loaded, RECORDING)
    restored = pickle.loads(pickle.dumps(loaded))
    np.testing.assert_array_equal(predict_scores(restored, RECORDING), expected)
    assert (repr(restored), restored.settings, restored.model.home) == (
        repr(loaded),
        loaded.settings,
        loaded.model.home,
    )
    assert clone(restored).settings.model == loaded.settings.model


@pytest.mark.parametrize(("estimator_class", "model"), [(PhaseRecognizer, LinearModel), (SkillAssessor, None)])
def test_fitted_estimator_with_custom_modules_can_be_pickled(estimator_class, model, operations):
    estimator = estimator_class(model, backbone=nn.Sequential(nn.Conv2d(3, 4, 56, 56), nn.ReLU()), epochs=1)
    assert repr(pickle.loads(pickle.dumps(estimator))) == repr(estimator) and "backbone=Sequential(...)" in repr(
        estimator
    )
    expected = predict_scores(estimator.fit(operations), RECORDING)
    restored = pickle.loads(pickle.dumps(estimator.set_params(epochs=2)))
    np.testing.assert_array_equal(predict_scores(restored, RECORDING), expected)
    assert (restored.settings.epochs, restored.model.settings.epochs) == (2, 1)


def test_phase_score_is_accuracy_on_held_out_videos(feature_cohort):
    directory = feature_cohort()
    recognizer = PhaseRecognizer("frame", learning_rate=0.03).fit(directory)
    prediction = recognizer.predict(directory / "features/v3.npy", fps=1)
    predicted = prediction.probabilities.argmax(1)
    assert recognizer.score(directory) == pytest.approx(np.mean(predicted == np.arange(30) // 10))
    labels = directory / "phases.csv"
    labels.write_text(labels.read_text().replace("v3,Close", "v3,Drain"))
    assert recognizer.score(directory) == pytest.approx(np.sum(predicted[:20] == np.arange(20) // 10) / 30)
    with pytest.raises(InputError, match="no labelled video that did not train"):
        recognizer.score(Cohort.open(directory, only=["v0", "v1"]))


def test_skill_score_is_auc_on_held_out_videos(skill_cohort):
    assessor = SkillAssessor(width=4, epochs=2).fit(skill_cohort)
    scores = [assessor.predict(skill_cohort.sources[f"v{index}"]).score for index in range(12, 20)]
    assert assessor.score(skill_cohort) == pytest.approx(roc_auc_score([0, 1] * 4, scores))


@pytest.mark.parametrize("settings", [{"model": "motion"}, {"step": "Suturing", "width": 4, "epochs": 1, "rate": 1}])
def test_skill_score_with_tips_or_a_step(settings, tiny_backbone, operations, tmp_path):
    from surgnb.synthetic.cohort import write_cohort

    backbone = {"backbone": tiny_backbone} if "step" in settings else {}
    assessor = SkillAssessor(**settings, **backbone).fit(operations)
    assert 0 <= assessor.score(write_cohort(tmp_path / "other", 4, length=20, size=(64, 48), site="hard")) <= 1


@pytest.mark.parametrize(("estimator_class", "task"), [(PhaseRecognizer, "phase"), (SkillAssessor, "skill")])
def test_frame_array_gives_the_predictions_of_its_recording(estimator_class, task):
    estimator = estimator_class.load(FORMAT_1 / task, device="cpu", precision="fp32")
    frames = np.stack([frame for _, frame in read_frames(RECORDING, rate=estimator.rate)])
    expected = predict_scores(estimator, RECORDING)
    for array in frames, torch.from_numpy(frames):
        np.testing.assert_allclose(predict_scores(estimator, array, fps=estimator.rate), expected, atol=1e-4)
    assert estimator.predict(frames, fps=estimator.rate)._repr_png_().startswith(b"\x89PNG")


def test_frames_of_a_training_video_are_recognized(phase_model, operations):
    recognizer = PhaseRecognizer.load(phase_model)
    for name, is_seen in ("case01", True), ("case06", False):
        frames = np.stack([frame for _, frame in read_frames(operations / f"videos/{name}.mp4", rate=2)])
        assert recognizer.predict(frames, fps=2).seen_in_training == is_seen


def test_feature_array_gives_the_predictions_of_its_file(feature_cohort, skill_cohort):
    phase_cohort = Cohort.open(feature_cohort())
    for estimator, cohort in (
        (PhaseRecognizer("lstm", epochs=1), phase_cohort),
        (SkillAssessor(width=4, epochs=1), skill_cohort),
    ):
        source = cohort.sources["v0"]
        features = np.asfortranarray(np.load(source.path))
        expected = predict_scores(estimator.fit(cohort), source)
        np.testing.assert_array_equal(predict_scores(estimator, features, fps=1), expected)
        assert estimator.predict(features, fps=1).seen_in_training


@pytest.mark.parametrize(("estimator_class", "model_directory"), STORED_MODELS[2:])
@pytest.mark.parametrize(
    ("array", "fps", "message"),
    [
        (np.zeros((5, 3, 48, 48), np.uint8), 1, r"not uint8 with shape \(5, 3, 48, 48\)"),
        (np.zeros((5, 48, 48, 3)), 1, "not float64"),
        (np.zeros((0, 4)), 1, "non-empty"),
        (np.zeros((5, 48, 48, 3), np.uint8), None, "fps is required"),
        (np.zeros((50, 4)), 10, "array-"),  # none of these models accepts features
    ],
)
def test_invalid_array_is_rejected(estimator_class, model_directory, array, fps, message):
    with pytest.raises(InputError, match=message):
        estimator_class.load(model_directory).predict(array, fps=fps)


def test_version_and_estimators_do_not_import_sklearn():
    script = "import sys, surgnb; surgnb.PhaseRecognizer(), surgnb.SkillAssessor(); print(surgnb.__version__, 'sklearn' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [version("surgnb"), "False"]
