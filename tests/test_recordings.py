import json
import os
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from numbered_videos import RED, number_of, picture, write
from PIL import Image

from surgnb import InputError, InputWarning, read_frames
from surgnb.video.live import iter_live_frames
from surgnb.video.sources import open_source

FRAME_NUMBERS_AT_1_HZ = [0, 25, 50, 75, 100, 125]


def read_frame_numbers(path, **options):
    return [number_of(frame) for _, frame in read_frames(path, **options)]


def test_awkward_video_dataset(data):
    expected, actual = json.loads((data / "awkward-videos/expected.json").read_text()), {}
    for name in expected:
        try:
            actual[name] = read_frame_numbers(data / "awkward-videos" / name, rate=1)
        except InputError:
            actual[name] = "error"
    assert actual == expected | {"clock_restart.ts": FRAME_NUMBERS_AT_1_HZ}  # two concatenated files


ENCODINGS = {
    "b-frames.mp4": {},
    "no-b-frames.mp4": {"options": {"bf": "0"}},
    "short-groups.mp4": {"options": {"g": "4"}},
    "open-groups.mp4": {"options": {"x264-params": "open-gop=1:keyint=8:b-adapt=0"}},
    "intra-refresh.mp4": {"options": {"x264-params": "intra-refresh=1:keyint=6"}},
    "fragmented.mp4": {"options": {"g": "20"}, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "case-10:30 %d.mp4": {},
    "late-start.mkv": {"start": 900},
    "late-start.ts": {"start": 900, "options": {"g": "7"}},
    "h264.avi": {},
    "h264.flv": {},
    "hevc.mp4": {"codec": "libx265", "pixels": "yuv420p10le", "options": {"x265-params": "log-level=none:keyint=8"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "6", "deadline": "realtime"}},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": {"bf": "2", "g": "6"}},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mjpeg.avi": {"codec": "mjpeg", "pixels": "yuvj420p"},
    "prores.mov": {"codec": "prores", "pixels": "yuv422p10le"},
    "windows.wmv": {"codec": "wmv2"},
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_sampling_returns_displayed_frame_for_each_encoding(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    path, expected = write(tmp_path / name, range(330), **ENCODINGS[name]), list(range(0, 330, 25))
    assert read_frame_numbers(name) == expected
    assert [number_of(frame) for frame in open_source(path).read(np.array([1.03, 1.03, 12.5]))] == [25, 25, 312]
    assert [number_of(next(open_source(path).read(np.array([n / 25 + 0.01])))) for n in range(92, 101)] == list(
        range(92, 101)
    )
    assert [number_of(frame) for frame in iter_live_frames(str(path), Fraction(1))] == expected


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_dropped_frames_repeat_previous_frame(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", [*range(40), *range(110, 140)], options={"bf": "0"})
    assert read_frame_numbers(path) == [0, 25, 39, 39, 39, 125]


def test_ntsc_frame_rate_does_not_drift(tmp_path):
    path = write(tmp_path / "a.mp4", range(1300), Fraction(30000, 1001), options={"preset": "ultrafast"})
    assert read_frame_numbers(path) == [second * 30000 // 1001 for second in range(44)]
    assert open_source(path).timeline.fps == Fraction(30000, 1001)


def test_skipping_nonreference_frames_preserves_pixels(tmp_path):
    path = write(tmp_path / "a.mp4", range(140), options={"g": "10"})
    with av.open(str(path)) as container:
        expected = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    np.testing.assert_array_equal([frame for _, frame in read_frames(path)], expected[::25])


@pytest.mark.parametrize(
    ("size", "space", "full", "tagged"),
    [((720, 1296), "ITU709", False, False), ((64, 96), "ITU601", False, False), ((64, 96), "ITU709", True, True)],
)
def test_color_space_and_range_conversion(tmp_path, size, space, full, tagged):
    def prepare(frame, stream):
        frame = frame.reformat(format="yuv420p", dst_colorspace=space, dst_color_range="JPEG" if full else "MPEG")
        if tagged and not stream.codec_context.is_open:
            stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2
        return frame

    ((_, frame),) = read_frames(write(tmp_path / "a.mp4", [0], size=size, prepare=prepare, options={"crf": "5"}))
    assert np.abs(frame[-8, 40].astype(int) - RED).max() <= 4


def test_display_rotation_is_applied(tmp_path):
    def prepare(frame, stream):
        stream.set_display_rotation(90)
        return av.VideoFrame.from_ndarray(np.ascontiguousarray(np.rot90(picture(1234), -1)))

    assert read_frame_numbers(write(tmp_path / "a.mp4", [0], size=(96, 64), prepare=prepare)) == [1234]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_all_display_matrices_are_applied(tmp_path, turns, mirrored):
    stored = np.rot90(picture(1234)[:, ::-1] if mirrored else picture(1234), -turns)

    def prepare(frame, stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)
        return av.VideoFrame.from_ndarray(np.ascontiguousarray(stored))

    path = write(tmp_path / "a.mp4", [0], size=stored.shape[:2], prepare=prepare)
    assert read_frame_numbers(path) == [1234]
    assert [number_of(frame) for frame in iter_live_frames(str(path), Fraction(1))] == [1234]


@pytest.mark.parametrize(("suffix", "written_as"), [("m2t", "ts"), ("asf", "wmv"), ("MOD", "vob")])
def test_camcorder_suffixes_are_readable(tmp_path, suffix, written_as):
    path = write(tmp_path / f"a.{written_as}", range(140), codec="wmv2" if suffix == "asf" else "mpeg2video")
    assert read_frame_numbers(path.rename(path.with_suffix(f".{suffix}"))) == FRAME_NUMBERS_AT_1_HZ


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_non_utf8_file_name(tmp_path, monkeypatch):
    monkeypatch.setattr("surgnb.core.cache.LARGE", 0)
    path = write(tmp_path / "a.mp4", range(140)).rename(tmp_path / os.fsdecode(b"M\xfcller.mp4"))
    assert read_frame_numbers(path) == FRAME_NUMBERS_AT_1_HZ
    assert len(open_source(path).hash_content()) == 64
    path.write_bytes(b"not a video")
    with pytest.raises(InputError, match="cannot be read"):
        read_frame_numbers(path)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_truncated_recording_requires_allow_damage(tmp_path, suffix):
    muxer = {"movflags": "faststart"} if suffix == "mp4" else None
    path = write(tmp_path / f"a.{suffix}", range(500), options={"g": "25", "crf": "5"}, muxer=muxer)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    for _ in range(2):  # by default FFmpeg suppresses repeated log messages
        with pytest.raises(InputError, match=r"damaged or cut short at about 0:00:\d\d"):
            read_frame_numbers(path)
    with pytest.warns(InputWarning, match="damaged at"):
        assert read_frame_numbers(path, allow_damage=True)[:6] == FRAME_NUMBERS_AT_1_HZ


def test_interior_corruption_is_marked_as_gap(data):
    source = open_source(data / "awkward-videos/damaged.mp4", allow_damage=True)
    with pytest.warns(InputWarning):
        times = source.get_sample_times(Fraction(1))
    is_wrong = np.array([number_of(frame) for frame in source.read(times)]) != FRAME_NUMBERS_AT_1_HZ
    assert (
        is_wrong.any() and source.timeline.is_in_gap(times)[is_wrong].all() and not source.timeline.is_in_gap(times)[0]
    )


def test_invalid_recordings_are_rejected(tmp_path):
    write(tmp_path / "one.ts", range(50))
    write(tmp_path / "bare.h264", range(50))
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile one.ts\n")
    write(tmp_path / "endless.mkv", [0, 50 * 3600], fps=1)
    write(tmp_path / "huge.mkv", [0], size=(16, 8196), codec="ffv1")
    causes = {"bare.h264": "no timestamps", "empty.mp4": "cannot be read"}
    causes |= {
        "list.mp4": "cannot be read",
        "absent.mp4": "no such file",
        "endless.mkv": "48 hours",
        "huge.mkv": "8192",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read_frame_numbers(tmp_path / name)


def test_non_utf8_metadata(tmp_path):
    path = write(tmp_path / "a.avi", range(30))
    path.write_bytes(path.read_bytes().replace(b"PATIENT-NAME", b"M\xfcller, J\xf6rg"))
    assert read_frame_numbers(path) == [0, 25]


def test_long_gap_issues_warning(tmp_path):
    with pytest.warns(InputWarning, match="no new frame for 12 s"):
        assert len(read_frame_numbers(write(tmp_path / "a.mp4", [*range(25), *range(325, 350)]))) == 14


def write_frame_directory(directory, names):
    for number, name in names.items():
        Image.fromarray(picture(number)).save(directory / name)
    return directory


def test_frame_directory_sorts_by_number_and_ignores_other_files(tmp_path):
    write_frame_directory(
        tmp_path, {n: f"v01_{n}.png" for n in (0, 5, 10, 100, 15, 20)} | {7: "cover.jpg", 8: "plot 2.png"}
    )
    (tmp_path / "Thumbs.db").touch()
    (tmp_path / "._v01_5.png").touch()
    assert read_frame_numbers(tmp_path, fps=5) == [0, 5, 10, 15, *[20] * 16, 100]


@pytest.mark.parametrize(("first", "start"), [(0, 0), (1, 0), (3, 3)])
def test_frame_directory_start_time(tmp_path, first, start):
    samples = list(
        read_frames(write_frame_directory(tmp_path, {n: f"{n}.png" for n in range(first, first + 3)}), fps=1)
    )
    assert [(time, number_of(frame)) for time, frame in samples] == [(start + k, first + k) for k in range(3)]


def test_identical_duplicate_frames_count_once(tmp_path):
    write_frame_directory(tmp_path, {n: f"{n:06}.png" for n in range(6)})
    write_frame_directory(tmp_path, {n: f"{n:06} (1).png" for n in range(5)})
    write_frame_directory(tmp_path, {n: f"{n:06} - Copy.png" for n in range(6)})
    assert read_frame_numbers(tmp_path, fps=1) == list(range(6))


def test_error_lists_all_conflicting_frame_files(tmp_path):
    write_frame_directory(
        tmp_path, {n: f"{n:06}.png" for n in range(40)} | {100 + n: f"{n:06} (1).png" for n in range(30)}
    )
    with pytest.raises(InputError) as raised:
        read_frame_numbers(tmp_path, fps=1)
    (line,) = str(raised.value).splitlines()
    assert all(f"{n:06} (1).png" in line for n in range(30))


@pytest.mark.parametrize("number", [0, 2])
def test_frame_size_limit_is_checked_before_decoding(tmp_path, number):
    write_frame_directory(tmp_path, {n: f"{n}.png" for n in range(3)})
    huge = tmp_path / f"{number}.png"
    Image.new("L", (9000, 400)).save(huge)
    huge.write_bytes(huge.read_bytes()[:100])  # only its header can be read
    with pytest.raises(InputError, match=rf"{number}\.png.*over 8192 pixels"):
        read_frame_numbers(tmp_path, fps=1)


@pytest.mark.parametrize("copy", ["000030 (1).png", "000030 - Copy.png", "30.png", "000030.jpg"])
def test_conflicting_frame_files_are_rejected(tmp_path, copy):
    write_frame_directory(tmp_path, {n: f"{n:06}.png" for n in (0, 30, 60, 90)} | {31: copy})
    with pytest.raises(InputError, match="are both frame 30"):
        read_frame_numbers(tmp_path, fps=30)


def test_frame_directory_requires_fps(tmp_path):
    with pytest.raises(InputError, match="--fps"):
        read_frame_numbers(write_frame_directory(tmp_path, {0: "0.png"}))


LONG_ENCODINGS = {
    "b-frames.mp4": {},
    "ntsc.mov": {"fps": Fraction(30000, 1001), "options": {"bf": "0"}},
    "late-start.mp4": {"start": 900},
    "trimmed.mp4": {"start": -7},
    "open-groups.mp4": {"options": {"x264-params": "open-gop=1:keyint=40:b-adapt=0"}},
    "fragmented.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": "log-level=none:keyint=40", "preset": "ultrafast"}},
    "late-start.mkv": {"start": 900},
    "h264.ts": {},
}


@pytest.mark.parametrize("name", LONG_ENCODINGS)
def test_probe_and_seek_match_full_index(tmp_path, name):
    path = write(tmp_path / name, range(1500), **LONG_ENCODINGS[name])
    summary, source = open_source(path).timeline_summary, open_source(path)
    assert summary == (source.timeline.duration, source.timeline.rate, source.timeline.fps)
    first = -min(LONG_ENCODINGS[name].get("start", 0), 0)
    for index in 1239, 1240, 1250, 1251, 1492:
        assert number_of(next(source.read(source.timeline.shown[[index]]))) == first + index


def test_probe_detects_truncation_and_dropped_frames(tmp_path):
    path = write(tmp_path / "cut.mp4", range(1500), muxer={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(InputError, match="damaged or cut short"):
        _ = open_source(path).timeline_summary
    assert open_source(write(tmp_path / "dropped.mp4", [*range(700), *range(703, 1500)])).timeline_summary.fps is None


def test_cached_index_round_trips_and_is_invalidated_on_change(tmp_path, monkeypatch, empty_cache):
    monkeypatch.setattr("surgnb.core.cache.LARGE", 0)
    path = write(tmp_path / "a.mp4", range(140), Fraction(30000, 1001))
    uncached_index = open_source(path).index
    with monkeypatch.context() as patch:
        patch.setattr("surgnb.video.sources.index_video", None)
        np.testing.assert_equal(vars(open_source(path).index), vars(uncached_index))
    next(empty_cache.glob("indexes/" + "?" * 64)).write_bytes(b"PK cut short")
    assert read_frame_numbers(path) == [0, 29, 59, 89, 119]
    assert read_frame_numbers(write(path, range(60))) == [0, 25, 50]


@pytest.mark.parametrize("is_channel_major", [True, False])
def test_feature_orientation_matches_ground_truth_line_count(is_channel_major, tmp_path):
    for name in "features", "groundTruth":
        (tmp_path / name).mkdir()
    expected = np.arange(35).reshape(5, 7)
    np.save(tmp_path / "features" / "case.npy", expected.T if is_channel_major else expected)
    (tmp_path / "groundTruth" / "case.txt").write_text("cut\n" * 5)
    source = open_source(tmp_path / "features" / "case.npy", fps=1)
    np.testing.assert_array_equal(source.read_features(source.get_sample_times()), expected)
