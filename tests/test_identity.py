"""Fingerprints match copies of a video, and never two different operations. benchmarks/identity.py is the larger test."""

import json
import shutil
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from surgnb.synthetic.scene import PHASES, SITES, plan_operation, render_frames
from surgnb.video.sources import open_source


def plan_synthetic_operation(seed, seconds=24, fps=4, size=(96, 72)):
    """Plan a synthetic operation. All seeds have the same site and phase timing."""
    phases = np.array(list(PHASES))[np.arange(seconds * fps) * len(PHASES) // (seconds * fps)]
    return plan_operation(np.random.default_rng(seed), phases, fps, size, SITES["first"], 0.3)


def render_operation(*arguments, **options):
    return list(render_frames(plan_synthetic_operation(*arguments, **options)))


def encode_source(path, frames, fps=4, size=None, codec="libx264", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    width, height = size or frames[0].shape[1::-1]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, Fraction(fps), options, width=width, height=height, pix_fmt="yuv420p")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return open_source(path)


def remux_source(original, path):
    with av.open(str(original)) as source, av.open(str(path), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                target.mux(packet)
    return open_source(path)


def write_frame_directory(path, frames, step, fps=4):
    path.mkdir()
    for number in range(0, len(frames), step):
        Image.fromarray(frames[number]).resize((80, 80)).save(path / f"{number}.jpg")
    return open_source(path, fps)


def is_recognized(candidate, *references):
    from surgnb.video.fingerprint import compute_video_fingerprint, matches_any_fingerprint

    return matches_any_fingerprint(
        candidate, json.loads(json.dumps([compute_video_fingerprint(source) for source in references]))
    )


def find_false_matches(sources):
    """Return the matches among `sources`, from both `find_duplicate_videos` and `matches_any_fingerprint`."""
    from surgnb.video.fingerprint import compute_video_fingerprint, find_duplicate_videos, matches_any_fingerprint

    fingerprints = [compute_video_fingerprint(source) for source in sources]
    return find_duplicate_videos([{str(index): source} for index, source in enumerate(sources)]) + [
        index
        for index, source in enumerate(sources)
        if matches_any_fingerprint(source, fingerprints[:index] + fingerprints[index + 1 :])
    ]


COPIES = {
    "remuxed": lambda directory, frames: remux_source(directory / "original.mp4", directory / "copy.mkv"),
    "smaller and coarser": lambda directory, frames: encode_source(
        directory / "copy.mp4", frames, size=(64, 48), crf="30"
    ),
    "another codec": lambda directory, frames: encode_source(directory / "copy.avi", frames, codec="mpeg4"),
    "faster": lambda directory, frames: encode_source(directory / "copy.ts", np.repeat(frames, 6, axis=0), fps=24),
    "slower and half a second early": lambda directory, frames: encode_source(
        directory / "copy.mp4", frames[2::4], fps=1
    ),
    "trimmed at both ends": lambda directory, frames: encode_source(directory / "copy.mp4", frames[9:-6]),
    "a frame every four seconds": lambda directory, frames: write_frame_directory(directory / "copy", frames, 16),
}


@pytest.mark.parametrize("kind", COPIES)
def test_copy_matches_in_both_directions(kind, tmp_path):
    frames = render_operation(0)
    original, other = (
        encode_source(tmp_path / "original.mp4", frames),
        encode_source(tmp_path / "other.mp4", render_operation(1)),
    )
    copy = COPIES[kind](tmp_path, frames)
    assert is_recognized(copy, other, original) and is_recognized(original, other, copy)
    assert not is_recognized(copy, other) and not is_recognized(other, copy)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [("a.mp4", "libx264", {}), ("a.mkv", "libx264", {}), ("a.avi", "libx264", {}), ("a.avi", "mpeg4", {"bf": "2"})],
)
def test_seek_thumbnails_returns_requested_frames(name, codec, options, tmp_path):
    from numbered_videos import number_of, write

    from surgnb.video.fingerprint import seek_thumbnails

    path = write(tmp_path / name, range(1500), codec=codec, options=options | {"g": "100"})
    times = np.array([0, 0.5, 4, 20.25, 20.5, 41, 59.5])
    thumbnails = list(seek_thumbnails(path, times))
    np.testing.assert_allclose([number_of(frame) / 25 for _, frame in thumbnails], times, atol=0.13)
    np.testing.assert_allclose(
        [time for time, _ in thumbnails], [number_of(frame) / 25 for _, frame in thumbnails], atol=0.09
    )


def test_duplicate_search_does_not_index_long_recordings(tmp_path):
    from surgnb.video.fingerprint import find_duplicate_videos

    frames = render_operation(0, 60, 20, (64, 48))
    first = {"a": encode_source(tmp_path / "a.mp4", frames, 20, g="50")}
    second = {
        "copy": encode_source(tmp_path / "copy.mp4", frames[50:], 20, (80, 60), g="70"),
        "other": encode_source(tmp_path / "other.mp4", render_operation(1, 60, 20, (64, 48)), 20),
        "longer": encode_source(tmp_path / "longer.mp4", frames + frames[:400], 20),
    }
    assert find_duplicate_videos([first, second]) == [("a", "copy")]
    assert not any("index" in vars(source) for source in (first | second).values())
    assert 0 == len(vars(second["longer"]).get("codes", ())) < len(second["other"].codes) < len(second["copy"].codes)


@pytest.mark.parametrize(("seconds", "size", "count"), [(2, (64, 48), 40), (16, (96, 72), 12)])
def test_operations_from_same_generator_do_not_match(seconds, size, count, tmp_path):
    assert not find_false_matches(
        [encode_source(tmp_path / f"{seed}.mp4", render_operation(seed, seconds, size=size)) for seed in range(count)]
    )


@pytest.mark.parametrize("start", ["still", "moving"])
def test_operations_with_shared_border_and_opening_do_not_match(start, tmp_path):
    """They share a black border, a panel of captions and the first two thirds of their time."""
    rows, columns = np.ogrid[-1:1:72j, -1.33:1.33:96j]
    inside = (rows**2 + columns**2 < 0.7)[..., None]
    surround = np.zeros((72, 96, 3), np.uint8)
    surround[:, :16] = np.random.default_rng(0).integers(256, size=(9, 2, 3)).repeat(8, axis=0).repeat(8, axis=1)
    idle = [surround] * 96 if start == "still" else render_operation(99)
    videos = [idle + [np.where(inside, frame, surround) for frame in render_operation(seed, 12)] for seed in range(6)]
    sources = [encode_source(tmp_path / f"{number}.mp4", video) for number, video in enumerate(videos)]
    assert not find_false_matches(sources)
    assert is_recognized(encode_source(tmp_path / "copy.mkv", videos[0], size=(128, 96)), *sources)


def test_fixed_camera_trials_do_not_match(tmp_path):
    """The camera is fixed and the background is the same. Only the instrument motion differs."""
    fixed_scene, still = plan_synthetic_operation(0), np.zeros(96)
    fixed_scene = replace(fixed_scene, camera=0 * fixed_scene.camera, haze=still, blur=still)
    videos = [
        list(render_frames(replace(fixed_scene, motion=plan_synthetic_operation(seed).motion))) for seed in range(12)
    ]
    sources = [encode_source(tmp_path / f"{number}.mp4", video) for number, video in enumerate(videos)]
    assert not find_false_matches(sources)
    assert is_recognized(encode_source(tmp_path / "copy.mkv", videos[0], size=(128, 96)), *sources)


def test_four_frame_videos_with_small_differences_do_not_match(tmp_path):
    from numbered_videos import write

    first_numbers = [0, 1, 11, 21, 64, 65, 75, 85]
    assert not find_false_matches(
        [open_source(write(tmp_path / f"{n}.mp4", range(n, n + 4), fps=1)) for n in first_numbers]
    )


def test_static_videos_match_only_by_content_hash(tmp_path):
    rng, scene = np.random.default_rng(0), render_operation(0, 2)[0] // 2
    frames = [np.zeros_like(scene)] * 2 + [scene] * 2
    videos = [[frame + rng.integers(8, size=scene.shape, dtype=np.uint8) for _ in range(60)] for frame in frames]
    sources = [encode_source(tmp_path / f"{number}.mp4", video, crf="12") for number, video in enumerate(videos)]
    assert not find_false_matches(sources)
    assert is_recognized(open_source(shutil.copy(sources[0].path, tmp_path / "renamed.mp4")), *sources)


def test_feature_files_match_by_values(tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 30, 4))
    for name, rows in {"a": values[0], "b": values[1], "copy": np.asfortranarray(values[0], np.float32)}.items():
        np.save(tmp_path / f"{name}.npy", rows)
    a, b, copy = (open_source(tmp_path / f"{name}.npy", 1) for name in ("a", "b", "copy"))
    assert is_recognized(copy, b, a) and not is_recognized(b, a, copy)


