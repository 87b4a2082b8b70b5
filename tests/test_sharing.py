"""Sharing a model: its model card, and loading it from the Hugging Face Hub."""

import shutil

import numpy as np
import pytest

from surgnb import InputError, PhaseRecognizer


def test_model_card_has_summary_and_no_video_name(phase_model):
    card = (phase_model / "README.md").read_text(encoding="utf-8")
    assert all(f"    {line}\n" in card for line in repr(PhaseRecognizer.load(phase_model)).splitlines())
    assert "surgnb phase predict" in card and "case0" not in card


def test_edited_model_card_is_not_replaced(phase_model, tmp_path):
    card = shutil.copytree(phase_model, tmp_path / "model") / "README.md"
    card.write_bytes(edited := card.read_bytes().replace(b"## Use", b"Trained in Leeds.\n\n## Use"))
    PhaseRecognizer.load(phase_model).save(card.parent, force=True)
    assert card.read_bytes() == edited


def test_unmodified_model_card_is_replaced(phase_model, feature_cohort, tmp_path):
    directory = shutil.copytree(phase_model, tmp_path / "model")
    for model in "frame", "lstm":
        PhaseRecognizer(model, epochs=1).fit(feature_cohort(name=model)).save(directory, force=True)
        assert f"{model} on features" in (directory / "README.md").read_text(encoding="utf-8")


def test_load_from_hub(surgnb, phase_model, operations, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--leeds--phases", "a" * 40
    shutil.copytree(phase_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    video = operations / "videos/case06.mp4"
    from_hub, from_directory = (
        PhaseRecognizer.load(name).predict(video) for name in ("hf-hub:leeds/phases", phase_model)
    )
    np.testing.assert_array_equal(from_hub.probabilities, from_directory.probabilities)
    assert surgnb("phase", "predict", "hf-hub:leeds/phases", video, "--out", tmp_path / "out").status == 0
    with pytest.raises(InputError, match="hf-hub:leeds/other: could not get its weights"):
        PhaseRecognizer.load("hf-hub:leeds/other")
