"""A results directory contains no path, works after it is moved, and has one file for each video."""

import base64
import errno
import io
import json
import os
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from numbered_videos import write
from PIL import Image

from surgnb import Cohort, InputError, PhaseRecognizer

MODEL = Path(__file__).parent / "format1/phase"
PRIVATE_NAMES = ("StJude", "Lovelace", "Turing", "HopperModel")


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def find_leaks(directory, *names):
    """Return the (file, name) pairs in which one of `names` is in a file's name or content."""
    files = read_files(directory)
    assert files
    return [
        (file, name) for file, content in files.items() for name in names if name.encode() in file.encode() + content
    ]


@pytest.fixture
def study(tmp_path):
    """Return a directory with a model, and a cohort of two capture.mp4 files in directories named after patients."""
    cohort = tmp_path / "study/StJude"
    for patient, frame_count in ("Lovelace", 50), ("Turing", 70):
        write(cohort / f"videos/{patient}/capture.mp4", range(frame_count), fps=5)
    (cohort / "videos.csv").write_text(
        "video,surgeon,site,date,split\nLovelace-capture,Ames,North,2026-01-15,test\nTuring-capture,Baker,South,2026-01-16,test\n"
    )
    (cohort / "phases.csv").write_text(
        "video,phase,start,end\nLovelace-capture,Dissection,0,10\nTuring-capture,Suturing,0,14\n"
    )
    shutil.copytree(MODEL, tmp_path / "study/HopperModel")
    return tmp_path / "study"


def run_predict(surgnb, study, *options):
    return surgnb("phase", "predict", study / "HopperModel", study / "StJude", "--out", study / "results", *options)


@pytest.mark.parametrize("options", [[], ["--no-images"]])
def test_results_and_nested_report_contain_no_path(surgnb, study, options, tmp_path):
    write(removed := study / "StJude/videos/Turing/extra.mp4", range(30), fps=5)
    (broken := removed.with_name("broken.mp4")).write_text("not a video")
    first_run = [
        "phase",
        "predict",
        study / "HopperModel",
        study / "StJude",
        removed,
        broken,
        "--out",
        study / "results",
    ]
    assert surgnb(*first_run, *options).status == 2
    assert find_leaks(study / "results", *PRIVATE_NAMES, tmp_path.name) == []
    assert run_predict(surgnb, study, "--force", *options).status == 0
    assert surgnb("phase", "report", study / "results", "--out", study / "results/report", *options).status == 0
    assert find_leaks(study / "results", *PRIVATE_NAMES, tmp_path.name) == []
    assert pd.read_csv(study / "results/recordings.csv").path.tolist() == ["capture.mp4"] * 2


@pytest.mark.parametrize("new_directory", ["done", "Renamed_Patient"])
def test_former_directory_name_does_not_leak(surgnb, new_directory, tmp_path):
    """The cohort still uses the source name that the recording had before its file or its directory moved."""
    cohort, name = tmp_path / "cohort", "Lovelace-2026-opE"
    write(cohort / f"videos/{new_directory}/opE.mp4", range(50), fps=5)
    (cohort / "videos.csv").write_text(f"video,path\n{name},videos/{new_directory}/opE.mp4\n")
    (cohort / "phases.csv").write_text(f"video,phase,start,end\n{name},Dissection,0,10\n")
    commands = {
        "results": ["predict", MODEL, cohort],
        "report": ["report", cohort],
        "clips": ["clips", cohort, "--phase", "Dissection", "--trust-labels"],
    }
    for output_name, command in commands.items():
        assert surgnb("phase", *command, "--out", tmp_path / output_name).status == 0
        assert find_leaks(tmp_path / output_name, "Lovelace", new_directory + "-") == []
        assert find_leaks(tmp_path / output_name, "opE")


def move_tree(study, destination):
    study.rename(destination)


def move_without_paths_file(study, destination):
    destination.mkdir()
    for name in "StJude", "results", "HopperModel":
        (study / name).rename(destination / name)


