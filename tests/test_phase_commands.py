import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from numbered_videos import write

from surgnb import PhaseRecognizer, read_frames
from surgnb.phase.comparison import compare
from surgnb.phase.inference.streaming import PhaseStream
from surgnb.video.codec.encoder import write_video

SURGNB = Path(sys.executable).with_name("surgnb")


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_train_predict_evaluate(surgnb, feature_cohort, tmp_path):
    cohort, model, out = feature_cohort(), tmp_path / "model", tmp_path / "out"
    before = get_modification_times(cohort)
    assert surgnb("phase", "train", cohort, "--out", model, "--epochs", 30).status == 0
    assert surgnb("phase", "predict", model, cohort, "--out", out).status == 0
    assert get_modification_times(cohort) == before

    phases, samples = pd.read_csv(out / "phases.csv"), pd.read_csv(out / "samples/v3.csv")
    assert phases.columns.tolist() == ["video", "phase", "start", "end", "reviewed", "trained_on"] and set(
        phases.reviewed
    ) == {"no"}
    assert samples.columns.tolist() == ["time", "phase", "confidence", "Open", "Cut", "Close", "outside"]
    np.testing.assert_allclose(samples[["Open", "Cut", "Close"]].sum(axis=1), 1, atol=1e-5)
    assert (
        pd.read_csv(out / "durations.csv").groupby("video").seconds.agg(["size", "sum"]).to_numpy().tolist()
        == [[3, 30]] * 4
    )
    assert pd.read_csv(out / "review.csv").doubtful_seconds.is_monotonic_decreasing
    assert "Truth" in (out / "v3.html").read_text(encoding="utf-8")

    for predicted, truth in (out, cohort), (out / "phases.csv", cohort / "phases.csv"):
        outcome = surgnb("phase", "evaluate", predicted, truth, "--json")
        scores = json.loads(outcome.out)
        assert (scores["videos"], scores["online"], scores["accuracy_sd"]) == (1, True, None) and scores[
            "accuracy"
        ] >= 85
        assert "Left out v0, v1, v2: they trained or validated" in outcome.err
    assert surgnb("phase", "evaluate", out, cohort, "--protocol", "relaxed").refused("only for Cholec80")

    (cohort / "phases.csv").write_text((cohort / "phases.csv").read_text().replace("v3,Cut", "v3,Suture"))
    assert surgnb("phase", "evaluate", out, cohort).refused("model does not know", "'Suture'", "v3")
    assert surgnb("phase", "train", cohort, "--out", model, "--force").refused("v3", "'Suture'", "no training video")


def test_invalid_inputs_are_rejected_with_one_message(surgnb, phase_model, feature_cohort, tmp_path):
    def run_predict(*sources):
        return surgnb("phase", "predict", phase_model, *sources, "--out", tmp_path / "out")

    with av.open(str(tmp_path / "sound.mp4"), "w") as container:
        stream, silence = (
            container.add_stream("aac", rate=8000),
            av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono"),
        )
        silence.sample_rate = 8000
        container.mux(stream.encode(silence) + stream.encode())
    cohort = feature_cohort()
    assert run_predict(tmp_path / "absent.mp4").refused("absent.mp4", "no such file")
    assert run_predict(tmp_path / "sound.mp4").refused("sound.mp4", "no video stream")
    assert run_predict(cohort, "--split", "test").refused("v3.npy", "trained on frames")
    assert surgnb("phase", "predict", cohort, cohort, "--out", tmp_path / "out").refused("not a model directory")
    assert not (tmp_path / "out").exists()

    def run_train(*options):
        return surgnb("phase", "train", cohort, "--out", tmp_path / "model", *options)

    assert run_train("--model", "opear").refused("'opear'", "opera-plus")
    assert run_train("--rate", 2).refused("too few to sample at 2 Hz")
    assert run_train("--finetune").refused("no backbone to fine-tune")
    assert run_train("--learning-rate", "1e30", "--model", "tecno").refused("NaN")
    (cohort / "phases.csv").unlink()
    assert run_train().refused("no video has phase labels")