def test_bare_content_hash_is_accepted_as_fingerprint(operations, tmp_path):
    from surgnb.video.fingerprint import matches_any_fingerprint

    np.save(tmp_path / "a.npy", np.eye(3))
    sources = [open_source(path, 1) for path in (*sorted(operations.glob("videos/*"))[:2], tmp_path / "a.npy")]
    assert [
        matches_any_fingerprint(source, [sources[0].hash_content(), sources[2].hash_content()]) for source in sources
    ] == [1, 0, 1]


def test_fingerprint_is_short_anonymous_and_cached(tmp_path, monkeypatch):
    from surgnb.video import fingerprint

    monkeypatch.setattr("surgnb.core.cache.LARGE", 0)
    source = encode_source(tmp_path / "Jane Doe.mp4", render_operation(0))
    text = fingerprint.compute_video_fingerprint(source)
    assert len(text) < 2500 and text.isascii() and "Doe" not in text
    monkeypatch.setattr(fingerprint, "read_thumbnails", pytest.fail)
    assert fingerprint.compute_video_fingerprint(open_source(source.path)) == text


def test_perceptual_hash_is_stable():
    from surgnb.video.fingerprint import compute_perceptual_hash

    frame = np.arange(24 * 24).reshape(24, 24, 1).repeat(3, axis=2) ** 2 % 251
    assert compute_perceptual_hash(frame.astype(np.uint8)).tobytes().hex()[:16] == "1b2d97e38c897dab"


