"""Gaps and data loss in synthetic recordings with numbered frames."""

from fractions import Fraction
from functools import cache, partial

import av
import numpy as np
import pandas as pd
import pytest
from numbered_videos import number_of, write

from surgnb import Cohort, InputError
from surgnb.video.sources import open_source

pytestmark = pytest.mark.filterwarnings("ignore::surgnb.InputWarning")

GOP_OPTIONS = {"g": "25"}
MPEG2 = {"codec": "mpeg2video", "options": GOP_OPTIONS | {"bf": "2"}}
ENCODINGS = {
    "h264.mp4": {"options": GOP_OPTIONS, "muxer": {"movflags": "faststart"}},
    "fragmented.mp4": {"options": GOP_OPTIONS, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "h264.mkv": {"options": GOP_OPTIONS},
    "h264.avi": {"options": GOP_OPTIONS},
    "mpeg4.avi": {"codec": "mpeg4", "options": GOP_OPTIONS | {"bf": "2"}},
    "mjpeg.avi": {"codec": "mjpeg", "pixels": "yuvj420p"},
    "h264.ts": {"options": GOP_OPTIONS},
    "h264.m2ts": {"options": GOP_OPTIONS},
    "mpeg2.mpg": MPEG2,
    "mpeg2.mxf": MPEG2,
    "h264.flv": {"options": GOP_OPTIONS},
    "windows.wmv": {"codec": "wmv2", "options": GOP_OPTIONS},
    "vp8.ogv": {"codec": "libvpx", "options": GOP_OPTIONS},
}


@pytest.fixture(scope="module")
def get_intact_video(tmp_path_factory):
    """Return a function from an encoding's name to a 16 s video, with noise below the numbers to enlarge its packets."""
    directory = tmp_path_factory.mktemp("whole")

    def add_noise(rng, frame, stream):
        pixels = frame.to_ndarray().copy()
        pixels[40:] = rng.integers(0, 255, (3, 12, 3), np.uint8).repeat(8, axis=0).repeat(8, axis=1)
        return av.VideoFrame.from_ndarray(pixels)

    @cache
    def get_path(name):
        return write(
            directory / name, range(400), prepare=partial(add_noise, np.random.default_rng(0)), **ENCODINGS[name]
        )

    return get_path


def zero_bytes(data, start, stop):
    return data[:start] + bytes(stop - start) + data[stop:]


def read_packet_offsets(path):
    with av.open(str(path)) as container:
        return [packet.pos for packet in container.demux(video=0) if packet.size and packet.pos is not None]


def find_unmarked_wrong_samples(source):
    times = source.get_sample_times(Fraction(5))
    frame_numbers = np.array([number_of(frame) for frame in source.read(times)])
    return times[(frame_numbers != np.round(25 * times)) & ~source.timeline.is_in_gap(times)].tolist()


def assert_rejected_or_marked(path):
    with pytest.raises(InputError, match="damaged"):
        find_unmarked_wrong_samples(open_source(path))
    tolerant_source = open_source(path, allow_damage=True)
    assert find_unmarked_wrong_samples(tolerant_source) == []
    assert tolerant_source.timeline.holes and tolerant_source.timeline.holes[0][0] > 1


@pytest.mark.parametrize("name", ENCODINGS)
def test_intact_recording_has_no_gap(get_intact_video, name):
    for source in open_source(get_intact_video(name)), open_source(get_intact_video(name), allow_damage=True):
        assert (find_unmarked_wrong_samples(source), source.timeline.holes, source.timeline.duration) == ([], (), 16)


@pytest.mark.parametrize(("start", "stop"), [(0.2, 0.2625), (0.43, 0.45), (0.8, 1)])
@pytest.mark.parametrize("name", ENCODINGS)
def test_zeroed_bytes_are_detected(get_intact_video, tmp_path, name, start, stop):
    data = get_intact_video(name).read_bytes()
    (tmp_path / name).write_bytes(zero_bytes(data, int(start * len(data)), int(stop * len(data))))
    assert_rejected_or_marked(tmp_path / name)


@pytest.mark.parametrize("name", ENCODINGS)
def test_truncation_is_detected(get_intact_video, tmp_path, name):
    data = get_intact_video(name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(0.77 * len(data))])
    assert_rejected_or_marked(tmp_path / name)


@pytest.mark.parametrize("name", ["mpeg2.mxf", "h264.flv", "windows.wmv", "h264.avi", "vp8.ogv"])
def test_truncation_at_packet_boundary_is_detected(get_intact_video, tmp_path, name):
    (tmp_path / name).write_bytes(
        get_intact_video(name).read_bytes()[: read_packet_offsets(get_intact_video(name))[300]]
    )
    assert_rejected_or_marked(tmp_path / name)


