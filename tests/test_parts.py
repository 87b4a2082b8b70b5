"""Multipart recordings, and discovery in nested archive directories."""

import json
import shutil
import subprocess
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

import av
import numpy as np
import pandas as pd
import pytest
from numbered_videos import number_of, write

from surgnb import Cohort, InputError, PhaseRecognizer, read_frames
from surgnb.cohort.discovery.videos import find_media_paths
from surgnb.synthetic.scene import SITES, plan_operation, render_frames
from surgnb.video.codec.encoder import write_video
from surgnb.video.multipart.continuity import JoinDecision, decide_joins
from surgnb.workflow.results.directory import read_manifest
from surgnb.workflow.results.paths import get_source_names

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="splits files with ffmpeg")


def run_ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-v", "error", *map(str, arguments)], check=True)


def draw(seed, count=120):
    plan = plan_operation(np.random.default_rng(seed), np.full(count, "Suturing"), 10, (96, 72), SITES["first"], 0.5)
    return list(render_frames(plan))


@pytest.fixture(scope="module")
def scenes():
    return [draw(seed) for seed in range(3)]


def write_videos(directory, files):
    for name, frames in files.items():
        write_video(directory / f"{name}.mp4", frames, 10)
    return directory


def read_part_names(output_directory):
    table = pd.read_csv(output_directory / "recordings.csv", dtype=str)
    table["video"] = table.video.map(get_source_names(read_manifest(output_directory)))
    return {
        name: [path.replace("\\", "/").rsplit("/")[-1] for path in rows.path] for name, rows in table.groupby("video")
    }


def split_video(original, directory, suffix, method):
    """Split a 12 s video with GOPs of about 2 s into three files, without re-encoding."""
    directory.mkdir()
    if method == "seeking":
        for number, (start, length) in enumerate([(0, 3.32), (3.32, 4.2), (7.52, 9)]):
            run_ffmpeg("-ss", start, "-i", original, "-t", length, "-c", "copy", directory / f"{number}{suffix}")
    else:
        segments = ["-f", "segment", "-segment_times", "3.32,7.52", "-reset_timestamps", int(method != "one clock")]
        run_ffmpeg(
            "-i",
            original,
            "-c",
            "copy",
            *segments,
            "-break_non_keyframes",
            int(method != "keys"),
            directory / f"%d{suffix}",
        )
    return sorted(directory.iterdir())


@needs_ffmpeg
@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize("method", ["keys", "between", "one clock", "seeking"])
def test_parts_yield_same_frames_as_original(method, suffix, tmp_path):
    original = write(tmp_path / "whole.mp4", range(300), options={"g": "49", "sc_threshold": "0"})
    split_video(original, tmp_path / "case", suffix, method)
    (tmp_path / "videos.csv").write_text("video,path\n" + "".join(f"a,case/{part}{suffix}\n" for part in range(3)))
    source = Cohort.open(tmp_path).sources["a"]
    assert [number_of(frame) for frame in source.read(source.get_sample_times(Fraction(25)))] == list(range(300))
    assert source.timeline_summary == (12, 25, 25) and not source.timeline.holes


@needs_ffmpeg
@pytest.mark.parametrize("method", ["keys", "between", "seeking"])
def test_parts_are_detected_for_each_split_method(method, scenes, tmp_path):
    write_videos(tmp_path, {"drawn": scenes[0]})
    run_ffmpeg("-i", tmp_path / "drawn.mp4", "-g", 20, tmp_path / "whole.mp4")
    split_video(tmp_path / "whole.mp4", tmp_path / "case", ".mkv", method)
    with pytest.warns(match="joined as one operation"):
        assert Cohort.open(tmp_path / "case").videos.duration.to_dict() == {"0": pytest.approx(12)}


