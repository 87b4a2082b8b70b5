"""`phase report` and `phase clips`, on small synthetic inputs."""

import json
import os
import shutil

import av
import numpy as np
import pandas as pd
import pytest
from numbered_videos import number_of, write

from surgnb.cli.main import main


def read_table(path):
    return pd.read_csv(path, keep_default_na=False)


def read_frame_numbers(path):
    with av.open(str(path)) as container:
        return [number_of(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


def edit_manifest(directory, mutate):
    manifest = json.loads((directory / "prediction.json").read_text())
    mutate(manifest)
    (directory / "prediction.json").write_text(json.dumps(manifest))


@pytest.fixture
def department(tmp_path):
    """Return a cohort of twelve operations without recordings, two of them unreviewed.

    Ames has constant durations and one outlier. Baker's durations decrease by 20 s per operation.
    """
    (directory := tmp_path / "department").mkdir()
    videos, phases = ["Case;Surgeon;Hospital;Date of surgery;ASA"], ["video,phase,start,end,reviewed"]
    for index in range(12):
        surgeon = "Baker" if index % 2 else "Ames" if index else "ames "
        cut_seconds = 700 - 10 * index if index % 2 else 3000 if index == 4 else 600
        videos.append(f"v{index:02};{surgeon};North;{15 + index}/0{1 + index // 6}/2026;=2")
        rows = [("Open", 0, 100), ("Out of body", 100, 130), ("Cut", 130, 130 + cut_seconds)]
        phases += [f"v{index:02},{name},{start},{end},{'yes' if index < 10 else 'no'}" for name, start, end in rows]
    (directory / "videos.csv").write_text("\n".join(videos))
    (directory / "phases.csv").write_text("\n".join(phases))
    return directory


@pytest.fixture(scope="module")
def predicted(tmp_path_factory, phase_model):
    """Return a directory with a cohort of one numbered recording (20 s at 10 fps) and its results."""
    root = tmp_path_factory.mktemp("clips")
    write(root / "cohort/videos/a.mp4", range(200), fps=10)
    (root / "cohort/videos.csv").write_text("video,surgeon\na,Ames\n")
    rows = ["1,0,5.05", "2,5.05,8", "Out of body,8,9.5", "2,9.5,12", "unlabelled,12,13", "3,13,20"]
    (root / "cohort/phases.csv").write_text("video,phase,start,end\n" + "".join(f"a,{row}\n" for row in rows))
    with pytest.raises(SystemExit, match="0"):
        main(["phase", "predict", str(phase_model), str(root / "cohort"), "--out", str(root / "results")])
    return root


@pytest.fixture
def results(predicted, tmp_path):
    """Return a copy of the results, with a spreadsheet-style correction and no out-of-body samples."""
    directory = shutil.copytree(predicted / "results", tmp_path / "results")
    (directory / "phases.csv").write_text("video;phase;start;end;reviewed\nA.mp4;Open;0;0:07,5;yes\na;Cut;7,5;20;no\n")
    read_table(directory / "samples/a.csv").assign(outside="no").to_csv(directory / "samples/a.csv", index=False)
    return directory


def test_cohort_report_contains_statistics_and_review_status(surgnb, department, tmp_path):
    (department / ".review").mkdir()
    (department / ".review/review.json").write_text('{"expected": {"accuracy": 85, "hindsight": 90, "videos": 8}}')
    assert surgnb("phase", "report", department, "--out", tmp_path / "out").status == 0
    table = read_table(tmp_path / "out/durations.csv")
    assert table.columns.tolist() == ["video", "phase", "seconds", "reviewed", "surgeon", "site", "date", "ASA"]
    assert table.iloc[-1].tolist() == ["v11", "Cut", 590, "no", "Baker", "North", "2026-02-26", "'=2"]
    assert (set(table.phase), table.surgeon.nunique()) == ({"Open", "Cut"}, 2)
    page = (tmp_path / "out/index.html").read_text(encoding="utf-8")
    expected = ["2 of 12 operations rest on predictions", "10.0% of the time", "Getting quicker: \u221220 s", "2026-02"]
    assert [part for part in expected if part not in page] == []
    assert page.count("was long") == 2 and "Cut was long: 0:50:00, against a median of 0:10:05" in page
    assert 'href="operations/v04.html"' in page
    assert "Cut was long" in (tmp_path / "out/operations/v04.html").read_text(encoding="utf-8")


def test_partly_labelled_operation_is_excluded_from_statistics(surgnb, feature_cohort, tmp_path):
    cohort = feature_cohort()
    text = (cohort / "phases.csv").read_text()
    (cohort / "phases.csv").write_text(text.replace("v0,Cut", "v0,unlabelled").replace("v0,Close", "v0,unlabelled"))
    surgnb("phase", "report", cohort, "--out", tmp_path / "out")
    assert "in no median or curve: v0." in (tmp_path / "out/index.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("date", "cause"), [("03/04/2026", "day or the month"), ("31/02/2026", "not a date")])
def test_ambiguous_or_invalid_date_is_rejected(surgnb, department, tmp_path, date, cause):
    (table := tmp_path / "who.csv").write_text(f"video,date\nv00,{date}\n")
    assert surgnb("phase", "report", department, "--videos", table, "--out", tmp_path / "out").refused("row 2", cause)


def test_report_uses_corrected_labels_and_cohort_metadata(surgnb, results, tmp_path):
    assert surgnb("phase", "report", results, "--out", tmp_path / "out").status == 0
    rows = read_table(tmp_path / "out/durations.csv").to_numpy().tolist()
    assert rows == [["a", "Open", 7.5, "yes", "Ames"], ["a", "Cut", 12.5, "no", "Ames"]]
    assert "<video" in (tmp_path / "out/operations/a.html").read_text(encoding="utf-8")
    surgnb("phase", "report", results, "--out", tmp_path / "out", "--no-images")
    assert "a.mp4" not in (tmp_path / "out/operations/a.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("row", "cause"), [("b,Open,0,20", "not predicted here"), ("a,Open,0,200", "0:03:20")])
def test_invalid_correction_is_rejected(surgnb, results, tmp_path, row, cause):
    (results / "phases.csv").write_text(f"video,phase,start,end\n{row}\n")
    assert surgnb("phase", "report", results, "--out", tmp_path / "out").refused("phases.csv", cause)


@pytest.mark.parametrize(("command", "file"), [(["report"], "durations.csv"), (["clips", "--phase", "Open"], "a.mp4")])
def test_user_files_are_not_overwritten(surgnb, predicted, results, tmp_path, command, file):
    def run_command(out, *options):
        return surgnb("phase", command[0], results, *command[1:], "--out", out, *options)

    assert run_command(predicted / "cohort").refused("is a cohort")
    (out := tmp_path / "out").mkdir()
    (out / file).write_text("user content")
    assert run_command(out, "--force").refused(file, "was not written") and (out / file).read_text() == "user content"
    (out / file).unlink()
    assert (run_command(out).status, run_command(out).status) == (0, 0)
    (out / file).write_text("edited")
    assert run_command(out).refused(file, "has been edited")


def test_phase_clip_contains_exactly_the_phase_frames(surgnb, predicted, tmp_path):
    assert surgnb("phase", "clips", predicted / "cohort", "--phase", "2", "--out", tmp_path).status == 0
    assert read_frame_numbers(tmp_path / "a.mp4") == [*range(51, 80), *range(95, 120)]
    assert read_table(tmp_path / "clips.csv")[["clip_start", "start", "end"]].to_numpy().tolist() == [
        [0, 5.1, 8],
        [2.9, 9.5, 12],
    ]
    with av.open(str(tmp_path / "a.mp4")) as clip:
        assert len(clip.streams) == 1 and b"PATIENT" not in (tmp_path / "a.mp4").read_bytes()
    assert surgnb("phase", "clips", predicted / "cohort", "--phase", "1", "--out", tmp_path).refused("other clips")


def test_clips_of_results_exclude_hidden_intervals(surgnb, results, tmp_path):
    samples = read_table(results / "samples/a.csv")
    samples.assign(outside=np.where(samples.time == 16, "yes", "no")).to_csv(results / "samples/a.csv", index=False)
    assert surgnb("phase", "clips", results, "--phase", "cut", "--out", tmp_path / "out").status == 0
    assert read_frame_numbers(tmp_path / "out/a.mp4") == [*range(75, 80), *range(95, 120), *range(130, 140), 190]


def test_unpredicted_phase_is_not_reported_as_unknown(surgnb, results, tmp_path):
    assert surgnb("phase", "clips", results, "--phase", "suturing", "--out", tmp_path / "out").refused(
        "in none of these"
    )


def test_summary_has_requested_duration_around_attention_peaks(surgnb, results, tmp_path):
    edit_manifest(results, lambda manifest: manifest["recordings"]["a"].update(moments=[9, 17, 3, 15]))
    assert surgnb("phase", "clips", results, "--summary", 2.2, "--out", tmp_path / "out").status == 0
    assert read_frame_numbers(tmp_path / "out/a.mp4") == [*range(25, 36), *range(165, 176)]


def test_cohort_summary_warns_about_missing_attention(surgnb, predicted, tmp_path):
    outcome = surgnb("phase", "clips", predicted / "cohort", "--summary", 100, "--ignore", "1", "--out", tmp_path)
    assert "No attention is known" in outcome.err
    assert read_frame_numbers(tmp_path / "a.mp4") == [*range(51, 80), *range(95, 120), *range(130, 200)]


def test_moved_recording_is_located_and_different_recording_is_rejected(surgnb, predicted, results, tmp_path, request):
    moved = (predicted / "cohort/videos").rename(tmp_path / "moved")
    request.addfinalizer(lambda: moved.rename(predicted / "cohort/videos"))
    command = "phase", "clips", results, "--phase", "Open", "--out", tmp_path / "out"
    assert "--recordings" in surgnb(*command).err
    assert write(tmp_path / "other/a.mp4", range(100), fps=10)
    assert surgnb(*command, "--recordings", tmp_path / "other").status == 2 and not (tmp_path / "out").exists()
    assert surgnb(*command, "--recordings", moved).status == 0
    assert read_frame_numbers(tmp_path / "out/a.mp4") == list(range(75))


@pytest.mark.parametrize("options", [[], ["--summary", 0], ["--summary", 5, "--phase", "Open"], ["--phase", "Opne"]])
def test_clips_require_either_phase_or_summary_duration(surgnb, results, tmp_path, options):
    assert surgnb("phase", "clips", results, *options, "--out", tmp_path / "out").refused("phase")


def test_recording_discovery_skips_clip_directories(surgnb, predicted, tmp_path):
    from surgnb.workflow.results.inputs import find_recordings

    write(tmp_path / "2026/b.mp4", range(20), fps=10)
    assert surgnb("phase", "clips", predicted / "cohort", "--phase", "1", "--out", tmp_path / "teaching").status == 0
    assert list(find_recordings(tmp_path).sources) == ["2026-b"]


def test_report_and_clips_support_non_utf8_file_name(surgnb, phase_model, tmp_path):
    recording = write(tmp_path / "a.mp4", range(50), fps=10).rename(tmp_path / os.fsdecode(b"caf\xe9.mp4"))
    assert surgnb("phase", "predict", phase_model, recording, "--out", tmp_path / "results").status == 0
    (tmp_path / "results/phases.csv").write_text("video,phase,start,end\ncaf%E9,Open,0,5\n")
    samples = tmp_path / "results/samples/caf%E9.csv"
    read_table(samples).assign(outside="no").to_csv(samples, index=False)
    assert surgnb("phase", "report", tmp_path / "results", "--out", tmp_path / "report").status == 0
    assert surgnb("phase", "clips", tmp_path / "results", "--summary", 1, "--out", tmp_path / "clips").status == 0
    assert len(read_frame_numbers(tmp_path / "clips/caf%E9.mp4")) == 10


def test_report_includes_expected_error_of_model(surgnb, results, phase_model, tmp_path):
    from surgnb import PhaseRecognizer

    surgnb("phase", "report", results, "--out", tmp_path / "out")
    error = 100 - PhaseRecognizer.load(phase_model).model.expected["accuracy"]
    assert f"{error:.1f}% of the time in the wrong phase" in (tmp_path / "out/index.html").read_text(encoding="utf-8")
