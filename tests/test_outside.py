"""Out-of-body detection, on synthetic operations with solid-color frames inserted before, during and after them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from PIL import Image

from surgnb import PhaseRecognizer, SkillAssessor, read_frames
from surgnb.learn.ood.out_of_body import (
    INITIAL_THRESHOLD_FACTOR,
    OutOfBodyDetector,
    OutOfBodyTracker,
    adapt_threshold,
    find_idle_samples,
)
from surgnb.phase.evaluation import evaluate
from surgnb.video.codec.encoder import write_video

IDLE_SECONDS, WIPE_SECONDS = 60, 5  # seconds
BLACK = (0, 0, 0)


def make_solid_frames(color, count):
    """Return `count` frames of one `color`. The tests' backbone has random weights, and distinguishes only dark ones from surgery."""
    return [np.full((72, 96, 3), color, np.uint8)] * count


def read_operation_frames(operations, name="case06"):
    return [frame for _, frame in read_frames(operations / f"videos/{name}.mp4", rate=1)]


def write_frames(directory, all_frames):
    """Write lossless frames to `directory`, so that equal frames have equal features."""
    directory.mkdir(parents=True)
    for index, frame in enumerate(all_frames):
        Image.fromarray(frame).save(directory / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def recordings(operations, tmp_path_factory):
    """Return an operation, a copy with solid frames inserted, and the mask of the inserted samples."""
    directory, frames = tmp_path_factory.mktemp("outside"), read_operation_frames(operations)
    pieces = [
        make_solid_frames(BLACK, IDLE_SECONDS),
        frames[:20],
        make_solid_frames((0, 0, 30), WIPE_SECONDS),
        frames[20:],
        make_solid_frames((0, 30, 0), IDLE_SECONDS),
    ]
    added = np.repeat([True, False, True, False, True], list(map(len, pieces)))
    all_frames = [frame for piece in pieces for frame in piece]
    write_video(directory / "added.mp4", all_frames, 1)
    return write_frames(directory / "clean", frames), write_frames(directory / "frames", all_frames), added


def read_samples(out, name):
    return pd.read_csv(out / f"samples/{name}.csv", keep_default_na=False)


@pytest.mark.parametrize("hindsight", [False, True])
def test_inserted_out_of_body_frames_do_not_change_predictions(phase_model, recordings, hindsight, monkeypatch):
    monkeypatch.setattr("surgnb.learn.ood.out_of_body.BORDERLINE_FACTOR", 1)  # otherwise any solid frame is borderline
    clean, longer, added = recordings
    recognizer = PhaseRecognizer.load(phase_model)
    before, after = (recognizer.predict(source, fps=1, hindsight=hindsight) for source in (clean, longer))
    assert set(after.phases[:IDLE_SECONDS]) == set(after.phases[-IDLE_SECONDS:]) == {""}
    np.testing.assert_allclose(after.probabilities[~added], before.probabilities, atol=1e-4)
    assert set(after.phases[IDLE_SECONDS + 19 : IDLE_SECONDS + 20 + WIPE_SECONDS]) == {before.phases[19]}
    assert after.outside[added].all() and after.outside[~added].mean() < 0.1


def test_stream_matches_predict_and_outputs_no_phase_when_idle(surgnb, phase_model, recordings):
    _, longer, added = recordings
    lines = [json.loads(line) for line in surgnb("phase", "stream", phase_model, longer, "--fps", 1).out.splitlines()]
    prediction = PhaseRecognizer.load(phase_model).predict(longer, fps=1)
    assert [line["phase"] or "" for line in lines[:-IDLE_SECONDS]] == prediction.phases[:-IDLE_SECONDS].tolist()
    np.testing.assert_allclose(
        [line["confidence"] for line in lines[:-IDLE_SECONDS]], prediction.confidence[:-IDLE_SECONDS], atol=1e-4
    )
    assert all(line.get("outside") for line, outside in zip(lines, added, strict=True) if outside)
    assert [line["phase"] for line in lines[-IDLE_SECONDS:]] == [prediction.phases[-IDLE_SECONDS - 1]] * 45 + [None] * (
        IDLE_SECONDS - 45
    )
    assert "outside" not in surgnb("phase", "stream", phase_model, longer, "--fps", 1, "--all-inside").out


def test_results_flag_and_hide_out_of_body_samples_and_exclude_idle_time(surgnb, phase_model, recordings, tmp_path):
    _, longer, added = recordings
    run = surgnb("phase", "predict", phase_model, longer.with_name("added.mp4"), "--lowest-frames", "--out", tmp_path)
    assert run.status == 0 and pd.read_csv(tmp_path / "durations.csv").seconds.sum() == len(added) - 2 * IDLE_SECONDS
    samples = read_samples(tmp_path, "added")
    assert len(samples) == len(added) and set(samples.outside[added]) == {"yes"} and samples.phase[0] == ""
    page = BeautifulSoup((tmp_path / "added.html").read_bytes(), "html.parser")
    shown = [int(float(figure["data-time"])) for figure in page.select("figure[data-time]")]
    assert shown and not added[shown].any() and len(page.select("svg[aria-label='Outside the body'] rect")) >= 3
    hidden_intervals = json.loads(page.select_one("#hidden")["data-stretches"])
    assert all(any(start <= time <= end for start, end in hidden_intervals) for time in np.flatnonzero(added))


@pytest.mark.filterwarnings("error:.*edits")
@pytest.mark.parametrize("predictions", [".", "phases.csv", "copy.csv"])
def test_sample_without_phase_is_an_error_only_if_labelled(phase_model, recordings, tmp_path, predictions):
    _, longer, added = recordings
    PhaseRecognizer.load(phase_model).predict_batch(longer.with_name("added.mp4"), tmp_path / "out")
    shutil.copy(tmp_path / "out/samples/added.csv", tmp_path / "out/copy.csv")
    segments = pd.read_csv(tmp_path / "out/phases.csv").drop(columns=["reviewed", "trained_on"], errors="ignore")
    segments.to_csv(tmp_path / "truth.csv", index=False)
    assert evaluate(tmp_path / "out" / predictions, tmp_path / "truth.csv").summary["accuracy"] == 100
    segments.assign(start=segments.start.replace(IDLE_SECONDS, 0)).to_csv(tmp_path / "truth.csv", index=False)
    inside = len(added) - 2 * IDLE_SECONDS
    prediction = evaluate(tmp_path / "out" / predictions, tmp_path / "truth.csv").summary["accuracy"]
    assert prediction == pytest.approx(100 * inside / (inside + IDLE_SECONDS))


def test_black_recording_has_no_phase(surgnb, phase_model, operations, tmp_path):
    write_video(tmp_path / "empty.mp4", make_solid_frames(BLACK, 30), 1)
    sources = tmp_path / "empty.mp4", operations / "videos/case06.mp4"
    run = surgnb("phase", "predict", phase_model, *sources, "--out", tmp_path / "out")
    assert run.status == 0 and "empty: All of it seems to be outside the body" in run.err
    assert set(pd.read_csv(tmp_path / "out/phases.csv").video) == {"case06"}
    assert pd.read_csv(tmp_path / "out/review.csv", index_col="video").doubtful_share["empty"] == 1
    assert "<img" not in (tmp_path / "out/empty.html").read_text(encoding="utf-8")
    assert PhaseRecognizer.load(phase_model).predict(sources[0])._repr_png_()


def test_domain_shift_is_not_classified_as_out_of_body(phase_model, operations, tmp_path):
    write_video(tmp_path / "blue.mp4", [frame // 4 for frame in read_operation_frames(operations)], 1)
    with pytest.warns(match="judged against the whole recording"):
        prediction = PhaseRecognizer.load(phase_model).predict(tmp_path / "blue.mp4")
    assert prediction.idle.mean() < 0.1 and prediction.outside.mean() < 0.2


def test_out_of_body_label_overrides_the_detector(surgnb, phase_model, operations, tmp_path):
    shutil.copy(operations / "videos/case06.mp4", tmp_path)
    (tmp_path / "case06.csv").write_text("phase,start\nOut of body,0\nExploration,6\nout_of_body,20\nExploration,23\n")
    assert surgnb("phase", "predict", phase_model, tmp_path / "case06.mp4", "--out", tmp_path / "out").status == 0
    samples = read_samples(tmp_path / "out", "case06")
    assert set(samples.phase[:6]) == {""} and set(samples.phase[19:23]) == {samples.phase[19]}
    assert set(samples.outside[[*range(6), 20, 21, 22]]) == {"yes"}


def test_out_of_body_label_in_results_persists_across_runs(surgnb, phase_model, operations, tmp_path):
    predict = ["phase", "predict", phase_model, operations / "videos/case06.mp4", "--out", tmp_path, "--force"]
    surgnb(*predict)
    with (tmp_path / "phases.csv").open("a") as table:
        table.write("case06,Out of body,0:00:15,0:00:18,yes\n")
    for _ in range(2):
        assert surgnb(*predict).status == 0
        assert set(read_samples(tmp_path, "case06").outside[15:18]) == {"yes"}


@pytest.mark.parametrize(("label", "color"), [(None, BLACK), ("unlabelled", BLACK), ("Out of body", (0, 0, 255))])
def test_idle_time_in_training_videos_is_not_fitted_as_in_body(operations, tiny_backbone, tmp_path, label, color):
    """With no `label`, the last phase runs on over the idle time. Blue is found only once it has been labelled."""
    (tmp_path / "videos").mkdir()
    rows = pd.read_csv(operations / "phases.csv").query("video < 'case04'").drop(columns="end")
    for name in rows.video.unique():
        frames = read_operation_frames(operations, name)
        write_video(tmp_path / f"videos/{name}.mp4", frames + make_solid_frames(color, IDLE_SECONDS), 1)
        if label:
            rows.loc[len(rows) + 100] = name, label, len(frames)
    rows.to_csv(tmp_path / "phases.csv", index=False)
    recognizer = PhaseRecognizer("frame", backbone=tiny_backbone, epochs=1).fit(tmp_path)
    write_video(tmp_path / "new.mp4", read_operation_frames(operations) + make_solid_frames(color, IDLE_SECONDS), 1)
    phases = recognizer.predict(tmp_path / "new.mp4").phases
    assert set(phases[-IDLE_SECONDS:]) == {""} and (phases[:-IDLE_SECONDS] != "").mean() > 0.8


def test_skill_prediction_hides_out_of_body_frames(operations, tiny_backbone, recordings):
    assessor = SkillAssessor(backbone=tiny_backbone, epochs=1, width=4, rate=1).fit(operations)
    prediction, added = assessor.predict(recordings[1], fps=1), recordings[2]
    assert (
        prediction.hidden[added].all()
        and prediction.render_attention_frames()
        and not added[list(map(int, prediction.render_attention_frames()))].any()
    )


def test_format_1_model_detects_no_out_of_body_samples(recordings):
    recognizer = PhaseRecognizer.load(Path(__file__).parent / "format1/phase")
    assert "" not in recognizer.predict(recordings[1].with_name("added.mp4")).phases


def test_online_and_offline_start_detection_agree():
    for outside in np.random.default_rng(0).random((50, 200)) < np.linspace(0.8, 0.1, 200):
        tracker = OutOfBodyTracker(threshold=2, rate=1)
        is_before_start = [
            tracker.step(9 if is_outside else 1) and tracker.is_before_operation for is_outside in outside
        ]
        assert np.argmin(find_idle_samples(outside, 1)) == np.flatnonzero([True, *is_before_start])[-1]


def test_borderline_frames_update_the_model_state(phase_model, recordings, monkeypatch):
    recognizer, (clean, *_) = PhaseRecognizer.load(phase_model), recordings
    reference, limit = recognizer.predict(clean, fps=1), recognizer.model.network.familiarity.detector.limit.item()
    is_borderline = np.isin(np.arange(len(reference.times)), [20, 21, 22])
    distances = iter(np.tile(np.where(is_borderline, 1.01 * adapt_threshold(limit, INITIAL_THRESHOLD_FACTOR), 1), 2))
    monkeypatch.setattr(
        OutOfBodyDetector, "compute_distances", lambda _, rows: np.fromiter(distances, float, len(rows))
    )
    prediction, stream = recognizer.predict(clean, fps=1), recognizer.stream()
    live = [stream.step(frame).probabilities for _, frame in read_frames(clean, rate=1, fps=1)]
    assert prediction.outside.tolist() == is_borderline.tolist() and prediction.hidden[is_borderline].all()
    np.testing.assert_allclose(prediction.probabilities[is_borderline], prediction.probabilities[[19] * 3])
    np.testing.assert_allclose(
        prediction.probabilities[~is_borderline], reference.probabilities[~is_borderline], atol=1e-4
    )
    np.testing.assert_allclose(live, prediction.probabilities, atol=1e-4)
