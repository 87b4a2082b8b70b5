"""Keyframe sampling is the same for files, parts and streams, and exposes no out-of-body frame."""

import json
import shutil
from fractions import Fraction

import av
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from numbered_videos import number_of, write

from surgnb import PhaseRecognizer, read_frames
from surgnb.phase.clips import write_clips
from surgnb.phase.inference.prediction import read_attention_peak_frames
from surgnb.video.codec import decoder
from surgnb.video.live import iter_live_frames
from surgnb.video.loader import map_decoded_batches, select_frame_times
from surgnb.video.multipart.concatenation import open_parts
from surgnb.video.sources import open_source

ONE_HZ = Fraction(1)


def make_gop_options(gop_size, codec="libx264"):
    if codec == "libx265":
        return {"x265-params": f"keyint={gop_size}:min-keyint={gop_size}:scenecut=0:log-level=error"}
    return {"g": str(gop_size), "sc_threshold": "0" if codec == "libx264" else "1000000000"}


def read_frame_numbers(source, rate=ONE_HZ, limit=2):
    return [number_of(frame) for frame in source.read(select_frame_times(source, rate, limit))]


@pytest.fixture
def count_decoded_packets(monkeypatch):
    """Return a function that counts the packets sent to a decoder after the first pass."""
    packets, decode = [], decoder.decode_packet
    monkeypatch.setattr(decoder, "decode_packet", lambda *arguments: packets.append(arguments[1]) or decode(*arguments))
    return lambda: sum(packet is not None for packet in packets)


@pytest.mark.parametrize(
    "name, codec", [("a.mp4", "libx264"), ("a.ts", "libx264"), ("a.mkv", "libx265"), ("a.mkv", "mpeg2video")]
)
@pytest.mark.parametrize("gop_size, expected", [(30, [0, 0, 30, 60, 90, 120, 150]), (60, [0, 0, 0, 60, 60, 120, 120])])
def test_latest_keyframe_is_sampled_without_decoding_other_packets(
    tmp_path, count_decoded_packets, name, codec, gop_size, expected
):
    path = write(tmp_path / name, range(200), "30000/1001", codec, make_gop_options(gop_size, codec))
    assert read_frame_numbers(open_source(path)) == expected
    assert count_decoded_packets() == len(set(expected))
    assert [number_of(frame) for frame in iter_live_frames(str(path), ONE_HZ, picture_age=2)] == expected


@pytest.mark.parametrize(
    "name, fps, rate, limit, expected",
    [
        ("old key frames.mp4", 25, 1, 2, [0, 0, 0, 75, 100, 100]),
        ("a tighter limit.mp4", 25, 1, 1, [0, 0, 50, 75, 100, 100]),
        ("exact.mp4", 25, 1, 0, [0, 25, 50, 75, 100, 125]),
        ("fine samples.mp4", 25, 5, 2, [0, 0, 0, 15, 20, 25]),
        ("few frames.mp4", 10, 1, 2, [0, 10, 20, 30, 40, 50]),
        ("counted.avi", 25, 1, 2, [0, 25, 50, 75, 100, 125]),
    ],
)
def test_exact_frame_is_sampled_when_keyframe_does_not_qualify(tmp_path, name, fps, rate, limit, expected):
    path = write(tmp_path / name, range(130), fps, options=make_gop_options(100))
    assert read_frame_numbers(open_source(path), Fraction(rate), limit)[:6] == expected
    live = iter_live_frames(str(path), Fraction(rate), picture_age=limit)
    assert [number_of(frame) for frame in live][:6] == expected


def test_exact_sampling_decodes_only_required_packets(tmp_path, count_decoded_packets):
    path = write(tmp_path / "a.mp4", range(100), 25, options=make_gop_options(12) | {"bf": "0"})
    assert [number_of(frame) for _, frame in read_frames(path)] == [0, 25, 50, 75]
    assert count_decoded_packets() == 1 + 2 + 3 + 4


def test_keyframe_sampling_across_part_boundary(tmp_path):
    paths = [write(tmp_path / f"{n}.mp4", range(n, n + 65), options=make_gop_options(40), start=-n) for n in (0, 65)]
    assert read_frame_numbers(open_parts(paths)) == [0, 0, 40, 65, 65, 105]


def test_corrupt_keyframe_is_not_substituted(tmp_path):
    path = write(tmp_path / "a.mp4", range(200), options=make_gop_options(40) | {"bf": "0"})
    with av.open(str(path)) as container:
        keyframe = [packet for packet in container.demux() if packet.is_keyframe][2]
    data = bytearray(path.read_bytes())
    data[keyframe.pos : keyframe.pos + keyframe.size] = bytes(keyframe.size)
    path.write_bytes(data)
    with pytest.warns(match="damaged"):
        source = open_source(path, allow_damage=True)
        is_intact = ~source.timeline.is_in_gap(source.get_sample_times())
    assert np.array(read_frame_numbers(source))[is_intact].tolist() == [0, 0, 40, 40, 120, 120, 160]


