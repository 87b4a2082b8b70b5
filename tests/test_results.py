"""Results directories: overlay videos, `--no-images`, and rich display in notebooks."""

import shutil

import numpy as np
import pytest
from numbered_videos import number_of, write

from surgnb import Cohort, InputError, PhaseRecognizer, SkillAssessor, read_frames
from surgnb.phase.evaluation import evaluate
from surgnb.report.overlay import BAR_COLORS
from surgnb.skill.evaluation import evaluate_skill
from surgnb.skill.inference.prediction import SkillPrediction
from surgnb.synthetic.scene import RATED_STEP
from surgnb.video.sources import open_source


@pytest.fixture(scope="module")
def skill_model(operations, tiny_backbone, tmp_path_factory):
    directory = tmp_path_factory.mktemp("skill-model")
    SkillAssessor(backbone=tiny_backbone, epochs=1, width=4).fit(operations).save(directory)
    return directory


def test_overlay_aligns_attention_with_samples(tmp_path):
    source = open_source(write(tmp_path / "a.mp4", range(250), size=(480, 720)))
    times, spatial = source.get_sample_times(2)[4:12], np.full((8, 2, 4), 1e-6)
    spatial[range(8), 1, np.arange(8) % 4] = 1
    SkillPrediction(0.5, times, np.eye(8)[2], spatial, source).save_video(tmp_path / "drawn.mp4")
    frames = [frame.astype(int) for _, frame in read_frames(tmp_path / "drawn.mp4", rate=2)]
    assert [number_of(frame[:480]) for frame in frames] == [50, 62, 75, 87, 100, 112, 125, 137]
    for index, frame in enumerate(frames):
        assert frame[400, 90::180, 1].argmax() == index % 4  # the heat map
        assert frame[-5, :, 0].argmax() // 90 == index  # the marker
        assert set(np.flatnonzero(np.abs(frame[490] - BAR_COLORS).sum(1) < 25) // 90) == {2}  # the one bar
    assert b"PATIENT-NAME" not in (tmp_path / "drawn.mp4").read_bytes()


def test_overlay_does_not_overwrite_recording(surgnb, skill_model, operations, tmp_path):
    (tmp_path / "attention").mkdir()
    recording = shutil.copy(operations / "videos/case06.mp4", tmp_path / "attention/case06.mp4")
    before = recording.read_bytes()
    assert surgnb("skill", "predict", skill_model, recording, "--out", tmp_path, "--video", "--force").refused(
        "not written by surgnb"
    )
    with pytest.raises(InputError, match="not the recording's own"):
        SkillAssessor.load(skill_model).predict(recording).save_video(recording)
    assert recording.read_bytes() == before


@pytest.mark.parametrize("command", ["predict", "analyze"])
def test_no_images_removes_frames_of_previous_run(surgnb, command, skill_model, phase_model, operations, tmp_path):
    models = ["--phase-model", phase_model, "--skill-model", skill_model, "--step", RATED_STEP]
    run = [
        *(["skill", "predict", skill_model] if command == "predict" else ["analyze", *models]),
        operations,
        "--out",
        tmp_path,
    ]
    assert surgnb(*run, "--video").status == 0 and list(tmp_path.glob("attention/*.mp4"))
    assert surgnb(*run, "--video", "--no-images").refused("Leave one out")
    assert surgnb(*run, "--no-images").status == 0 and not list(tmp_path.rglob("*.mp4"))
    assert len(list(tmp_path.glob("*.html"))) == 7 and not [
        path for path in tmp_path.glob("*.html") if any(part in path.read_text() for part in ("<img", "<video", ".mp4"))
    ]


def test_cohorts_predictions_and_scores_have_rich_repr(
    surgnb, skill_model, phase_model, operations, feature_cohort, tmp_path
):
    surgnb("phase", "predict", phase_model, operations, "--split", "test", "--out", tmp_path / "phases")
    surgnb("skill", "predict", skill_model, operations, "--split", "test", "--out", tmp_path / "skill")
    (unlabelled := feature_cohort()).joinpath("phases.csv").unlink()
    scores = evaluate(tmp_path / "phases", operations), evaluate_skill(tmp_path / "skill", operations)
    for displayable in Cohort.open(operations), Cohort.open(unlabelled), *scores:
        assert '<img src="data:image/png' in displayable._repr_html_()
    for model in PhaseRecognizer.load(phase_model), SkillAssessor.load(skill_model):
        assert model.predict(operations / "videos/case06.mp4")._repr_png_().startswith(b"\x89PNG")


def test_phase_and_skill_results_need_separate_directories(surgnb, skill_model, phase_model, operations, tmp_path):
    phases, skills = (
        [task, "predict", model, operations / "videos/case06.mp4", "--out", tmp_path]
        for task, model in [("phase", phase_model), ("skill", skill_model)]
    )
    assert surgnb(*skills).status == 0 and surgnb(*phases).refused("another command's results")
    assert surgnb(*phases, "--force").status == 0 and not (tmp_path / "scores.csv").exists()
    assert surgnb(*skills).refused("another command's results")
    (tmp_path / "phases.csv").write_text("corrected by hand")
    assert surgnb(*skills, "--force").status == 0
    assert sorted(path.name for path in tmp_path.glob("*.csv")) == ["phases.csv", "recordings.csv", "scores.csv"]


def test_collapsed_prediction_sorts_first_and_pages_show_expected_accuracy(feature_cohort, tmp_path):
    cohort = feature_cohort()
    recognizer = PhaseRecognizer(epochs=3).fit(cohort)
    np.save(tmp_path / "constant.npy", np.eye(3)[[0] * 30])
    np.save(tmp_path / "ambiguous.npy", 0.4 * np.eye(3).repeat(10, axis=0) + 0.2)
    review = recognizer.predict_batch([tmp_path / "ambiguous.npy", tmp_path / "constant.npy"], tmp_path / "out", fps=1)
    assert review[["video", "collapsed"]].to_numpy().tolist() == [["constant", "yes"], ["ambiguous", "no"]]
    for name in "index", "constant":
        page = (tmp_path / f"out/{name}.html").read_text(encoding="utf-8")
        assert "has collapsed" in page and "Expect an accuracy of about" in page