@needs_ffmpeg
def test_real_clip_parts_are_joined_only_within_a_clip(data, tmp_path):
    for number in 2, 3:
        clip = data / f"cholec80-clips/clip{number}.mp4"
        run_ffmpeg("-i", clip, "-c", "copy", "-f", "segment", "-segment_time", 9, tmp_path / f"{number}_%d.mp4")
    with pytest.warns(match="joined as one operation"):
        assert Cohort.open(tmp_path).videos.duration.round().to_dict() == {"2_0": 32, "3_0": 32}


def test_parts_with_different_sizes_codecs_and_start_times(tmp_path):
    write(tmp_path / "a/part9.ts", range(60), start=9000)
    write(tmp_path / "a/part10.avi", range(60, 110), start=-60, codec="mpeg4", size=(128, 192))
    write(tmp_path / "a/part11.mp4", range(110, 150), start=-110)
    source = Cohort.open(tmp_path, parts="folder").sources["a"]
    assert [number_of(frame) for frame in source.read(source.get_sample_times())] == [0, 25, 50, 75, 100, 125]


@pytest.mark.parametrize(("suffix", "codec"), [(".ts", "libx264"), (".mpg", "mpeg2video")])
@pytest.mark.parametrize("start", [0, 9000])
def test_concatenated_file_with_timestamp_restart_and_size_change(suffix, codec, start, tmp_path):
    first = write(tmp_path / f"one{suffix}", range(60), codec=codec, start=start)
    second = write(tmp_path / f"two{suffix}", range(60, 150), codec=codec, start=-60, size=(128, 192))
    (joined := tmp_path / f"joined{suffix}").write_bytes(first.read_bytes() + second.read_bytes())
    with pytest.warns(match="timestamps restart at 0:00:02"):
        assert [number_of(frame) for _, frame in read_frames(joined)] == [0, 25, 50, 75, 100, 125]


def test_corruption_in_later_part_is_rejected_or_marked(scenes, tmp_path):
    write_videos(tmp_path / "a", {"1": scenes[0]})
    write_video(path := tmp_path / "a/2.mkv", scenes[1], 10)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(InputError, match=r"2\.mkv.*damaged"):
        Cohort.open(tmp_path, parts="folder")
    with pytest.warns(match="damaged"):
        gaps = Cohort.open(tmp_path, parts="folder", allow_damage=True).sources["a"].timeline.holes
    assert gaps and gaps[0][0] > 12


@pytest.fixture(scope="module")
def lossless(operations, tmp_path_factory):
    """One operation as a single file, and as three parts with identical pixels."""
    directory = tmp_path_factory.mktemp("lossless")
    frames = [frame for _, frame in read_frames(operations / "videos/case06.mp4", rate=2)]
    (directory / "Lovelace").mkdir()
    for name, part_frames in {
        "whole": frames,
        "Lovelace/1": frames[:25],
        "Lovelace/2": frames[25:52],
        "Lovelace/10": frames[52:],
    }.items():
        with av.open(str(directory / f"{name}.mp4"), "w") as container:
            stream = container.add_stream("libx264", 2, {"qp": "0"}, width=96, height=72)
            for frame in part_frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
            container.mux(stream.encode())
    return directory