def test_real_file_without_video_stream_is_rejected(surgnb, phase_model, data, tmp_path):
    path = data / "cholec80-clips/no-video-stream.mp4"
    assert surgnb("phase", "predict", phase_model, path, "--out", tmp_path).refused(path.name, "no video stream")


def test_batch_continues_after_error_and_deduplicates_names(surgnb, phase_model, operations, tmp_path):
    for number, directory in enumerate(["first", "second"], start=1):
        (tmp_path / directory).mkdir()
        shutil.copy(operations / f"videos/case0{number}.mp4", tmp_path / directory / "capture.mp4")
    (tmp_path / "first/broken.mp4").write_text("not a video")
    write(tmp_path / "second/index.mp4", range(50))
    outcome = surgnb(
        "phase", "predict", phase_model, tmp_path / "first", tmp_path / "second", "--out", tmp_path / "out"
    )
    assert outcome.refused("broken.mp4")
    assert set(pd.read_csv(tmp_path / "out/review.csv").video) == {"capture (1)", "capture (2)", "index"}
    assert len(list((tmp_path / "out").glob("*.html"))) == 4
    assert not any(b"PATIENT-NAME" in path.read_bytes() for path in (tmp_path / "out").rglob("*.*"))


def test_offline_prediction_is_flagged_in_every_output(surgnb, phase_model, operations, tmp_path):
    surgnb(
        "phase", "predict", phase_model, operations, "--split", "test", "--out", tmp_path, "--hindsight", "--no-images"
    )
    assert [set(pd.read_csv(path).online) for path in tmp_path.rglob("*.csv")] == [{"no"}] * 7
    pages = [path.read_text(encoding="utf-8") for path in tmp_path.glob("*.html")]
    assert len(pages) > 1 and all(
        "not online" in page and "<img" not in page and "<video" not in page for page in pages
    )
    assert "not online" in surgnb("phase", "evaluate", tmp_path, operations).out


def test_models_and_corrections_are_not_overwritten(surgnb, feature_cohort, tmp_path):
    cohort, model, out = feature_cohort(), tmp_path / "model", tmp_path / "out"
    train, predict = (
        ["phase", "train", cohort, "--out", model, "--epochs", 1],
        ["phase", "predict", model, cohort, "--out", out],
    )
    assert surgnb(*train).status == surgnb(*predict).status == surgnb(*predict).status == 0
    (model / "notes.txt").write_text("user content")
    assert surgnb(*train).refused("already contains a model", "--force")
    assert surgnb(*train, "--force").status == 0 and (model / "notes.txt").exists()

    (out / "phases.csv").write_text(corrected := (out / "phases.csv").read_text().replace(",no", ",yes"))
    assert surgnb(*predict).refused("has been edited") and (out / "phases.csv").read_text() == corrected
    assert surgnb(*predict, "--force", "--split", "test").status == 0
    assert {path.stem for path in out.rglob("v*.*")} == {"v3"}
    assert surgnb(*train[:4], cohort).refused("does not write into")
    assert surgnb(*predict[:-1], cohort, "--force").refused("does not write into")