@pytest.mark.parametrize("move", [move_tree, move_without_paths_file])
def test_commands_work_after_move_to_another_computer(surgnb, study, move, tmp_path, monkeypatch):
    assert run_predict(surgnb, study).status == 0
    names = pd.read_csv(study / "results/recordings.csv").video.tolist()
    move(study, moved := tmp_path / "moved")
    monkeypatch.setenv("SURGNB_CACHE", str(tmp_path / "other-cache"))

    assert surgnb("phase", "report", moved / "results", "--out", moved / "report").status == 0
    details = pd.read_csv(moved / "report/durations.csv").drop_duplicates("video").set_index("video").loc[names]
    expected = [["Ames", "North", "2026-01-15"], ["Baker", "South", "2026-01-16"]]
    assert details[["surgeon", "site", "date"]].to_numpy().tolist() == expected
    for truth in moved / "StJude", shutil.copy(moved / "StJude/phases.csv", tmp_path):
        scores = json.loads(surgnb("phase", "evaluate", moved / "results", truth, "--json").out)["per_video"]
        assert [scores[name]["truth"] for name in names] == ["Lovelace-capture", "Turing-capture"]
    assert run_predict(surgnb, moved).status == 0
    assert pd.read_csv(moved / "results/recordings.csv").video.tolist() == names


def test_sent_results_are_paired_by_content(surgnb, study, tmp_path, monkeypatch):
    assert run_predict(surgnb, study).status == 0
    copied_results = shutil.copytree(study / "results", tmp_path / "inbox/mail/results")
    cohort = (study / "StJude").rename(tmp_path / "archive")
    monkeypatch.setenv("SURGNB_CACHE", str(tmp_path / "other-cache"))

    scores = json.loads(surgnb("phase", "evaluate", copied_results, cohort, "--json").out)["per_video"]
    assert {name: score["truth"] for name, score in scores.items()} == {
        "capture (1)": "Lovelace-capture",
        "capture (2)": "Turing-capture",
    }
    assert surgnb("phase", "report", copied_results, "--out", tmp_path / "report").status == 0
    clips = ["phase", "clips", copied_results, "--summary", 2, "--out", tmp_path / "clips"]
    assert "--recordings" in surgnb(*clips).err
    outcome = surgnb(*clips, "--recordings", cohort)
    assert "cannot be found" not in outcome.err and "is not the recording" not in outcome.err
    assert surgnb("phase", "predict", MODEL, cohort, "--out", copied_results).status == 0


def test_renamed_results_find_their_cohort(surgnb, study, tmp_path):
    assert run_predict(surgnb, study).status == 0
    (tmp_path / "a/b").mkdir(parents=True)
    renamed = (study / "results").rename(tmp_path / "a/b/renamed")
    assert surgnb("phase", "report", renamed, "--out", tmp_path / "report").status == 0
    assert set(pd.read_csv(tmp_path / "report/durations.csv").surgeon) == {"Ames", "Baker"}


def test_numbered_name_is_not_paired_with_numbered_truth(surgnb, study, tmp_path):
    assert run_predict(surgnb, study).status == 0
    (tmp_path / "truth.csv").write_text("video,phase,start,end\ncase01,Dissection,0,10\ncase02,Suturing,0,14\n")
    assert surgnb("phase", "evaluate", study / "results", tmp_path / "truth.csv").status == 2


def test_foreign_file_at_paths_file_location_is_kept(surgnb, study):
    (study / "results.paths.js").write_text("my own")
    outcome = run_predict(surgnb, study)
    assert outcome.status == 0 and "pages will ask for each recording" in outcome.err
    assert (study / "results.paths.js").read_text() == "my own"


@pytest.fixture
def feature_model(feature_cohort, tmp_path):
    PhaseRecognizer("frame", epochs=1).fit(feature_cohort()).save(tmp_path / "model")
    return tmp_path / "model"


