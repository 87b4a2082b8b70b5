"""The adaptation method that `--target` selects without `--adapt`. All cohorts are synthetic."""

import numpy as np
import pandas as pd
import pytest
import torch

from surgnb import Cohort, PhaseRecognizer, SkillAssessor
from surgnb.cohort.splits import TARGET_PREFIX
from surgnb.learn.features import FeatureExtractor
from surgnb.learn.group_drsl import ADAPTATION_METHODS, NO_ADAPTATION
from surgnb.synthetic.cohort import write_cohort
from surgnb.workflow.adaptation import (
    ProxyProblem,
    compute_pairwise_concordance,
    describe_adaptation,
    select_adaptation,
)

SMALL_MODEL = {"width": 4, "epochs": 6, "learning_rate": 0.03}


@pytest.fixture
def make_site(tmp_path):
    """Return a factory of feature cohorts with mean `shift` for novices and `shift + sign` for experts."""

    def make_cohort(name, count, sign=(3, 0), shift=(0, 0), **columns):
        directory, rng = tmp_path / name, np.random.default_rng(list(name.encode()))
        directory.mkdir()
        expert = np.arange(count) % 2
        for index in range(count):
            np.save(directory / f"v{index}.npy", expert[index] * np.array(sign) + rng.normal(shift, 1, (6, 2)))
        table = {"video": [f"v{index}" for index in range(count)], "skill": np.where(expert, "expert", "novice")}
        return Cohort.from_tables(pd.DataFrame(table).assign(fps=1, **columns), folder=directory)

    return make_cohort


def predict_scores(assessor, cohort):
    return np.array([assessor.predict(source).score for source in cohort.sources.values()])


def test_no_adaptation_is_selected_for_similar_target(make_site):
    source, target, epochs = make_site("old", 12), make_site("new", 6), []
    assessor = SkillAssessor(**SMALL_MODEL).fit(source, target, on_epoch=epochs.append)
    assert assessor.model.adaptation["chosen"] == NO_ADAPTATION and assessor.model.settings.adapt is None
    unadapted = SkillAssessor(**SMALL_MODEL).fit(source)
    torch.testing.assert_close(
        assessor.model.network.state_dict(), unadapted.model.network.state_dict(), rtol=0, atol=0
    )
    assert len(epochs) == SMALL_MODEL["epochs"] and all(map(assessor.model.has_seen, target.sources.values()))


def test_adaptation_is_selected_and_saved_for_shifted_target(make_site, tmp_path):
    SkillAssessor(**SMALL_MODEL).fit(make_site("old", 12), make_site("new", 10, (-3, 6), (3, -3))).save(
        tmp_path / "model"
    )
    loaded = SkillAssessor.load(tmp_path / "model")
    selection, actual = loaded.model.adaptation, predict_scores(loaded, make_site("later", 8, (-3, 6), (3, -3)))
    assert selection["chosen"] == loaded.settings.adapt and list(selection["scores"]) == [
        NO_ADAPTATION,
        *ADAPTATION_METHODS,
    ]
    assert f"Chose {loaded.settings.adapt} by cross-validation on the target's 10 videos" in repr(loaded)
    assert loaded.settings.keep_last and "score" not in loaded.model.history["whole video"][-1]
    assert actual[1::2].min() > actual[::2].max()


@pytest.mark.parametrize("adapt", [None, "vanilla"])
def test_saved_model_is_calibrated_at_a_shifted_target(make_site, tmp_path, adapt):
    settings = SMALL_MODEL | {"adapt": adapt}
    SkillAssessor(**settings).fit(make_site("old", 40), make_site("new", 12, shift=(3, 0))).save(tmp_path / "model")
    actual = predict_scores(SkillAssessor.load(tmp_path / "model"), make_site("later", 40, shift=(3, 0)))
    assert actual.mean() == pytest.approx(0.5, abs=0.1)
    assert np.mean((actual - np.arange(40) % 2) ** 2) < 0.2  # the Brier score, which is 0.25 for always 0.5


def test_adapted_model_is_uncertain_without_target_signal(make_site):
    assessor = SkillAssessor(adapt="vanilla", **SMALL_MODEL).fit(
        make_site("old", 40), make_site("new", 16, (0, 0), (1.5, 0))
    )
    assert np.abs(predict_scores(assessor, make_site("later", 40, (0, 0), (1.5, 0))) - 0.5).mean() < 0.1


def test_graded_scores_are_calibrated_to_the_targets_range(make_site):
    source, target = make_site("old", 12, total=[10, 20] * 6), make_site("new", 8, total=[20, 30] * 4)
    actual = predict_scores(SkillAssessor(outcome="total", **SMALL_MODEL).fit(source, target), make_site("later", 10))
    assert np.abs(actual - [20, 30] * 5).mean() < 2


