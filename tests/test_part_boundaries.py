"""Timestamps are continuous across the boundaries of a multipart recording."""

from fractions import Fraction

import numpy as np
import pytest
from numbered_videos import number_of, write
from test_parts import draw, needs_ffmpeg, run_ffmpeg, split_video

from surgnb import Cohort
from surgnb.core.errors import InputError, InputWarning
from surgnb.video.codec.encoder import write_video
from surgnb.video.multipart.concatenation import open_parts

INTRA_REFRESH = "intra-refresh=1:keyint=25:scenecut=0:repeat-headers=1"


@needs_ffmpeg
@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize("method", ["keys", "between", "seeking"])
@pytest.mark.parametrize("b_frame_count", [0, 3])
def test_intra_refresh_parts_yield_all_frames(b_frame_count, method, suffix, tmp_path):
    options = {"x264-params": f"{INTRA_REFRESH}:bframes={b_frame_count}"}
    original = write(tmp_path / "whole.mp4", range(300), options=options, size=(64, 192))
    source = open_parts(split_video(original, tmp_path / "case", suffix, method))
    assert [number_of(frame) for frame in source.read(source.get_sample_times(Fraction(25)))] == list(range(300))
    assert source.timeline_summary == (12, 25, 25) and not source.timeline.holes


@needs_ffmpeg
def test_intra_refresh_parts_are_joined_by_default(tmp_path):
    write_video(tmp_path / "drawn.mp4", draw(0), 10)
    run_ffmpeg(
        "-i",
        tmp_path / "drawn.mp4",
        "-x264-params",
        "intra-refresh=1:keyint=10:repeat-headers=1",
        tmp_path / "whole.mp4",
    )
    (tmp_path / "cohort").mkdir()
    split_video(tmp_path / "whole.mp4", tmp_path / "cohort" / "videos", ".ts", "keys")
    with pytest.warns(InputWarning, match="joined as one operation"):
        (source,) = Cohort.open(tmp_path / "cohort").sources.values()
    assert source.timeline_summary.duration == pytest.approx(12)


@needs_ffmpeg
def test_undecodable_leading_frames_become_gap(tmp_path):
    original = write(tmp_path / "whole.mp4", range(300), options={"x264-params": f"{INTRA_REFRESH}:bframes=0"})
    parts = split_video(original, tmp_path / "case", ".ts", "keys")
    source = open_parts([write(tmp_path / "other.ts", range(100)), *parts[1:]])
    with pytest.warns(InputWarning, match="cannot be decoded"):
        assert source.timeline_summary.duration == pytest.approx(12)
    assert len(source.timeline.holes) == 1
    assert number_of(next(source.read(np.array([6.0])))) == 150


def write_parts(directory, names):
    for index, name in enumerate(names):
        write(directory / f"{name}.mp4", range(25 * index, 25 * index + 25), start=-25 * index)


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (["001", "003", "004"], "002"),
        (["Ch1_001", "Ch1_002", "Ch1_005"], "Ch1_003"),
        (["part 09", "part 11"], "part 10"),
        (["MVI_1234", "MVI_1235", "MVI_1237"], "MVI_1236"),
        (["case7_01_20260115_103000", "case7_03_20260115_110000"], "case7_02"),
        (["2026-01-15_10-30-00_001", "2026-01-15_11-00-00_003"], "_002"),
        (["00000", "00002"], "00001"),
    ],
)
def test_missing_part_is_an_error(names, missing, surgnb, tmp_path):
    write_parts(tmp_path / "videos" / "case", names)
    assert surgnb("check", tmp_path, "--parts", "folder").refused(missing, "is missing")


@pytest.mark.parametrize(
    "names",
    [["007", "008", "009"], ["20260115_103000", "20260115_104500"], ["10-30-00", "11-00-00", "13-00-00"], ["a", "c"]],
)
def test_consecutive_or_unnumbered_parts_are_joined(names, tmp_path):
    write_parts(tmp_path / "videos" / "case", names)
    assert Cohort.open(tmp_path, parts="folder").sources["case"].timeline_summary.duration == len(names)


def test_listed_parts_may_skip_numbers(tmp_path):
    write_parts(tmp_path / "videos" / "case", ["001", "003"])
    with pytest.raises(InputError, match="is missing"):
        Cohort.open(tmp_path, parts="folder")
    (tmp_path / "videos.csv").write_text("video,path\ncase,videos/case/001.mp4\ncase,videos/case/003.mp4\n")
    assert Cohort.open(tmp_path).sources["case"].timeline_summary.duration == 2