def test_each_video_name_has_its_own_portable_files(surgnb, feature_model, tmp_path):
    names = ["op 3/4", "op 3:4", "op 3?4", "NUL", "com1.a", "index", "index-video", "é" * 200, "é" * 200 + "b"]
    (cohort := tmp_path / "cohort").mkdir()
    for index in range(len(names)):
        np.save(cohort / f"file{index}.npy", np.eye(3)[[0] * (10 + index)])
    paths = [f"file{index}.npy" for index in range(len(names))]
    pd.DataFrame({"video": names, "path": paths, "fps": 1, "split": "test"}).to_csv(cohort / "videos.csv", index=False)
    out = tmp_path / "out"
    assert surgnb("phase", "predict", feature_model, cohort, "--out", out).status == 0

    files = list(read_files(out))
    assert len({file.casefold() for file in files}) == len(files) and max(len(file.encode()) for file in files) < 140
    assert not {Path(file).name.partition(".")[0].casefold() for file in files} & {"nul", "com1"}
    titles = [BeautifulSoup(page.read_bytes(), "html.parser").h1.text for page in out.glob("*.html")]
    assert sorted(titles) == sorted([*names, "Phases"])
    assert sorted(len(pd.read_csv(path)) for path in out.glob("samples/*.csv")) == list(range(10, 10 + len(names)))
    labels = pd.DataFrame({"video": names, "phase": "Open", "start": 0, "end": range(10, 10 + len(names))})
    labels.to_csv(cohort / "phases.csv", index=False)
    assert len(json.loads(surgnb("phase", "evaluate", out, cohort, "--json").out)["per_video"]) == len(names)


def test_stems_differ_for_names_that_differ_in_case_or_normalization():
    from surgnb.core.names import assign_file_stems

    stems = assign_file_stems(["Case", "case", "caf\xe9", "cafe\u0301", "a_b"], assigned={"a/b": "a_b"})
    assert (stems["Case"], stems["a/b"]) == ("Case", "a_b")
    assert all("~" in stems[name] for name in ("case", "caf\xe9", "a_b"))


@pytest.mark.parametrize("locked_name", ["durations.csv", "phases.csv", "review.csv", "samples/v3.csv", "v0.html"])
def test_file_open_in_another_program_leaves_results_unchanged(
    surgnb, feature_model, locked_name, tmp_path, monkeypatch
):
    out, features = tmp_path / "out", tmp_path / "features/features"
    command = ["phase", "predict", feature_model, "--fps", 1, "--out", out, "--force"]
    assert surgnb(*command, features / "v0.npy", features / "v3.npy").status == 0
    before, second_run = read_files(out), [*command, features / "v1.npy", features / "v3.npy", "--hindsight"]

    def deny_locked_file(function):
        def call_unless_locked(*paths, **options):
            if out / locked_name in map(Path, paths):
                raise PermissionError(errno.EACCES, "The process cannot access the file", str(paths[-1]))
            return function(*paths, **options)

        return call_unless_locked

    with monkeypatch.context() as patch:
        for name in "replace", "rename", "unlink":
            patch.setattr(os, name, deny_locked_file(getattr(os, name)))
        outcome = surgnb(*second_run)
    assert read_files(out) == before and outcome.refused(Path(locked_name).name, "close it")
    assert surgnb(*second_run).status == 0


@pytest.mark.parametrize("broken_name", ["21.npy", "a 1 b.npy", "other/1.npy"])
def test_error_of_one_recording_is_not_attributed_to_another(surgnb, feature_model, broken_name, tmp_path):
    for name, length in ("1", 10), ("2", 11):
        np.save(tmp_path / f"{name}.npy", np.ones((length, 3)))
    command = ["phase", "predict", feature_model, "--fps", 1, "--out", tmp_path / "out", tmp_path / "2.npy"]
    assert surgnb(*command, tmp_path / "1.npy").status == 0
    assert "contains results for 1, which this batch lacks" in surgnb(*command, tmp_path / broken_name).err


def test_ignore_accepts_one_name_as_a_string(tmp_path):
    cohort = tmp_path / "cohort"
    write(cohort / "videos/a.mp4", range(100), fps=5)
    (cohort / "phases.csv").write_text("video,phase,start,end\na,Exploration,0,5\na,Suturing,5,20\n")
    for index, source in enumerate([cohort, Cohort.open(cohort)]):
        PhaseRecognizer.load(MODEL).predict_batch(
            source, tmp_path / f"out{index}", ignore="Suturing", lowest_frames=True
        )
        page = BeautifulSoup((tmp_path / f"out{index}/a.html").read_bytes(), "html.parser")
        assert max(float(figure["data-time"]) for figure in page.select("figure[data-time]:has(img)")) < 5


