"""No command overwrites a correction, an earlier result, a model, or a file that it did not generate."""

import hashlib
import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from surgnb import Cohort, InputError, PhaseRecognizer
from surgnb.phase.inference import results
from surgnb.workflow.results.directory import read_manifest


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


@pytest.fixture
def predict(surgnb, feature_cohort, tmp_path):
    """Return a function that predicts a feature cohort, or other `sources`, into tmp_path/out."""
    cohort = feature_cohort()
    assert surgnb("phase", "train", cohort, "--epochs", 1, "--out", tmp_path / "model").status == 0

    def run_predict(*options, sources=(cohort,), out=tmp_path / "out"):
        return surgnb("phase", "predict", tmp_path / "model", *sources, "--fps", 1, "--out", out, *options)

    return run_predict


def run_during_batch(monkeypatch, action):
    """Call `action` once, before the next batch predicts its first recording."""
    original, pending_actions = results.predict_phases, [action]

    def predict_phases(*arguments):
        if pending_actions:
            pending_actions.pop()()
        return original(*arguments)

    monkeypatch.setattr(results, "predict_phases", predict_phases)


@pytest.mark.parametrize("options", [[], ["--force"]])
def test_edit_during_run_is_not_overwritten(predict, options, tmp_path, monkeypatch):
    predict()
    table = tmp_path / "out/phases.csv"
    corrected = table.read_text().replace(",no", ",yes")
    run_during_batch(monkeypatch, lambda: table.write_text(corrected))
    outcome = predict(*options)
    assert table.read_text() == corrected and outcome.refused("phases.csv", "has been edited")


def test_concurrent_batch_is_rejected_by_lock(predict, tmp_path, monkeypatch):
    first, second = ([tmp_path / f"features/features/v{index}.npy"] for index in (2, 3))
    inner = []
    run_during_batch(monkeypatch, lambda: inner.append(predict(sources=second)))
    assert predict(sources=first).status == 0 and inner[0].refused("another command is writing")
    assert set(pd.read_csv(tmp_path / "out/phases.csv").video) == {"v2"}


@pytest.fixture
def weekly_archive(tmp_path):
    for day in "monday", "tuesday":
        (tmp_path / "week" / day).mkdir(parents=True)
        np.save(tmp_path / "week" / day / "capture.npy", np.random.default_rng(len(day)).random((30, 3)))
    return tmp_path / "week"


def read_days_by_name(out):
    return {video: Path(entry["paths"][0]).parent.name for video, entry in read_manifest(out)["recordings"].items()}


def test_public_name_is_never_reassigned(predict, weekly_archive, tmp_path):
    assert predict(sources=[weekly_archive / "monday"]).status == 0
    assert predict(sources=[weekly_archive / "tuesday"]).refused("other recordings called capture")
    for day, name in ("tuesday", "capture (2)"), ("tuesday", "capture (2)"), ("monday", "capture"):
        assert predict("--force", sources=[weekly_archive / day]).status == 0
        assert read_days_by_name(tmp_path / "out") == {name: day}


def test_moved_recording_keeps_public_name(surgnb, predict, weekly_archive, tmp_path):
    assert predict(sources=[weekly_archive / "monday"]).status == 0
    names = {"capture": "monday", "capture (2)": "tuesday"}
    assert predict(sources=[weekly_archive]).status == 0 and read_days_by_name(tmp_path / "out") == names
    (archive := tmp_path / "archive").mkdir()
    weekly_archive.rename(archive / "moved")
    assert predict(sources=[archive]).status == 0 and read_days_by_name(tmp_path / "out") == names
    phase = pd.read_csv(tmp_path / "out/phases.csv").phase[0]
    (archive / "phases.csv").write_text(f"video,phase,start\nmoved/monday/capture,{phase},0\n")
    outcome = surgnb("phase", "evaluate", tmp_path / "out", archive, "--fps", 1, "--json")
    assert json.loads(outcome.out)["per_video"]["capture"]["truth"] == "moved-monday-capture"


@pytest.mark.parametrize("name", ["index.html", "durations.csv", "key_frames.csv", "v3.html", "samples/v3.csv"])
def test_predict_does_not_overwrite_user_files(predict, name, tmp_path):
    (user_file := tmp_path / "out" / name).parent.mkdir(parents=True)
    user_file.write_text("my own")
    outcome = predict("--force")
    assert read_files(tmp_path / "out") == {name: b"my own"} and outcome.refused(name, "not written by surgnb")


@pytest.mark.parametrize(
    ("task", "options", "unrelated_files", "conflicting_file"),
    [
        ("phase", ["--models", "frame"], ["best-cases.csv", "table1.md"], "table2.md"),
        ("skill", ["--width", 2], ["table-4-1.md", "table-4-VII.csv"], "index.html"),
    ],
)
def test_compare_does_not_modify_user_files(
    surgnb, feature_cohort, task, options, unrelated_files, conflicting_file, tmp_path
):
    cohort, out = feature_cohort([""] * 8), tmp_path / "out"
    pd.read_csv(cohort / "videos.csv").assign(skill=["expert", "novice"] * 4).to_csv(cohort / "videos.csv", index=False)
    command = [task, "compare", cohort, "--folds", 2, "--epochs", 1, *options, "--out"]
    assert surgnb(*command, out).status == 0
    for name in unrelated_files:
        (out / name).write_text("my own")
    assert surgnb(*command, out).status == 0 and all(read_files(out).get(name) == b"my own" for name in unrelated_files)

    (tmp_path / "other").mkdir()
    (tmp_path / "other" / conflicting_file).write_text("my own")
    assert surgnb(*command, tmp_path / "other").refused(conflicting_file, "not written by surgnb")
    assert (tmp_path / "other" / conflicting_file).read_text() == "my own"


