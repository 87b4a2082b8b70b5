"""An argument that is invalid, or that would have no effect, is an error that names it."""

import errno
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from surgnb import InputError, PhaseRecognizer, SkillAssessor
from surgnb.core.cache import compute_digest, get_cached_array
from surgnb.core.files import write_text
from surgnb.learn.augmentation import augment_clip
from surgnb.learn.backbones import load_backbone

FORMAT_1 = Path(__file__).with_name("format1")


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("mtrcnet", {"cells": True}),
        ("mtrcnet", {"finetune_learning_rate": 1e-3}),
        ("mtrcnet", {"refit": True}),
        ("opera-plus", {"plateau": 3}),
        ("opera-plus-noreg", {"plateau": 3}),
        ("tecno", {"out_of_fold": True}),
        ("tecno", {"fair_attention": True}),
        ("lstm", {"usual_epochs": 3, "epochs": 2}),
        ("lstm", {"least_steps": 3, "epochs": 2}),
    ],
)
def test_setting_without_effect_is_rejected(model, settings):
    with pytest.raises(InputError, match=f"{next(iter(settings))} has no effect"):
        PhaseRecognizer(model, **settings)


@pytest.mark.parametrize("settings", [{"average": 1}, {"average": 2.5}, {"seed": 2**64}])
def test_setting_above_its_range_is_rejected(settings):
    with pytest.raises(InputError, match=f"{next(iter(settings))} must be below"):
        PhaseRecognizer(**settings)


def test_spatial_heads_on_features_are_rejected(feature_cohort):
    with pytest.raises(InputError, match="Leave out --cells"):
        PhaseRecognizer("tecno", cells=True, epochs=1).fit(feature_cohort())


@pytest.mark.parametrize(
    ("estimator", "directory", "settings"),
    [(PhaseRecognizer, "phase", {"picture_age": 0}), (SkillAssessor, "skill", {"epochs": 3})],
)
def test_load_rejects_settings(estimator, directory, settings):
    with pytest.raises(InputError, match=f"does not accept {next(iter(settings))}"):
        estimator.load(FORMAT_1 / directory, **settings)


def test_deeply_nested_model_config_is_an_input_error(tmp_path):
    (tmp_path / "config.json").write_text("[" * 1_000_000)
    with pytest.raises(InputError, match=r"config\.json: cannot be read"):
        PhaseRecognizer.load(tmp_path)


def test_augmentation_without_its_extra_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "albumentations", None)
    with pytest.raises(InputError, match=r'--augment.*pip install "\.\[augment\]"'):
        augment_clip(np.zeros((1, 8, 8, 3), np.uint8), np.zeros((1, 1, 2)), seed=0)


def test_hub_names_accept_a_revision(tmp_path, monkeypatch, tiny_backbone):
    for repository, directory in {"backbone": tiny_backbone, "phases": FORMAT_1 / "phase"}.items():
        repository_directory = tmp_path / f"models--owner--{repository}"
        shutil.copytree(directory, repository_directory / "snapshots" / ("a" * 40))
        write_text(repository_directory / "refs/v1", "a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load_backbone("hf-hub:owner/backbone@v1").hash_weights() == load_backbone(tiny_backbone).hash_weights()
    assert repr(PhaseRecognizer.load("hf-hub:owner/phases@v1")) == repr(PhaseRecognizer.load(FORMAT_1 / "phase"))
    with pytest.raises(InputError, match="could not get its weights"):
        PhaseRecognizer.load("hf-hub:owner/phases@v2")


def test_full_disk_error_names_the_destination(tmp_path, empty_cache, monkeypatch):
    def fail_to_write(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fail_to_write)
    with pytest.raises(OSError, match="No space left") as raised:
        write_text(tmp_path / "phases.csv", "video\n")
    assert raised.value.filename == str(tmp_path / "phases.csv")
    with pytest.raises(OSError, match="No space left") as raised:
        get_cached_array("features", compute_digest("entry"), 1, fail_to_write)
    assert Path(raised.value.filename).parent == empty_cache / "features"
