"""Frames are read as a player displays them: aspect ratio, HDR and field coding."""

from fractions import Fraction

import av
import numpy as np
import pandas as pd
import pytest
from field_coded_videos import FIRST_LUMA, write_field_coded
from numbered_videos import write

from surgnb.core.cache import compute_digest
from surgnb.video.codec.encoder import write_video
from surgnb.video.fingerprint import read_thumbnails
from surgnb.video.live import iter_live_frames
from surgnb.video.loader import RESIZE_METHOD, compute_sampling_key, get_cached_frames
from surgnb.video.multipart.concatenation import open_parts
from surgnb.video.sources import open_source, read_frames

TISSUE = np.array([170, 70, 55])
TRANSFERS = {"hlg": 18, "pq": 16, "wide-gamut sdr": 14}


def write_bt2020(path, transfer):
    """Write TISSUE as 10-bit BT.2020, with SDR white at 203 cd/m2 (ITU-R BT.2087, BT.2100 and BT.2408)."""
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    light, weights = to_bt2020 @ (TISSUE / 255) ** 2.4, np.array([0.2627, 0.6780, 0.0593])
    if transfer == "pq":
        power = (light * 0.0203) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    elif transfer == "hlg":
        scene = 0.203 * light * (0.203 * weights @ light) ** (-1 / 6)
        assert scene.max() < 1 / 10  # where the curve is still within 0.2% of the square root
        signal = np.sqrt(3 * scene)
    else:
        signal = light ** (1 / 2.4)
    luma = weights @ signal
    values = 64 + 876 * luma, 512 + 896 * (signal[2] - luma) / 1.8814, 512 + 896 * (signal[0] - luma) / 1.4746
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 5, {"qp": "1"}, width=64, height=64, pix_fmt="yuv420p10le")
        encoder = stream.codec_context
        encoder.color_trc, encoder.color_primaries, encoder.colorspace = TRANSFERS[transfer], 9, 9
        for _ in range(10):
            frame = av.VideoFrame(64, 64, "yuv420p10le")
            for plane, value in zip(frame.planes, values, strict=True):
                plane.update(np.full(plane.buffer_size // 2, round(value), "<u2"))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("transfer", TRANSFERS)
def test_bt2020_is_converted_to_sdr_by_every_reader(transfer, tmp_path):
    path = write_bt2020(tmp_path / "case.mkv", transfer)
    source, times = open_source(path), np.array([1.0])
    frames = {
        "samples": next(read_frames(path))[1],
        "stored": get_cached_frames(source, times, (8, 8))[0],
        "thumbnail": next(read_thumbnails(source, times))[1],
        "live": next(iter_live_frames(str(path), Fraction(1), "matroska")),
    }
    for reader, frame in frames.items():
        np.testing.assert_allclose(frame[4, 4], TISSUE, atol=5, err_msg=reader)


def test_cache_key_changes_only_for_converted_recordings(tmp_path):
    hdr, sdr = write_bt2020(tmp_path / "hdr.mp4", "hlg"), write(tmp_path / "sdr.mp4", range(10), fps=5)

    def has_version_2_key(paths):
        source, times = open_parts(paths), np.array([0.0])
        key = compute_digest(
            source.hash_content(times), source.timeline.find_frame_indices(times), False, (8, 8), RESIZE_METHOD, 2
        )
        return compute_sampling_key(source, times, (8, 8)) == key

    assert [has_version_2_key(paths) for paths in ([sdr], [hdr], [sdr, hdr])] == [True, False, False]


def test_hdr_user_file(data):
    directory = data / "user-files" / "hdr"
    expected = pd.read_csv(directory / "expected.csv")[["red", "green", "blue"]].to_numpy()[0]
    _, frame = next(read_frames(directory / "cohort" / "videos" / "hlg1.mov"))
    np.testing.assert_allclose(frame.mean(axis=(0, 1)), expected, atol=35)


def get_lumas(frames):
    """Return the luma of each grey frame, by comparison with FFmpeg's own conversion of every luma."""
    planes = [np.full((24, 16), 128, np.uint8) for _ in range(236)]
    for luma, plane in enumerate(planes):
        plane[:16] = luma
    levels = np.array(
        [av.VideoFrame.from_ndarray(plane, "yuv420p").to_ndarray(format="rgb24").mean() for plane in planes]
    )
    return [int(np.abs(levels - frame.mean()).argmin()) for frame in frames]


@pytest.mark.parametrize("suffix", [".ts", ".mp4", ".mkv"])
@pytest.mark.parametrize("layout", ["field per packet", "frame per packet", "adaptive"])
@pytest.mark.parametrize("allow_damage", [False, True])
def test_field_coded_h264_has_one_frame_for_two_fields(suffix, layout, allow_damage, tmp_path):
    source = open_source(write_field_coded(tmp_path / f"case{suffix}", 60, layout), allow_damage=allow_damage)
    assert source.timeline_summary == (2.4, 25, 25) and not source.timeline.holes
    assert get_lumas(source.read(source.get_sample_times(Fraction(25)))) == list(range(FIRST_LUMA, FIRST_LUMA + 60))
    assert get_lumas(source.read(source.get_sample_times())) == [FIRST_LUMA, FIRST_LUMA + 25, FIRST_LUMA + 50]


def test_long_field_coded_mp4_counts_frames_and_seeks(tmp_path):
    source = open_source(write_field_coded(tmp_path / "case.mp4", 1300))
    assert source.timeline_summary == (52, 25, 25)
    assert get_lumas(source.read(np.array([50.0]))) == [FIRST_LUMA + 1250 % 200]


def test_field_coded_parts_and_live_stream(tmp_path):
    paths = [write_field_coded(tmp_path / f"{number}.ts", 30) for number in (1, 2)]
    source = open_parts(paths)
    assert source.timeline_summary == (2.4, 25, 25)
    assert get_lumas(source.read(source.get_sample_times())) == [FIRST_LUMA, FIRST_LUMA + 25, FIRST_LUMA + 20]
    assert get_lumas(iter_live_frames(str(paths[0]), Fraction(1), "mpegts")) == [FIRST_LUMA, FIRST_LUMA + 25]


def test_field_coded_user_files(data):
    directory = data / "user-files" / "field-coded"
    for row in pd.read_csv(directory / "expected.csv").itertuples():
        (path,) = (directory / "cohort" / "videos").glob(f"{row.video}.*")
        assert open_source(path).timeline_summary.fps == row.fps
        expected = [row.luma_of_frame_0 + row.luma_step * number for number in range(row.frame_count)]
        assert get_lumas(frame for _, frame in read_frames(path, row.fps)) == expected


@pytest.mark.parametrize(("rotation", "expected"), [(0, "4/3"), (90, "3/4"), (180, "4/3"), (270, "3/4")])
def test_sample_aspect_ratio_follows_rotation(rotation, expected, tmp_path):
    def set_geometry(frame, stream):
        if not stream.codec_context.is_open:
            stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
            stream.set_display_rotation(rotation)
        return frame

    source = open_source(write(tmp_path / "case.mp4", range(3), prepare=set_geometry))
    assert source.sample_aspect_ratio == Fraction(expected)


def test_encoder_writes_sample_aspect_ratio(tmp_path):
    write_video(tmp_path / "case.mp4", np.zeros((2, 48, 64, 3), np.uint8), 5, Fraction(4, 3))
    with av.open(str(tmp_path / "case.mp4")) as container:
        assert container.streams.video[0].display_aspect_ratio == Fraction(16, 9)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_start_offset_is_the_delay_of_video_after_audio(suffix, tmp_path):
    with av.open(str(path := tmp_path / f"case{suffix}"), "w") as container:
        video, audio = container.add_stream("libx264", 10, width=16, height=16), container.add_stream("ac3", 48_000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 144_000), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 48_000, 0
        container.mux(audio.encode(silence) + audio.encode())
        for number in range(15, 30):
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            frame.pts, frame.time_base = number, Fraction(1, 10)
            container.mux(video.encode(frame))
        container.mux(video.encode())
    assert open_source(path).start_offset == pytest.approx(1.5, abs=0.01)
    assert open_source(write(tmp_path / f"silent{suffix}", range(5))).start_offset == 0