def test_evaluation_page_does_not_overwrite_user_file(surgnb, predict, tmp_path):
    predict()
    (tmp_path / "mine.html").write_text("my own")
    evaluate = ["phase", "evaluate", tmp_path / "out", tmp_path / "features", "--page"]
    assert surgnb(*evaluate, tmp_path / "mine.html").refused("not written by surgnb")
    assert surgnb(*evaluate, tmp_path / "scores.html").status == surgnb(*evaluate, tmp_path / "scores.html").status == 0


def test_flat_cohort_is_rejected_as_output_directory(predict, tmp_path):
    flat = shutil.copytree(tmp_path / "features/features", tmp_path / "flat")
    (flat / "v0.txt").write_text("phase,start\nOpen,0\nCut,10\n")
    before = read_files(flat)
    outcome = predict(sources=[flat], out=flat)
    assert read_files(flat) == before and outcome.refused("is a cohort")
    assert predict(out=tmp_path / "features/phase_annotations").refused("is a cohort")


@pytest.mark.parametrize("corrupt", [lambda path: path.write_text("corrupt"), Path.unlink])
@pytest.mark.parametrize("options", [[], ["--force"]])
def test_unreadable_recording_keeps_previous_results(surgnb, predict, corrupt, options, tmp_path):
    predict()
    before, tables = read_files(tmp_path / "out"), ["phases.csv", "durations.csv", "key_frames.csv", "review.csv"]
    corrupt(tmp_path / "features/features/v3.npy")
    assert predict(*options).refused("v3")
    after = read_files(tmp_path / "out")
    assert after.keys() == before.keys() and all(after[name] == before[name] for name in ("v3.html", "samples/v3.csv"))
    assert all(sorted(after[name].splitlines()) == sorted(before[name].splitlines()) for name in tables)
    assert b"v3.html" in after["index.html"]
    assert surgnb("phase", "evaluate", tmp_path / "out", tmp_path / "features/phases.csv").status == 0


def test_results_with_different_options_are_not_merged(predict, tmp_path):
    predict()
    before = read_files(tmp_path / "out")
    (tmp_path / "features/features/v3.npy").write_text("corrupt")
    outcome = predict("--hindsight")
    assert read_files(tmp_path / "out") == before and outcome.status == 2 and "nothing was written" in outcome.err


def test_version_01_results_directory_is_recognized(surgnb, predict, tmp_path):
    predict()
    out = tmp_path / "out"
    manifest = json.loads((out / "prediction.json").read_text())
    old = {name: manifest[name] for name in ("finished", "phases", "rate", "online", "videos", "seen_in_training")}
    (out / "recordings.csv").unlink()
    old["digests"] = [hashlib.sha256(path.read_bytes()).hexdigest() for path in out.glob("*.csv")]
    old["fingerprints"] = {
        name: source.hash_content() for name, source in Cohort.open(tmp_path / "features").sources.items()
    }
    (out / "prediction.json").write_text(json.dumps(old))
    assert surgnb("phase", "evaluate", out, tmp_path / "features").status == 0

    written = (out / "phases.csv").read_text()
    (out / "phases.csv").write_text(written.replace(",no", ",yes"))
    assert predict().refused("has been edited")
    (out / "phases.csv").write_text(written)
    assert predict().status == 0


def test_interrupted_save_leaves_loadable_model(feature_cohort, tmp_path, monkeypatch):
    cohort, rename = feature_cohort(), Path.replace
    models = [PhaseRecognizer("frame", epochs=1, seed=seed).fit(cohort) for seed in range(2)]
    expected_probabilities = [
        model.predict(cohort / "features/v3.npy", fps=1).probabilities.tolist() for model in models
    ]
    models[0].save(tmp_path / "model")
    for step in [0, 1, 2, 2, 1, 3, 2, 0]:  # each save starts from the state that the previous interruption left
        remaining_renames = iter(range(step))
        with monkeypatch.context() as patch, suppress(ZeroDivisionError):
            patch.setattr(
                Path,
                "replace",
                lambda temporary_path, path, remaining_renames=remaining_renames: (
                    rename(temporary_path, path) if next(remaining_renames, None) is not None else 1 / 0
                ),
            )
            models[step % 2 - 1].save(tmp_path / "model", force=True)
        loaded = PhaseRecognizer.load(tmp_path / "model")
        assert loaded.predict(cohort / "features/v3.npy", fps=1).probabilities.tolist() in expected_probabilities


def test_forced_save_rejects_non_model_directory(feature_cohort, tiny_backbone, tmp_path):
    directory = shutil.copytree(tiny_backbone, tmp_path / "backbone")
    with pytest.raises(InputError, match="not written by surgnb"):
        PhaseRecognizer("frame", epochs=1).fit(feature_cohort()).save(directory, force=True)
    assert read_files(directory) == read_files(tiny_backbone)