def test_mpegts_loss_of_any_length_is_detected(get_intact_video, tmp_path):
    """The continuity counter wraps at 16, so it misses a loss of a multiple of 16 transport packets."""
    data = get_intact_video("h264.ts").read_bytes()
    start = read_packet_offsets(get_intact_video("h264.ts"))[140]
    for ts_packet_count in range(1, 65):
        (tmp_path / "a.ts").write_bytes(zero_bytes(data, start, start + 188 * ts_packet_count))
        with pytest.raises(InputError, match="damaged"):
            _ = open_source(tmp_path / "a.ts").timeline


@pytest.mark.parametrize("name", ["h264.avi", "mjpeg.avi"])
def test_data_loss_in_avi_without_index(get_intact_video, tmp_path, name):
    data = get_intact_video(name).read_bytes()
    (tmp_path / name).write_bytes(zero_bytes(data, len(data) // 4, len(data) // 3)[: data.rindex(b"idx1")])
    assert_rejected_or_marked(tmp_path / name)


def test_zeroed_block_inside_hevc_frame(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8)
    options = {"x265-params": "log-level=none:keyint=1:qp=10"}
    frame = av.VideoFrame.from_ndarray(noise)
    path = write(tmp_path / "a.mp4", range(10), 1, "libx265", options, prepare=lambda *_: frame)
    start = read_packet_offsets(path)[6] - 1500
    path.write_bytes(zero_bytes(path.read_bytes(), start, start + 512))
    assert open_source(path, allow_damage=True).timeline.holes == ((5, 6),)


def test_avi_data_loss_field_case(data):
    cohort = Cohort.open(data / "field-cases/avi-hole/cohort", allow_damage=True)
    source = cohort.sources["h1"]
    times = source.get_sample_times()
    labelled = cohort.get_phase_indices("h1", times) >= 0
    assert times[labelled].tolist() == [*range(8), *range(13, 30)]
    seconds = np.array([round(frame[2].mean() / 8) for frame in source.read(times)])
    assert seconds[labelled].tolist() == times[labelled].tolist()


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "flv"])
@pytest.mark.parametrize(("fps", "gap"), [(25, 40), (25, 3), (1, 40)])
def test_timestamp_gap_is_marked(tmp_path, suffix, fps, gap):
    source = open_source(
        write(tmp_path / f"a.{suffix}", [*range(9 * fps), *range((9 + gap) * fps, (18 + gap) * fps)], fps)
    )
    times = source.get_sample_times()
    assert times.tolist() == list(range(18 + gap))
    assert [number_of(frame) for frame in source.read(times[[8, 9, 9 + gap]])] == [
        8 * fps,
        9 * fps - 1,
        (9 + gap) * fps,
    ]
    assert times[source.timeline.is_in_gap(times)].tolist() == list(range(9, 9 + gap))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "flv", "wmv", "mpg"])
def test_dropped_frames_and_variable_frame_rate_are_not_gaps(tmp_path, suffix):
    numbers = [*range(100), *range(103, 200), *range(200, 400, 10)]
    codec = {"wmv": "wmv2", "mpg": "mpeg2video"}.get(suffix, "libx264")
    assert open_source(write(tmp_path / f"a.{suffix}", numbers, codec=codec)).timeline.holes == ()


def test_gap_is_marked_in_results(surgnb, phase_model, tmp_path):
    path = write(tmp_path / "a.mp4", [*range(100), *range(1100, 1200)])
    assert surgnb("phase", "predict", phase_model, path, "--out", tmp_path / "out").status == 0
    samples = pd.read_csv(tmp_path / "out/samples/a.csv")
    assert samples.time[samples.damaged.isin(["yes", True])].tolist() == list(range(4, 44))


def test_corrupt_index_cache_entry_is_rebuilt(tmp_path, monkeypatch, empty_cache):
    monkeypatch.setattr("surgnb.core.cache.LARGE", 0)
    path = write(tmp_path / "a.mp4", range(30))
    expected = vars(open_source(path).index)
    entry = max(empty_cache.glob("indexes/*"), key=lambda path: path.stat().st_size)
    valid_entry = entry.read_bytes()
    for start in range(0, len(valid_entry) - 4, 23):
        entry.write_bytes(valid_entry[:start] + b"\xff\xfe" + valid_entry[start + 2 :])
        np.testing.assert_equal(vars(open_source(path).index), expected)