def test_repeated_frame_is_processed_once(tmp_path):
    source, processed = open_source(write(tmp_path / "a.mp4", range(250), options=make_gop_options(50))), []

    def process_batch(frames):
        processed.extend(map(number_of, frames))
        return np.array([number_of(frame) for frame in frames])

    rows = np.concatenate(
        list(map_decoded_batches(source, select_frame_times(source, ONE_HZ, 2), process_batch, batch_size=4))
    )
    assert sorted(processed) == [0, 50, 100, 150, 200] and rows.tolist() == np.repeat(sorted(processed), 2).tolist()


def write_long_gop_video(path, operation, black=()):
    """Re-encode `operation` at 20 fps with a GOP of 1.95 s, and with black frames in the intervals `black`."""
    frames = [frame for _, frame in read_frames(operation, rate=2)]
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "libx264", 20, make_gop_options(39) | {"preset": "ultrafast"}, width=96, height=72
        )
        for number in range(10 * len(frames)):
            is_black = any(start <= number / 20 < end for start, end in black)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frames[number // 10] * np.uint8(not is_black))))
        container.mux(stream.encode())
    return path


def test_model_stores_picture_age_and_defaults_to_exact_sampling(surgnb, phase_model, operations, tmp_path):
    path = write_long_gop_video(tmp_path / "a.mp4", operations / "videos/case06.mp4")
    prediction = PhaseRecognizer.load(phase_model).predict(path)
    assert prediction.pictured[:5].tolist() == [0, 0, 1.95, 1.95, 3.9]
    lines = [json.loads(line) for line in surgnb("phase", "stream", phase_model, path).out.splitlines()]
    np.testing.assert_allclose([line["confidence"] for line in lines], prediction.confidence, atol=1e-3)

    shutil.copytree(phase_model, tmp_path / "older")
    config = json.loads((phase_model / "config.json").read_bytes())
    assert config["settings"].pop("picture_age") == 2
    (tmp_path / "older/config.json").write_text(json.dumps(config))
    older = PhaseRecognizer.load(tmp_path / "older")
    exact, stream = older.predict(path), older.stream()
    steps = [stream.step(frame).probabilities for _, frame in read_frames(path)]
    np.testing.assert_allclose(steps, exact.probabilities, atol=1e-3)
    assert np.abs(exact.probabilities - prediction.probabilities).max() > 1e-2  # the two have different cache keys


def test_training_decodes_only_keyframes(tiny_backbone, operations, tmp_path, count_decoded_packets):
    for name in "case01", "case02":
        write_long_gop_video(tmp_path / f"videos/{name}.mp4", operations / f"videos/{name}.mp4")
    pd.read_csv(operations / "phases.csv").query("video < 'case03'").to_csv(tmp_path / "phases.csv", index=False)
    before, keyframe_count = (
        count_decoded_packets(),
        sum(len(open_source(path).index.keys) for path in (tmp_path / "videos").iterdir()),
    )
    PhaseRecognizer(backbone=tiny_backbone, epochs=1, quick=True).fit(tmp_path)
    assert keyframe_count - 2 <= count_decoded_packets() - before <= keyframe_count


def test_out_of_body_frames_are_hidden_despite_keyframe_delay(surgnb, phase_model, operations, tmp_path):
    length = open_source(operations / "videos/case06.mp4").timeline_summary.duration
    last_keyframe_time = (np.ceil(length) - 1) // 1.95 * 1.95
    black = [(15.65, 21), (last_keyframe_time + 1, length)]  # from just after a keyframe, and after the last one
    path = write_long_gop_video(tmp_path / "a.mp4", operations / "videos/case06.mp4", black)
    assert surgnb("phase", "predict", phase_model, path, "--lowest-frames", "--out", tmp_path / "out").status == 0
    page = BeautifulSoup((tmp_path / "out/a.html").read_bytes(), "html.parser")
    hidden_intervals = json.loads(page.select_one("#hidden")["data-stretches"])
    for time in *np.arange(15.65 - 2, 21 + 1, 0.05), *np.arange(*black[1], 0.05):
        assert any(start <= time <= end for start, end in hidden_intervals), time

    assert surgnb("phase", "clips", tmp_path / "out", "--summary", 99, "--out", tmp_path / "clips").status == 0
    [clip] = (tmp_path / "clips").rglob("*.mp4")
    assert min(frame.mean() for _, frame in read_frames(clip, rate=20)) > 20
    parts = pd.read_csv(tmp_path / "clips/clips.csv")
    assert not ((parts.start < 21) & (parts.end > 15.65 - 1)).any()


def test_attention_peak_frames_are_the_sampled_keyframes(phase_model, operations, tmp_path):
    between_keyframes = [(start + 0.02, start + 1.9) for start in np.arange(0, 60, 1.95)]
    path = write_long_gop_video(tmp_path / "a.mp4", operations / "videos/case06.mp4", between_keyframes)
    prediction = PhaseRecognizer.load(phase_model).predict(path)
    frames = read_attention_peak_frames(prediction, prediction.key_frames())
    assert frames and min(frame.mean() for frame in frames.values()) > 20


def test_clips_keep_margin_around_unreviewed_out_of_body_interval(surgnb, operations, tmp_path):
    (tmp_path / "cohort").mkdir()
    shutil.copy(operations / "videos/case06.mp4", tmp_path / "cohort/a.mp4")
    rows = "video,phase,start,end,reviewed\na,Open,0,10,no\na,Out of body,10,15,no\na,Open,15,30,no\n"
    (tmp_path / "cohort/phases.csv").write_text(rows)
    assert surgnb("phase", "clips", tmp_path / "cohort", "--phase", "Open", "--out", tmp_path / "clips").status == 0
    assert pd.read_csv(tmp_path / "clips/clips.csv")[["start", "end"]].to_numpy().tolist() == [[0, 6], [17, 30]]


@pytest.mark.parametrize("age", ["-1", "nan", "inf"])
def test_extract_rejects_invalid_picture_age(surgnb, operations, tiny_backbone, age):
    run = surgnb("extract", operations / "videos/case01.mp4", "--backbone", tiny_backbone, "--picture-age", age)
    assert run.refused("picture_age must be at least 0")


@pytest.fixture
def missed_out_of_body(surgnb, phase_model, operations, tmp_path):
    """Return the results directory and the directory of a model that missed a black interval inside one GOP."""
    path = write_long_gop_video(tmp_path / "a.mp4", operations / "videos/case06.mp4", [(15.65, 17.5)])
    model = shutil.copytree(phase_model, tmp_path / "model")
    assert surgnb("phase", "predict", model, path, "--out", tmp_path / "out").status == 0
    assert "yes" not in pd.read_csv(tmp_path / "out/samples/a.csv").outside[12:22].tolist()
    return tmp_path / "out", model


def read_clip_brightness(directory):
    [clip] = directory.glob("*.mp4")
    return np.array([frame.mean() for _, frame in read_frames(clip, rate=20)])


@pytest.mark.parametrize("length", [20, 99])
def test_clip_excludes_out_of_body_interval_between_keyframes(surgnb, missed_out_of_body, tmp_path, length):
    assert surgnb("phase", "clips", missed_out_of_body[0], "--summary", length, "--out", tmp_path / "clips").status == 0
    frames = read_clip_brightness(tmp_path / "clips")
    assert frames.min() > 20 and (len(frames) == 400 if length == 20 else len(frames) > 400)


def test_clip_ends_at_last_sampled_frame(surgnb, phase_model, tmp_path):
    path = write(tmp_path / "a.mp4", range(485), options=make_gop_options(27))  # the last keyframe is 459
    assert surgnb("phase", "predict", phase_model, path, "--out", tmp_path / "out").status == 0
    samples = pd.read_csv(tmp_path / "out/samples/a.csv")
    samples.assign(outside="no").to_csv(tmp_path / "out/samples/a.csv", index=False)
    (tmp_path / "out/phases.csv").write_text("video,phase,start,end\na,Open,0,19.4\n")
    write_clips(tmp_path / "out", tmp_path / "clips", "Open")
    assert [number_of(frame) for _, frame in read_frames(tmp_path / "clips/a.mp4", rate=25)] == [*range(460)]


def test_clips_require_detector_option_after_model_is_moved(surgnb, missed_out_of_body, tmp_path):
    results, model = missed_out_of_body
    command = "phase", "clips", results, "--summary", 99, "--out", tmp_path / "clips"
    moved = model.rename(tmp_path / "moved")
    assert surgnb(*command).refused("is no longer at") and not (tmp_path / "clips").exists()
    assert surgnb(*command, "--detector", moved).status == 0 and read_clip_brightness(tmp_path / "clips").min() > 20
    parts = write_clips(results, tmp_path / "short", summary=12, detector=moved)
    assert not ((parts.start < 17.5 + 1.5) & (parts.end > 15.65 - 2)).any()


def test_clips_rescan_proposals_with_review_model(surgnb, phase_model, operations, tmp_path):
    write_long_gop_video(tmp_path / "cohort/a.mp4", operations / "videos/case06.mp4", [(15.65, 17.5)])
    shutil.copytree(phase_model, tmp_path / "cohort/model")
    (tmp_path / "cohort/phases.csv").write_text("video,phase,start,end,reviewed\na,Open,0,30,no\n")
    (tmp_path / "cohort/.review").mkdir()
    (tmp_path / "cohort/.review/review.json").write_text('{"model": "model"}')
    assert surgnb("phase", "clips", tmp_path / "cohort", "--phase", "Open", "--out", tmp_path / "clips").status == 0
    assert read_clip_brightness(tmp_path / "clips").min() > 20