def test_special_characters_in_names_are_escaped(surgnb, feature_cohort, tmp_path):
    cohort, out = feature_cohort(phases=["=cmd()", "<b>$x^$</b>", "time"]), tmp_path / "deep/out"
    (cohort / "videos.csv").write_text(
        "video,fps,split,path\nv0,1,train,\nv1,1,train,\nv2,1,val,\n../@up,1,test,features/v3.npy\n"
    )
    (cohort / "phases.csv").write_text((cohort / "phases.csv").read_text().replace("v3,", "../@up,"))
    surgnb("phase", "train", cohort, "--out", tmp_path / "model", "--epochs", 30)
    assert surgnb("phase", "predict", tmp_path / "model", cohort, "--split", "test", "--out", out).status == 0
    assert sorted(out.parent.iterdir()) == [out, out.with_name("out.paths.js")]
    assert ["<b>$x" in page.read_text(encoding="utf-8") for page in out.glob("*.html")] == [False] * 2
    assert [",=" in table.read_text() for table in out.rglob("*.csv")] == [False] * 6
    scores = json.loads(surgnb("phase", "evaluate", out, cohort, "--json", "--page", out / "scores.html").out)
    assert list(scores["per_phase"]) == ["=cmd()", "<b>$x^$</b>", "time"] and scores["accuracy"] >= 85


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_streams_from_a_file_and_a_pipe_match_predict(surgnb, phase_model, operations, tmp_path):
    path, fp32_options = tmp_path / "a.mkv", ["--precision", "fp32"]
    write_video(path, [frame for _, frame in read_frames(operations / "videos/case01.mp4", rate=2)], 2)
    surgnb("phase", "predict", phase_model, path, "--out", tmp_path / "out", *fp32_options)
    expected = pd.read_csv(tmp_path / "out/samples/a.csv")[["time", "phase", "confidence"]]
    piped = subprocess.run(
        [SURGNB, "phase", "stream", phase_model, "-", *fp32_options],
        input=path.read_bytes(),
        capture_output=True,
        check=True,
    )
    for text in surgnb("phase", "stream", phase_model, path, *fp32_options).out, piped.stdout:
        pd.testing.assert_frame_equal(
            pd.DataFrame(parse_json_lines(text))[list(expected)], expected, check_dtype=False, atol=1e-4
        )


def test_slow_stream_preserves_timestamps_and_warns(surgnb, phase_model, tmp_path, monkeypatch):
    model = shutil.copytree(phase_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"settings": config["settings"] | {"rate": "25"}}))
    content, step = write(tmp_path / "a.ts", range(50)).read_bytes(), PhaseStream.step
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[content], daemon=True).start()
    monkeypatch.setattr(PhaseStream, "step", lambda self, frame: time.sleep(0.2) or step(self, frame))
    outcome = surgnb("phase", "stream", model, tmp_path / "pipe")
    assert [line["time"] for line in parse_json_lines(outcome.out)] == [k / 25 for k in range(50)]
    assert (
        sum("repeated" in line for line in parse_json_lines(outcome.out)) >= 25
        and "faster than they are processed" in outcome.err
    )


def test_extract_fills_cache_and_download_creates_directory(surgnb, operations, tiny_backbone, tmp_path):
    assert surgnb("download", tiny_backbone, "--out", tmp_path / "copy").status == 0
    name, count, path = (
        surgnb("extract", operations / "videos/case01.mp4", "--backbone", tmp_path / "copy", "--rate", 2)
        .out.strip()
        .split("\t")
    )
    assert (name, np.load(path).shape) == ("case01", (int(count.split()[0]), 16))
    assert surgnb("download", "resnet-fifty", "--out", tmp_path / "other").refused("is not a timm model")


@pytest.mark.parametrize(
    "code",
    [
        "import surgnb; surgnb.Cohort, surgnb.read_frames",
        "import surgnb.cli.main, surgnb.phase.evaluation, surgnb.phase.department",
    ],
)
def test_lightweight_imports_do_not_load_torch(code):
    assert (
        subprocess.run([sys.executable, "-c", f"{code}; import sys; sys.exit('torch' in sys.modules)"]).returncode == 0
    )


def test_compare_calls_on_epoch_for_each_trained_run(feature_cohort, tmp_path):
    cohort, epochs = feature_cohort(), []
    options = {"models": ["frame", "lstm"], "folds": 1, "seeds": [0, 1], "epochs": 2, "on_epoch": epochs.append}
    compare(cohort, tmp_path / "out", **options)
    assert [epoch["epoch"] for epoch in epochs] == [1, 2] * 4
    assert all({"stage", "loss", "score"} <= epoch.keys() for epoch in epochs)

    compare(cohort, tmp_path / "out", **options)  # restores the finished runs
    PhaseRecognizer("frame", epochs=1).fit(cohort)  # the callback is no longer registered
    assert len(epochs) == 8
