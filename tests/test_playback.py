"""Playback modes, remuxes and proxies of the review page."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from field_coded_videos import write_field_coded
from numbered_videos import number_of, write
from PIL import Image
from reviewing import ReviewServer, launch_chromium, wait_until
from test_dicom import encode_video, write_dicom
from test_pixels import TISSUE, write_bt2020

from surgnb.review import playback
from surgnb.review.playback import ChunkPlaylist
from surgnb.video.codec.encoder import write_video
from surgnb.video.sources import open_source, read_frames

X264_PARAMETERS = {
    "open GOP": "open-gop=1:keyint=24:scenecut=0:b-adapt=0:bframes=3",
    "intra refresh": "intra-refresh=1:keyint=20:scenecut=0",
}


def write_chunks(path):
    playlist = ChunkPlaylist(open_source(path))
    playlist.write_missing_chunks()
    assert not playlist.error
    return playlist.chunks


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize("structure", X264_PARAMETERS)
def test_non_idr_keyframes_need_a_proxy(structure, suffix, tmp_path):
    path = write(tmp_path / f"case{suffix}", range(100), fps=10, options={"x264-params": X264_PARAMETERS[structure]})
    (chunk,) = write_chunks(path)
    assert chunk.mode == "proxy"
    assert [number_of(frame) for _, frame in read_frames(chunk.path, 10)] == list(range(100))


@pytest.mark.parametrize("options", [{"g": "24"}, {"g": "24", "bf": "0"}, {"g": "1"}, {}])
def test_closed_gop_mp4_plays_directly(options, tmp_path):
    assert (
        playback.select_playback_mode(open_source(write(tmp_path / "case.mp4", range(300), options=options)))
        == "direct"
    )


@pytest.mark.parametrize("suffix", [".mp4", ".ts"])
@pytest.mark.parametrize("structure", X264_PARAMETERS)
def test_recovery_points_decode_identical_frames(structure, suffix, tmp_path, monkeypatch):
    path = write(tmp_path / f"case{suffix}", range(1300), options={"x264-params": X264_PARAMETERS[structure]})
    source, times = playback.to_playback_source(open_source(path)), np.arange(1150, 1200, 3) / 25
    expected = list(open_source(path).read(times))
    monkeypatch.delattr(playback.Recording, "read")  # the fallback, which decodes from the start
    assert source.is_seekable
    np.testing.assert_array_equal([next(source.read(np.array([time]))) for time in times], expected)


@pytest.mark.parametrize("suffix", [".mkv", ".ts"])
def test_remux_drops_user_data(suffix, tmp_path):
    path = write(tmp_path / f"case{suffix}", range(50))
    (chunk,) = write_chunks(path)
    assert chunk.mode == "remux"
    assert b"x264 - core" in path.read_bytes() and b"x264 - core" not in chunk.path.read_bytes()
    assert [number_of(frame) for _, frame in read_frames(chunk.path, 25)] == list(range(50))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts", ".avi"])
def test_chunks_keep_the_display_aspect_ratio(suffix, tmp_path):
    def set_sample_aspect_ratio(frame, stream):
        if not stream.codec_context.is_open:
            stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        return frame

    path = write(tmp_path / f"case{suffix}", range(10), size=(72, 96), prepare=set_sample_aspect_ratio)
    with av.open(str(write_chunks(path)[0].path)) as container:
        stream = container.streams.video[0]
        assert Fraction(stream.width, stream.height) * (stream.sample_aspect_ratio or 1) == Fraction(16, 9)


def test_still_has_square_pixels(tmp_path):
    write_video(tmp_path / "case.mp4", np.zeros((2, 72, 96, 3), np.uint8), 5, Fraction(4, 3))
    assert Image.open(io.BytesIO(playback.render_still(open_source(tmp_path / "case.mp4"), 0))).size == (128, 72)


def test_hdr_proxy_is_tone_mapped(tmp_path):
    (chunk,) = write_chunks(write_bt2020(tmp_path / "case.mp4", "pq"))
    np.testing.assert_allclose(next(read_frames(chunk.path))[1][4, 4], TISSUE, atol=6)


def test_field_coded_recording_needs_a_proxy(tmp_path):
    (chunk,) = write_chunks(write_field_coded(tmp_path / "case.mp4", 30, "adaptive"))
    assert chunk.mode == "proxy" and len(open_source(chunk.path).timeline.shown) == 30


@pytest.mark.parametrize("name", ["case.dcm", "case.mp4"])
def test_dicom_file_is_never_served(name, tmp_path):
    (chunk,) = write_chunks(write_dicom(tmp_path / name, encode_video(tmp_path)))
    assert chunk.mode == "remux" and b"Synthetic" not in chunk.path.read_bytes()


def test_chromium_shows_the_frame_after_a_seek_past_30_seconds(tmp_path):
    for name, parameters in zip("ab", X264_PARAMETERS.values(), strict=True):
        write(tmp_path / "videos" / f"{name}.mp4", range(500), fps=10, options={"x264-params": parameters})
    write_dicom(tmp_path / "videos" / "c.dcm", write(tmp_path / "c.ts", range(500), fps=10).read_bytes())
    read_canvas = """(() => { const canvas = document.querySelector("canvas#picture, #picture canvas");
        const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return [canvas.height, canvas.width, Array.from(pixels.data)] })()"""
    with (
        ReviewServer(tmp_path / "videos", "--out", tmp_path / "out", "--parts", "none") as server,
        launch_chromium() as open_tab,
    ):
        window = open_tab()

        def read_frame_number():
            height, width, pixels = window.evaluate(read_canvas)
            return number_of(np.reshape(pixels, (height, width, 4))[..., :3])

        for name in "abc":
            wait_until(lambda name=name: server.get_json("pieces", video=name, time=0)["chunks"][0]["ready"], 60)
            window.open_url(server.get_page_url(name))
            window.wait_until_idle()
            window.press_keys("Escape")  # with no phases yet, the page asks for their names
            for seconds in 41, 35:
                window.seek_to(seconds)
                wait_until(lambda seconds=seconds: read_frame_number() == 10 * seconds)
            assert window.evaluate("document.querySelector('video').error") is None
            assert window.evaluate("document.querySelector('video').currentTime") == pytest.approx(35, abs=0.05)