def test_parts_give_same_predictions_as_original(surgnb, phase_model, lossless, tmp_path):
    inputs = [lossless / "whole.mp4", lossless / "Lovelace"]
    surgnb("phase", "predict", phase_model, inputs[0], "--out", tmp_path / "whole")
    assert (
        surgnb("phase", "predict", phase_model, inputs[1], "--parts", "folder", "--out", tmp_path, "--no-images").status
        == 0
    )
    original = pd.read_csv(tmp_path / "whole/samples/whole.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "samples/1.csv"), original)
    assert read_part_names(tmp_path) == {"Lovelace": ["1.mp4", "2.mp4", "10.mp4"]}
    assert pd.read_csv(tmp_path / "recordings.csv").start.tolist() == [0, 12.5, 26]
    assert not any("Lovelace" in page.name + page.read_text(encoding="utf-8") for page in tmp_path.glob("*.html"))
    lines = surgnb("phase", "stream", phase_model, inputs[1], "--parts", "folder").out.splitlines()
    assert [json.loads(line)["phase"] for line in lines] == original.phase.tolist()
    recognizer, parts = PhaseRecognizer.load(phase_model), [inputs[1] / f"{number}.mp4" for number in (1, 2, 10)]
    assert recognizer.predict(parts).segments.equals(recognizer.predict(inputs[0]).segments)


def test_multipart_fingerprint_matches_original(lossless, tmp_path):
    from surgnb.video.fingerprint import compute_video_fingerprint, matches_any_fingerprint
    from surgnb.video.multipart.concatenation import open_parts

    original, parts = open_parts(lossless / "whole.mp4"), [lossless / f"Lovelace/{number}.mp4" for number in (1, 2, 10)]
    assert matches_any_fingerprint(
        open_parts(parts), [compute_video_fingerprint(original)]
    ) and matches_any_fingerprint(original, [compute_video_fingerprint(open_parts(parts))])
    assert open_parts(parts).hash_content() != open_parts([parts[0], parts[2], parts[1]]).hash_content()


@pytest.fixture
def archive(scenes, tmp_path):
    files = {"03/11/Ch1_001": scenes[0][:50], "03/11/Ch1_002": scenes[0][50:], "03/11/Ch1_003": scenes[1]}
    return write_videos(tmp_path / "archive", files | {"04/11/Ch1_001": scenes[2]})


def test_archive_discovery_joins_and_names_recordings(surgnb, phase_model, archive, tmp_path):
    predict = ["phase", "predict", phase_model]
    outcome = surgnb(*predict, archive, "--out", tmp_path / "all")
    assert outcome.status == 0 and "joined as one operation: 03-11-Ch1_001" in outcome.err
    expected = {
        "03-11-Ch1_001": ["Ch1_001.mp4", "Ch1_002.mp4"],
        "03-11-Ch1_003": ["Ch1_003.mp4"],
        "04-11-Ch1_001": ["Ch1_001.mp4"],
    }
    assert read_part_names(tmp_path / "all") == expected
    surgnb(*predict, *sorted(archive.rglob("*.mp4"), reverse=True), "--out", tmp_path / "files")
    assert read_part_names(tmp_path / "files") == {
        name.replace("03-11-Ch1_003", "Ch1_003"): names for name, names in expected.items()
    }
    assert "joined" not in surgnb(*predict, archive, "--parts", "none", "--out", tmp_path / "none").err
    assert len(read_part_names(tmp_path / "none")) == 4
    assert surgnb(*predict, archive, "--parts", "all", "--out", tmp_path / "bad").refused("--parts", "folder")
    assert surgnb("phase", "stream", phase_model, archive).refused("contains 3 operations")


def test_result_name_cannot_be_reused_for_different_parts(surgnb, phase_model, archive, tmp_path):
    predict = ["phase", "predict", phase_model, archive / "03", "--parts", "folder", "--out", tmp_path / "out"]
    assert surgnb(*predict).status == 0
    shutil.copy(archive / "04/11/Ch1_001.mp4", archive / "03/11/Ch1_004.mp4")
    assert surgnb(*predict).refused("other recordings called Ch1_001")


def test_discovery_skips_symlink_loops_stills_and_result_videos(archive):
    (archive / "03/loop").symlink_to(archive)
    (archive / "stills").mkdir()
    (archive / "stills/0001.jpg").touch()
    shutil.copytree(archive / "04/11", archive / "results/attention")
    (archive / "results/prediction.json").write_text('{"files": {"attention/Ch1_001.mp4": []}}')
    with pytest.warns(match="not used"):
        assert len(Cohort.open(archive, parts="none").videos) == 4


def test_cohort_joins_parts_or_rejects_inconsistent_metadata(surgnb, archive):
    (archive / "phases.csv").write_text("video,phase,start,end\n03/11/Ch1_001,Open,0,12\nCh1_003,Open,0,12\n")
    outcome = surgnb("check", archive)
    assert outcome.status == 0 and "3 videos" in outcome.out and "joined" in outcome.err
    (archive / "phases.csv").write_text("video,phase,start,end\n03/11/Ch1_001,Open,0,5\nCh1_002,Open,0,7\n")
    assert "labels cover 100.0%" in surgnb("check", archive).out
    (archive / "phases.csv").write_text("video,phase,start\na,Open,0\n")
    table = "video,path,split\na,03/11/Ch1_001.mp4,train\n{},03/11/Ch1_002.mp4,{}\n"
    (archive / "videos.csv").write_text(table.format("b", "test"))
    assert surgnb("check", archive).refused("b continues a", "--parts none")
    assert surgnb("check", archive, "--parts", "none").status == 0
    (archive / "videos.csv").write_text(table.format("a", "test"))
    assert surgnb("check", archive).refused("row 3", "split")
    (archive / "videos.csv").write_text(table.format("a", ""))
    assert "0:00:12 in all" in surgnb("check", archive).out


def test_train_predict_and_evaluate_on_multipart_cohort(surgnb, operations, tiny_backbone, tmp_path):
    cohort, model, output_directory = tmp_path / "cohort", tmp_path / "model", tmp_path / "out"
    for path in (operations / "videos").glob("*.mp4"):
        frames = [frame for _, frame in read_frames(path, rate=2)]
        write_video(cohort / "videos" / path.stem / "1.mp4", frames[:31], 2)
        write_video(
            cohort / "videos" / path.stem / "2.mp4", [frame.repeat(2, 0).repeat(2, 1) for frame in frames[31:]], 2
        )
    shutil.copy(operations / "phases.csv", cohort)
    pd.read_csv(operations / "videos.csv").drop(columns="path", errors="ignore").to_csv(
        cohort / "videos.csv", index=False
    )
    assert surgnb("phase", "train", cohort, "--backbone", tiny_backbone, "--epochs", 1, "--out", model).status == 0
    (cohort / "videos.csv").unlink()
    assert surgnb("phase", "predict", model, cohort, "--parts", "folder", "--out", output_directory).status == 0
    assert (
        read_part_names(output_directory)["case06"] == ["1.mp4", "2.mp4"]
        and surgnb("phase", "evaluate", output_directory, cohort).status == 0
    )
    table = PhaseRecognizer.load(model).predict_batch(Cohort.open(cohort, parts="folder"), tmp_path / "again")
    assert len(table) == 6


def test_skill_prediction_and_overlay_span_parts_of_different_sizes(
    surgnb, operations, tiny_backbone, scenes, tmp_path
):
    larger = [frame.repeat(2, 0).repeat(2, 1) for frame in scenes[0][50:]]
    case = write_videos(tmp_path / "case", {"1": scenes[0][:50], "2": larger})
    small = ["--backbone", tiny_backbone, "--epochs", 1, "--width", 4]
    assert surgnb("skill", "train", operations, *small, "--out", tmp_path / "model").status == 0
    assert surgnb("skill", "predict", tmp_path / "model", case, "--video", "--out", case / "out").status == 0
    assert read_part_names(case / "out") == {"1": ["1.mp4", "2.mp4"]}
    assert len(list(read_frames(case / "out/attention/1.mp4"))) == 12


def test_multipart_page_shows_ground_truth(surgnb, phase_model, archive, tmp_path):
    (archive / "phases.csv").write_text("video,phase,start,end\n03/11/Ch1_001,Suturing,0,12\n")
    outcome = surgnb("phase", "predict", phase_model, archive, "--out", tmp_path / "out")
    assert outcome.status == 0 and "could not be read" not in outcome.err
    assert "Truth" in (tmp_path / "out/Ch1_001 (1).html").read_text(encoding="utf-8")


@pytest.mark.parametrize("screen", ["black", "card", "noisy card"])
@pytest.mark.parametrize("frames", [2, 20])
def test_operations_separated_by_idle_screen_are_not_joined(screen, frames, scenes, tmp_path, recwarn):
    bars = np.tile(np.arange(0, 240, 30).repeat(12)[None, :, None], (72, 1, 3)) * (screen != "black")
    noise = np.random.default_rng(0).integers(12 if "noisy" in screen else 1, size=(frames, 72, 96, 3))
    idle = list((bars + noise).astype(np.uint8))
    write_videos(tmp_path, {f"Ch1_00{number}": idle + scene[:30] + idle for number, scene in enumerate(scenes)})
    assert len(Cohort.open(tmp_path).videos) == 3 and not [
        warning for warning in recwarn if "parts" in str(warning.message)
    ]


def test_overlapping_parts_issue_warning(scenes, tmp_path):
    write_videos(tmp_path, {"1": scenes[0][:80], "2": scenes[0][50:]})
    with pytest.warns(match="--parts"):
        Cohort.open(tmp_path)


def list_part_stems(directory):
    return [[path.stem for path in source.paths] for source in Cohort.open(directory).sources.values()]


def test_static_boundary_is_rejected_and_other_recordings_are_predicted(surgnb, phase_model, scenes, tmp_path):
    still = [scenes[0][60]] * 10
    archive = write_videos(tmp_path / "a", {"1": scenes[0][:60] + still, "2": still + scenes[0][60:], "3": scenes[1]})
    assert surgnb("check", archive).refused(
        "2.mp4: starts with frames similar to the end of 1.mp4", "--parts folder", "--parts none"
    )
    for inputs in [archive], sorted(archive.iterdir()):
        outcome = surgnb("phase", "predict", phase_model, *inputs, "--out", tmp_path / "out")
        assert outcome.refused("--parts folder") and read_part_names(tmp_path / "out") == {"3": ["3.mp4"]}
    assert len(Cohort.open(archive, parts="none").videos) == 3
    (archive / "phases.csv").write_text("video,phase,start\n1,Open,0\n1,Cut,4\n2,Open,0\n2,Cut,4\n")
    assert list_part_stems(archive) == [["1"], ["2"], ["3"]]


def add_smoke(frame):
    rows, columns = np.ogrid[-1:1:72j, -1:1:96j]
    return ((0.03 * frame + 194) * (1 - (rows**2 + columns**2) / 8)[..., None]).astype(np.uint8)


@pytest.mark.parametrize("obstacle", ["still", "smoke", "opening smoke", "lost frames"])
def test_ambiguous_boundary_after_full_file_is_joined(obstacle, scenes, tmp_path):
    frames = list(scenes[0])
    if obstacle == "lost frames":
        del frames[30:38]
    else:
        begin = 0 if obstacle == "opening smoke" else 22
        frames[begin:38] = [frames[22] if obstacle == "still" else add_smoke(frame) for frame in frames[begin:38]]
    parts = {f"Ch1_{number + 1}": frames[30 * number : min(30 * number + 30, 105)] for number in range(4)}
    with pytest.warns(match="joined as one operation"):
        assert list_part_stems(write_videos(tmp_path, parts | {"Ch1_5": scenes[1]})) == [list(parts), ["Ch1_5"]]


def test_ambiguous_boundary_with_unequal_part_durations_is_rejected(scenes, tmp_path):
    frames = [add_smoke(frame) if 22 <= number < 38 else frame for number, frame in enumerate(scenes[0])]
    with pytest.raises(InputError, match=r"2\.mp4: starts with frames similar to the end of 1\.mp4"):
        Cohort.open(write_videos(tmp_path, {"1": frames[:30], "2": frames[30:80], "3": frames[80:]}))


@pytest.mark.parametrize("screen", ["black", "card", "room", "card between"])
def test_equal_duration_parts_are_not_joined_across_idle_screen(screen, scenes, tmp_path):
    bars = np.tile(np.arange(0, 240, 30, np.uint8).repeat(12)[None, :, None], (72, 1, 3))
    idle = [{"black": 0 * bars, "room": scenes[2][0]}.get(screen, bars)] * 10
    first = (scenes[0][:50] if screen == "card between" else idle + scenes[0][:40]) + idle
    second = idle + scenes[1][:40] + idle
    write_videos(tmp_path, {"1": first[:30], "2": first[30:], "3": second[:30], "4": second[30:]})
    with pytest.warns(match=r"3\.mp4: treated as a new operation"):
        assert list_part_stems(tmp_path) == [["1", "2"], ["3", "4"]]


@pytest.mark.parametrize("fps", [1, 4, 10])
def test_fixed_camera_trials_are_not_joined(fps, tmp_path):
    phases, zeros = np.full(12, "Suturing"), np.zeros(12)
    plans = [
        plan_operation(np.random.default_rng(seed), phases, fps, (96, 72), SITES["first"], 0.5) for seed in range(12)
    ]
    fixed_scene = replace(plans[0], camera=0 * plans[0].camera, haze=zeros, blur=zeros)
    for number, plan in enumerate(plans):
        write_video(tmp_path / f"trial{number}.mp4", render_frames(replace(fixed_scene, motion=plan.motion)), fps)
    assert JoinDecision.JOINED not in decide_joins(list(pairwise(find_media_paths(tmp_path))))


def test_large_cohort_skips_boundary_inspection_when_labels_restart(scenes, tmp_path, monkeypatch):
    from surgnb.cohort.discovery import videos as discovery
    from surgnb.video.multipart import continuity

    write_videos(
        tmp_path / "videos", {"a1": scenes[0][:60], "a2": scenes[0][60:], "b": scenes[1][:60], "c": scenes[2][:60]}
    )
    rows = [(name, phase, start) for name in ("a1", "b", "c") for phase, start in (("Open", 0), ("Cut", 3))]
    pd.DataFrame(rows, columns=["video", "phase", "start"]).to_csv(tmp_path / "phases.csv", index=False)
    inspect_boundary, inspected = continuity.inspect_file_boundary, []
    monkeypatch.setattr(discovery, "MAX_UNFILTERED_PAIRS", 1)
    monkeypatch.setattr(
        continuity, "inspect_file_boundary", lambda *pair: inspected.append(pair[1].stem) or inspect_boundary(*pair)
    )
    with pytest.warns(UserWarning, match="joined as one operation"):
        assert list(Cohort.open(tmp_path).sources) == ["a1", "b", "c"]
    assert "a2" in inspected and "c" not in inspected


@pytest.mark.parametrize("dates", [["2026/03/19"], ["2025/03/12"], ["2026-03-19"], ["2026/03/12", "2026/03/19"]])
def test_labels_from_another_date_are_rejected(surgnb, scenes, tmp_path, dates):
    write_videos(tmp_path / "videos/2026/03/12", {"Ch1_001": scenes[0][:60]})
    for date in dates:
        (tmp_path / "labels" / date).mkdir(parents=True)
        (tmp_path / "labels" / date / "Ch1_001.csv").write_text("phase,start,end\nOpen,0,3\nCut,3,6\n")
    assert surgnb("check", tmp_path).refused("under another date")


def test_evaluated_parts_are_not_reported_as_excluded(surgnb, scenes, tmp_path):
    write_videos(tmp_path / "cohort/videos", {"a1": scenes[0][:60], "a2": scenes[0][60:]})
    for path in tmp_path / "cohort/phases.csv", tmp_path / "predicted.csv":
        path.write_text("video,phase,start,end\na1,Open,0,8\na1,Cut,8,12\n")
    outcome = surgnb("phase", "evaluate", tmp_path / "predicted.csv", tmp_path / "cohort")
    assert outcome.status == 0 and "Left out" not in outcome.out + outcome.err


def test_static_operations_at_1_fps_are_not_joined(tmp_path):
    from surgnb.synthetic.cohort import write_cohort

    assert len(Cohort.open(write_cohort(tmp_path, videos=6, length=30, fps=1, size=(64, 48))).sources) == 6


def read_out_of_body_times(output_directory, name):
    samples = pd.read_csv(output_directory / f"samples/{name}.csv")
    return samples.time[samples.outside == "yes"].tolist()


@pytest.mark.parametrize("layout", ["beside", "table", "in a folder", "kept apart", "unclear"])
def test_later_part_alone_uses_labels_of_its_operation(surgnb, phase_model, scenes, layout, tmp_path):
    frames = [
        scenes[0][50] if layout == "unclear" and 45 < number < 65 else frame for number, frame in enumerate(scenes[0])
    ]
    cohort_directory = write_videos(
        tmp_path / "cohort" / ("videos/a" if layout == "in a folder" else ""), {"1": frames[:55], "2": frames[55:]}
    )
    name = "a-1" if layout == "in a folder" else "1"
    rows = f"{name},Suturing,0,8\n{name},Out of body,8,11\n{name},Suturing,11,12\n"
    (tmp_path / "cohort/phases.csv").write_text("video,phase,start,end\n" + rows)
    if layout == "table":
        (cohort_directory / "videos.csv").write_text("video,path\n1,1.mp4\n1,2.mp4\n")
    options = ["--parts", "none"] if layout == "kept apart" else []
    assert (
        surgnb("phase", "predict", phase_model, cohort_directory / "2.mp4", *options, "--out", tmp_path / "out").status
        == 0
    )
    hidden = json.loads((tmp_path / "out/prediction.json").read_text())["recordings"]["2"]["hidden"]
    assert hidden == [[0, 6.5] if layout == "unclear" else [2.5, 5.5]]
    assert layout == "unclear" or {3, 4, 5} <= set(read_out_of_body_times(tmp_path / "out", "2"))


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ("Schritt,Von,Bis\nSuturing,0,15\nOut of body,15,18\nSuturing,18,30", ["--columns", "phase=Schritt,start=Von,end=Bis"]),
        ("tier,phase,start,end\nA,Hook,0,30\nB,Suturing,0,15\nB,Out of body,15,18\nB,Suturing,18,30", ["--tier", "B"]),
    ],
)  # fmt: skip
def test_predict_applies_label_options(surgnb, phase_model, lossless, table, options, tmp_path):
    (cohort_directory := tmp_path / "cohort").mkdir()
    shutil.copy(lossless / "whole.mp4", cohort_directory)
    (cohort_directory / "whole.csv").write_text(table)
    outcome = surgnb("phase", "predict", phase_model, cohort_directory, *options, "--out", tmp_path / "out")
    assert outcome.status == 0 and "could not be read" not in outcome.err
    assert {15, 16, 17} <= set(read_out_of_body_times(tmp_path / "out", "whole"))
    assert "Truth" in (tmp_path / "out/whole.html").read_text(encoding="utf-8")


def test_weak_similarity_after_full_file_is_unclear(monkeypatch, scenes, tmp_path):
    from surgnb.video.multipart import continuity
    from surgnb.video.multipart.continuity import BoundaryEvidence, Continuity

    files = sorted(write_videos(tmp_path, {"1": scenes[0][:5], "2": scenes[0][5:10], "3": scenes[1][:5]}).iterdir())
    verdicts = {"1": Continuity.YES, "2": Continuity.FAINT}
    monkeypatch.setattr(
        continuity, "inspect_file_boundary", lambda first, _: BoundaryEvidence(verdicts[first.stem], 5e5, 999)
    )
    assert decide_joins(list(pairwise(files))) == [JoinDecision.JOINED, JoinDecision.UNCLEAR]