def test_ignoring_a_phase_in_training_keeps_the_other_colours(surgnb, feature_cohort, tmp_path):
    cohort, colours = feature_cohort(), []
    for index, options in enumerate([[], ["--ignore", "Open"]]):
        model, out = tmp_path / f"model{index}", tmp_path / f"out{index}"
        assert surgnb("phase", "train", cohort, "--model", "frame", "--epochs", 1, "--out", model, *options).status == 0
        assert surgnb("phase", "predict", model, cohort, "--split", "test", "--out", out).status == 0
        page = BeautifulSoup((out / "v3.html").read_bytes(), "html.parser")
        colours.append({phase.text: phase.i["style"] for phase in page.select(".legend .phase")})
    assert colours[1] == {name: colours[0][name] for name in ("Cut", "Close")}


@pytest.mark.parametrize("model", ["opera-plus", "frame"])
def test_training_page_gives_validation_score_and_explains_panels(feature_cohort, model, tmp_path):
    recognizer = PhaseRecognizer(model, epochs=2).fit(feature_cohort())
    recognizer.save(tmp_path / "model")
    text = BeautifulSoup((tmp_path / "model/training.html").read_bytes(), "html.parser").body.get_text()
    trained = recognizer.model
    scores = [epoch.get("score", 0) for epoch in trained.history["phases"]]
    expected = f"{trained.expected['accuracy']:.1f}%" if trained.expected else f"{max(scores):.3g}"
    assert f"Validation score: {expected}" in text and "The total that training minimizes" in text
    assert text.count("Trains the") == len(trained.history) and ("CEE" not in text or "how hard a frame is" in text)


def test_out_of_memory_on_load_is_not_reported_as_damage(monkeypatch):
    def raise_out_of_memory(*arguments, **options):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch.nn.Module, "to", raise_out_of_memory)
    with pytest.raises(InputError, match=r"free memory.*--device cpu"):
        PhaseRecognizer.load(MODEL)


def test_forest_plot_labels_withheld_interval():
    from surgnb.report.figures import plot_confidence_intervals

    axes = plot_confidence_intervals({"large": (1, 0, 2), "small": (1, np.nan, np.nan)}, "AUC").axes[0]
    assert ["no interval" in label.get_text() for label in axes.get_yticklabels()] == [False, True]


def test_thumbnails_and_overlay_have_display_aspect_ratio(surgnb, tmp_path):
    frames = np.random.default_rng(0).integers(0, 255, (20, 48, 48, 3), np.uint8)
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 2, width=48, height=48)
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        for frame in *map(av.VideoFrame.from_ndarray, frames), None:
            container.mux(stream.encode(frame))
    for task, options in ("phase", []), ("skill", ["--video"]):
        assert (
            surgnb(
                task, "predict", MODEL.with_name(task), tmp_path / "a.mp4", "--out", tmp_path / task, *options
            ).status
            == 0
        )
        thumbnail = BeautifulSoup((tmp_path / task / "a.html").read_bytes(), "html.parser").select_one("figure img")
        assert Image.open(io.BytesIO(base64.b64decode(thumbnail["src"].partition(",")[2]))).size == (96, 48)
    with av.open(tmp_path / "skill/attention/a.mp4") as container:
        assert container.streams.video[0].width == 96


def test_clearing_the_cache_removes_its_copies_of_paths(surgnb, phase_model, operations, tmp_path, empty_cache):
    assert (
        surgnb("phase", "predict", phase_model, operations / "videos/case06.mp4", "--out", tmp_path / "out").status == 0
    )
    assert list(empty_cache.glob("paths/*"))
    assert surgnb("cache", "--clear").status == 0
    assert not list(empty_cache.glob("paths/*"))