def test_all_readable_awkward_videos_match_themselves(data):
    expected = json.loads((data / "awkward-videos/expected.json").read_text())
    readable = [data / "awkward-videos" / name for name, samples in expected.items() if samples != "error"]
    assert len(readable) > 20 and all(is_recognized(open_source(path), open_source(path)) for path in readable)


def test_real_operations_match_after_reencoding(data, tmp_path):
    directories = [open_source(path, 25) for path in sorted((data / "cholec80-frames/frames").iterdir())]
    for directory in directories[:2]:
        frames = list(directory.read(directory.get_sample_times()))
        copy = encode_source(
            tmp_path / f"{directory.path.name}.mp4", frames, "1/4", (128, 72), crf="34", preset="ultrafast"
        )
        assert [is_recognized(copy, other) for other in directories] == [other is directory for other in directories]


@pytest.fixture
def make_leaky_cohort(tmp_path):
    """Return a function that writes a cohort in which `again` is `v0` at another size and quality."""

    def make_cohort(splits):
        names = ["v0", "v1", "v2", "again"]
        for seed in range(3):
            encode_source(tmp_path / f"cohort/videos/v{seed}.mp4", render_operation(seed))
        encode_source(tmp_path / "cohort/videos/again.mkv", render_operation(0), size=(128, 96), crf="30")
        rows = zip(names, splits, ["expert", "novice"] * 2, strict=True)
        (tmp_path / "cohort/videos.csv").write_text(
            "video,split,skill\n" + "".join(f"{','.join(row)}\n" for row in rows)
        )
        labels = "".join(f"{name},Open,0,12\n{name},Cut,12,24\n" for name in names)
        (tmp_path / "cohort/phases.csv").write_text("video,phase,start,end\n" + labels)
        return tmp_path / "cohort"

    return make_cohort


@pytest.mark.parametrize("command", ["check", "phase train", "skill train", "phase compare"])
def test_reencoded_copy_across_splits_is_rejected(command, surgnb, make_leaky_cohort, tiny_backbone, tmp_path):
    cohort = make_leaky_cohort(["train", "train", "val", "test"])
    options = [] if command == "check" else ["--out", tmp_path / "out", "--backbone", tiny_backbone, "--epochs", 1]
    options += ["--folds", 1, "--models", "opera-plus"] if "compare" in command else []
    assert surgnb(*command.split(), cohort, *options).refused("v0 (train) and again (test) are the same recording")


def test_random_folds_reject_duplicate_videos(surgnb, make_leaky_cohort, tiny_backbone, tmp_path):
    options = ["--backbone", tiny_backbone, "--epochs", 1, "--folds", 4, "--models", "opera-plus"]
    assert surgnb("phase", "compare", make_leaky_cohort([""] * 4), "--out", tmp_path / "out", *options).refused(
        "same recording"
    )


def test_reencoded_copy_in_target_cohort_is_rejected(surgnb, tiny_backbone, tmp_path):
    for name, seeds, size in ("source", [0, 1], None), ("target", [0], (128, 96)):
        for seed in seeds:
            encode_source(tmp_path / f"{name}/videos/v{seed}.mp4", render_operation(seed), size=size)
        labels = "".join(f"v{seed},Open,0,12\nv{seed},Cut,12,24\n" for seed in seeds)
        (tmp_path / name / "phases.csv").write_text("video,phase,start,end\n" + labels)
    options = ["--target", tmp_path / "target", "--out", tmp_path / "out", "--backbone", tiny_backbone, "--epochs", 1]
    assert surgnb("phase", "train", tmp_path / "source", *options).refused("in both cohorts")
