"""Models that a release saved must load and predict the same in every later version. Never regenerate them.

Version 0.1.0 wrote format1/ and version 0.2.0 wrote format2/, from synthetic cohorts and a tiny backbone of random weights.
Each expected.json contains that version's predictions for the recording beside it.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from surgnb import PhaseRecognizer, SkillAssessor
from surgnb.phase.attention import compute_uniform_attention

FORMAT_1 = Path(__file__).with_name("format1")
FORMAT_1_EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


def test_format_1_phase_model():
    recognizer = PhaseRecognizer.load(FORMAT_1 / "phase", device="cpu", precision="fp32")
    for name, hindsight in ("online", False), ("hindsight", True):
        prediction = recognizer.predict(FORMAT_1 / "case.mp4", hindsight=hindsight)
        np.testing.assert_allclose(prediction.probabilities, FORMAT_1_EXPECTED[name], atol=2e-3)
    np.testing.assert_allclose(prediction.attention, FORMAT_1_EXPECTED["attention"], atol=5e-3)
    assert prediction.phase_names == FORMAT_1_EXPECTED["phases"]


def test_format_1_skill_model():
    prediction = SkillAssessor.load(FORMAT_1 / "skill", device="cpu", precision="fp32").predict(FORMAT_1 / "case.mp4")
    assert prediction.score == pytest.approx(FORMAT_1_EXPECTED["score"], abs=1e-3)
    np.testing.assert_allclose(prediction.spatial[0], FORMAT_1_EXPECTED["first map"], atol=1e-3)


@pytest.mark.parametrize(("estimator", "task"), [(PhaseRecognizer, "phase"), (SkillAssessor, "skill")])
def test_format_1_model_round_trip(estimator, task, tmp_path):
    old = estimator.load(FORMAT_1 / task)
    old.save(tmp_path)
    new = estimator.load(tmp_path)
    assert (new.settings, new.model.history, repr(new)) == (old.settings, old.model.history, repr(old))
    assert new.model.fingerprints == json.loads((FORMAT_1 / task / "config.json").read_text())["fingerprints"]
    torch.testing.assert_close(new.model.network.state_dict(), old.model.network.state_dict(), atol=0, rtol=0)


def test_format_1_paper_preset_keeps_uncorrected_attention(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "phase", tmp_path / "model")
    (directory / "config.json").write_text(
        (directory / "config.json").read_text().replace('"preset": null', '"preset": "paper"')
    )
    attention = PhaseRecognizer.load(directory, device="cpu", precision="fp32").predict(FORMAT_1 / "case.mp4").attention
    np.testing.assert_allclose(
        attention / compute_uniform_attention(len(attention)).numpy(), FORMAT_1_EXPECTED["attention"], atol=5e-3
    )


FORMAT_2 = Path(__file__).with_name("format2")
FORMAT_2_EXPECTED = json.loads((FORMAT_2 / "expected.json").read_text())
FORMAT_2_RECORDING = FORMAT_2 / "cohort/videos/case12.mp4"


@pytest.fixture(params=["as stored", "saved again"])
def load_format_2(request, tmp_path):
    def load_estimator(estimator, name):
        loaded = estimator.load(FORMAT_2 / name, device="cpu", precision="fp32")
        if request.param == "as stored":
            return loaded
        loaded.save(tmp_path)
        return estimator.load(tmp_path, device="cpu", precision="fp32")

    return load_estimator


def test_format_2_opera_plus_with_spatial_heads(load_format_2):
    recognizer = load_format_2(PhaseRecognizer, "phase")
    online, offline = (recognizer.predict(FORMAT_2_RECORDING, hindsight=hindsight) for hindsight in (False, True))
    assert online.phase_names == FORMAT_2_EXPECTED["phase_names"] and list(online.tools) == ["Hook", "Clipper"]
    np.testing.assert_allclose(online.probabilities, FORMAT_2_EXPECTED["online"], atol=2e-3)
    np.testing.assert_allclose(offline.probabilities, FORMAT_2_EXPECTED["offline"], atol=2e-3)
    np.testing.assert_allclose(online.attention, FORMAT_2_EXPECTED["attention"], atol=5e-3)
    np.testing.assert_allclose(online.tools, FORMAT_2_EXPECTED["tools"], atol=2e-3)


def test_format_2_skill_network(load_format_2):
    prediction = load_format_2(SkillAssessor, "skill").predict(FORMAT_2_RECORDING)
    assert prediction.score == pytest.approx(FORMAT_2_EXPECTED["skill_score"], abs=1e-3)
    np.testing.assert_allclose(prediction.spatial[0], FORMAT_2_EXPECTED["skill_spatial_attention"], atol=1e-3)


def test_format_2_motion_model(load_format_2):
    prediction = load_format_2(SkillAssessor, "motion").predict(FORMAT_2_RECORDING)
    assert prediction.score == pytest.approx(FORMAT_2_EXPECTED["motion_score"], abs=1e-5)