def test_target_test_split_is_excluded_from_selection(make_site):
    target = make_site("new", 8, split=[""] * 6 + ["test"] * 2)
    model = SkillAssessor(**SMALL_MODEL).fit(make_site("old", 12), target).model
    assert model.adaptation["videos"] == 6 and not model.has_seen(target.sources["v7"])


@pytest.mark.parametrize(
    ("overrides", "method"), [({"adapt": "group-drsl"}, "group-drsl"), ({"preset": "paper"}, "weighted-group-drsl")]
)
def test_explicit_method_and_paper_preset_skip_selection(make_site, overrides, method):
    model = SkillAssessor(width=4, epochs=1, **overrides).fit(make_site("old", 6), make_site("new", 4)).model
    assert model.settings.adapt == method and not model.adaptation


@pytest.mark.parametrize("count", [1, 3])
def test_single_class_target_falls_back_to_vanilla(make_site, count):
    model = SkillAssessor(width=4, epochs=1).fit(make_site("old", 6), make_site("new", count, skill="novice")).model
    assert model.settings.adapt == "vanilla" and "untested" in repr(model)
    assert "not calibrated at the target" in model.verdict


def test_selection_supports_graded_outcome(make_site):
    source, target = make_site("old", 12, total=[10, 20, 11, 22] * 3), make_site("new", 4, total=[9, 25, 9, 25])
    selection = SkillAssessor(outcome="total", **SMALL_MODEL).fit(source, target).model.adaptation
    assert selection["chosen"] == NO_ADAPTATION and selection["scores"][NO_ADAPTATION] == 1


def test_new_target_phase_forces_adaptation(feature_cohort):
    source = feature_cohort()
    target = feature_cohort([""] * 3, name="target")
    for path in target.glob("features/*.npy"):
        np.save(path, 1.1 * np.load(path) + np.random.default_rng(1).normal(0, 0.05, (30, 3)))
    assert PhaseRecognizer("frame", epochs=1).fit(source, target).model.adaptation["chosen"] == NO_ADAPTATION
    (target / "phases.csv").write_text((target / "phases.csv").read_text().replace("Close", "Drain"))
    model = PhaseRecognizer("frame", epochs=1).fit(source, target).model
    assert "Drain" in model.phase_names and NO_ADAPTATION not in model.adaptation["scores"]


@pytest.fixture(scope="module")
def site_directories(tmp_path_factory):
    """Return a source cohort without tips, and a target cohort with them."""
    root, options = tmp_path_factory.mktemp("clinics"), {"length": 10, "size": (64, 48)}
    directories = write_cohort(root / "first", 6, **options), write_cohort(root / "hard", 6, site="hard", **options)
    (directories[0] / "tips.csv").unlink()
    return directories


@pytest.mark.parametrize("model", ["aggregation", "motion"])
def test_target_only_tips_force_adaptation(site_directories, tiny_backbone, model):
    options = {"backbone": tiny_backbone, "width": 4, "epochs": 1, "rate": 1} if model == "aggregation" else {}
    assert list(SkillAssessor(model, **options).fit(*site_directories).model.adaptation["scores"]) == list(
        ADAPTATION_METHODS
    )


def test_selection_embeds_each_image_once(site_directories, tiny_backbone, empty_cache, monkeypatch):
    embedded, embed = [], FeatureExtractor.embed_images
    monkeypatch.setattr(
        FeatureExtractor,
        "embed_images",
        lambda self, images: embedded.extend(map(bytes, images)) or embed(self, images),
    )
    SkillAssessor("no-spatial", backbone=tiny_backbone, width=4, epochs=1, rate=1).fit(*site_directories)
    assert len(embedded) == len(set(embedded)) > 0


def test_phase_selection_from_frames(site_directories, tiny_backbone):
    model = PhaseRecognizer("frame", backbone=tiny_backbone, epochs=1).fit(*site_directories).model
    assert list(model.adaptation["scores"]) == [NO_ADAPTATION, *ADAPTATION_METHODS]


def test_chance_level_selection_is_reported():
    names = [f"v{index}" for index in range(8)] + [f"{TARGET_PREFIX}v{index}" for index in range(4)]
    truth = {name: np.array([[index % 2.0]]) for index, name in enumerate(names)}
    videos = pd.DataFrame({"site": ["home"] * 8 + ["away"] * 4, "surgeon": ""}, names)
    for shift, failed in (1, True), (0, False):
        inputs = {name: abs(rows - shift * name.startswith(TARGET_PREFIX)) for name, rows in truth.items()}
        selection = select_adaptation(
            ProxyProblem(inputs, truth, compute_pairwise_concordance, "AUC", [], chance=0.5), videos, ["vanilla"]
        )
        assert ("do not trust" in describe_adaptation(selection)) == failed
