"""What the outputs of `phase report` and `phase clips` disclose, and how they find their recordings."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from numbered_videos import write
from playwright.sync_api import expect, sync_playwright

from surgnb import read_frames
from surgnb.phase.clips import write_clips
from surgnb.phase.department import write_report
from surgnb.video.codec.encoder import write_video

pytestmark = pytest.mark.filterwarnings("ignore::surgnb.core.errors.InputWarning")
FORMAT_1_MODEL = Path(__file__).parent / "format1/phase"
TISSUE, DRAPE, SKIN, GRAY = (150, 60, 60), (60, 110, 130), (220, 170, 130), (120, 120, 120)


def write_labels(cohort, *rows):
    cohort.mkdir(parents=True, exist_ok=True)
    (cohort / "phases.csv").write_text("\n".join(["video,phase,start,end,reviewed", *rows]), encoding="utf-8")
    return cohort


def write_color_video(path, colors, fps=5):
    """Write a recording with one textured frame for each of `colors`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    texture = np.random.default_rng(colors[0]).uniform(0.4, 1, (6, 8, 1)).repeat(8, 0).repeat(8, 1)
    write_video(path, [(texture * color).astype(np.uint8) for color in colors], fps)


def read_text(path):
    return path.read_text(encoding="utf-8")


def read_intervals(directory):
    return pd.read_csv(directory / "clips.csv")[["start", "end"]].to_numpy().tolist()


def write_review_state(cohort, authors, warnings):
    """Write the state of a review as release 0.2 did, with the `authors` of each video's versions."""
    (cohort / ".review").mkdir()
    (cohort / ".review/review.json").write_text('{"expected": {"accuracy": 85, "hindsight": 90, "videos": 8}}')
    labels = pd.read_csv(cohort / "phases.csv")
    with closing(sqlite3.connect(cohort / ".review/history.db", autocommit=True)) as database:
        database.execute("create table versions (video, field, value, by, stamp, time)")
        database.execute("create table notes (kind, video, value, primary key (kind, video))")
        for video, rows in labels.groupby("video"):
            value = json.dumps([[row.phase, row.start, row.end, row.reviewed == "yes"] for row in rows.itertuples()])
            for author in authors.get(video, ["browser"]):
                database.execute("insert into versions values (?, 'phases', ?, ?, '', 0)", (video, value, author))
                if author == "model":
                    note = json.dumps([[], warnings.get(video, [])])
                    database.execute("replace into notes values ('proposal', ?, ?)", (video, note))


@pytest.fixture
def archive(tmp_path):
    """A cohort whose two recordings have one file name, in directories that are named after patients."""
    cohort = tmp_path / "Hospital/cohort"
    for index, patient in enumerate(["Jones", "Smith"]):
        write_color_video(cohort / f"videos/{patient}/capture.mp4", [(150 + 20 * index, 60, 60)] * 100)
    (cohort / "videos.csv").write_text(
        "video,path,surgeon,site,date,backup\n"
        f"Jones-capture,{cohort}/videos/Jones/capture.mp4,Ames,North,2026-01-15,D:\\Jones\\1.mp4\n"
        "Smith-capture,videos/Smith/capture.mp4,Baker,South,2026-02-15,\n"
    )
    rows = ["Open,0,6", "Out of body,6,9", "Idle,9,12", "Cut,12,20"]
    return write_labels(cohort, *(f"{patient}-capture,{row},yes" for patient in ("Jones", "Smith") for row in rows))


@pytest.fixture
def results(surgnb, archive):
    """The results of `archive`, beside it, from a model with no detector, corrected to one phase."""
    table = read_text(archive / "videos.csv").replace(f"{archive}/", "")
    (archive / "videos.csv").write_text(table)
    (archive / "phases.csv").unlink()  # predict hides the time of phases that the model does not know
    directory = archive.parent / "results"
    assert surgnb("phase", "predict", FORMAT_1_MODEL, archive, "--out", directory).status == 0
    write_labels(directory, *(f"{video},Open,0,20,no" for video in pd.read_csv(directory / "review.csv").video))
    return directory


@pytest.fixture(scope="module")
def browser():
    if not (path := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)):
        pytest.skip("needs Chromium on the path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def test_started_operation_is_unfinished_and_not_a_prediction(surgnb, tmp_path):
    rows = [f"done{index},{row},yes" for index in range(3) for row in ("Open,0,100", "Cut,100,700")]
    cohort = write_labels(tmp_path / "cohort", *rows, "half,Open,0,100,no", "half,Cut,100,200,no")
    write_review_state(cohort, {}, {})
    outcome = surgnb("phase", "report", cohort, "--out", tmp_path / "report")
    assert "0 rest on predictions and 1 are unfinished" in outcome.out
    for page in map(read_text, [tmp_path / "report/index.html", tmp_path / "report/operations/half.html"]):
        assert "unfinished" in page and "wrong phase" not in page and not re.search(r"\bpredicted\b[^.]{0,9}<", page)
    assert "in no median or curve: half." in read_text(tmp_path / "report/index.html")
    assert pd.read_csv(tmp_path / "report/durations.csv").query("unfinished == 'yes'").video.tolist() == ["half"] * 2


def test_report_of_only_unfinished_operations(tmp_path):
    write_review_state(write_labels(tmp_path / "cohort", "half,Open,0,100,no"), {}, {})
    write_report(tmp_path / "cohort", tmp_path / "report")
    assert "in no median or curve: half." in read_text(tmp_path / "report/index.html")


def test_half_labelled_operation_outside_a_review_is_not_a_prediction(feature_cohort, tmp_path):
    cohort = write_labels(feature_cohort(), "v0,Open,0,10,no", *(f"v{index},Open,0,30,yes" for index in (1, 2, 3)))
    write_report(cohort, tmp_path / "report")
    page = read_text(tmp_path / "report/index.html")
    assert "unfinished" in page and "rest on predictions" not in page


def test_report_lists_model_warnings_for_unreviewed_proposals(tmp_path):
    cohort = write_labels(tmp_path / "cohort", "a,Open,0,90,no", "b,Open,0,90,no", "c,Open,0,90,yes")
    authors = {"a": ["model"], "b": ["model", "browser"], "c": ["model", "browser"]}
    write_review_state(cohort, authors, {video: [f"Warning about {video}."] for video in "abc"})
    write_report(cohort, tmp_path / "report")
    page = read_text(tmp_path / "report/index.html")
    assert re.findall(r"The model warned: Warning about (\w)", page) == ["a"]
    assert "1 of 3 operations rest on predictions" in page and "in no median or curve: b." in page
    assert "Warning about a." in read_text(tmp_path / "report/operations/a.html")


def test_ignore_takes_one_name_of_results_as_a_string(results, tmp_path):
    videos = pd.read_csv(results / "review.csv").video
    write_labels(results, *(f"{video},{row},no" for video in videos for row in ("Open,0,5", "Secret,5,20")))
    assert set(write_report(results, tmp_path / "a", ignore="Secret").phase) == {"Open"}


def test_ignore_takes_one_name_of_a_cohort_as_a_string(archive, tmp_path):
    assert set(write_report(archive, tmp_path / "b", ignore="Idle").phase) == {"Open", "Cut"}
    assert set(write_clips(archive, tmp_path / "c", summary=99, ignore="Idle").phase) == {"Open", "Cut"}


@pytest.mark.parametrize("reviewed", ["yes", "no"])
def test_ignore_preserves_colors_of_other_phases(tmp_path, reviewed):
    cohort = write_labels(tmp_path / "cohort", *(f"a,{row},{reviewed}" for row in ("Open,0,5", "Idle,5,9", "Cut,9,20")))
    colors = []
    for ignore in [], ["Open"], ["Idle"]:
        write_report(cohort, tmp_path / "report", ignore=ignore)
        colors += re.findall(r'fill="(#\w+)" data-phase="Cut"', read_text(tmp_path / "report/operations/a.html"))
    assert colors == [colors[0]] * 3


@pytest.mark.parametrize("labels", ["archive", "results"])
def test_outputs_contain_no_source_directory_name(request, labels, tmp_path):
    directory = request.getfixturevalue(labels)
    table = write_report(directory, tmp_path / "sent/report")
    write_clips(directory, tmp_path / "sent/clips", "Open")
    assert set(table.surgeon) == {"Ames", "Baker"}
    paths = [*tmp_path.glob("sent/report/**/*"), *tmp_path.glob("sent/clips/*")]
    content = b"".join(path.name.encode() + path.read_bytes() for path in paths if path.is_file())
    assert len([path for path in paths if path.suffix == ".mp4"]) == 2
    assert [name for name in ("Jones", "Smith", "Hospital", tmp_path.name) if name.encode() in content] == []


def test_colliding_file_stems_produce_separate_pages_and_clips(tmp_path):
    cohort, names = tmp_path / "cohort", ["op 3/4", "op 3:4"]
    for index in range(2):
        write(cohort / f"videos/{index}.mp4", range(30), fps=10)
    pd.DataFrame({"video": names, "path": ["videos/0.mp4", "videos/1.mp4"]}).to_csv(cohort / "videos.csv", index=False)
    write_labels(cohort, "op 3/4,Cut,0,1,yes", "op 3:4,Cut,0,2,yes")
    write_report(cohort, tmp_path / "report")
    assert (
        sorted(re.search("<h1>(.*)</h1>", read_text(path))[1] for path in tmp_path.glob("report/operations/*")) == names
    )
    clips = write_clips(cohort, tmp_path / "clips", "Cut")
    assert [len(list(read_frames(tmp_path / "clips" / name, rate=10))) for name in clips.file] == [10, 20]


def test_moving_a_cohort_with_its_results_keeps_details_players_and_clips(surgnb, results, tmp_path):
    moved = results.parent.rename(tmp_path / "moved") / "results"
    table = write_report(moved, tmp_path / "report")
    expected = [["Ames", "North", "2026-01-15"], ["Baker", "South", "2026-02-15"]]
    assert sorted(table[["surgeon", "site", "date"]].to_numpy().tolist()) == expected
    assert ["<video" in read_text(path) for path in tmp_path.glob("report/operations/*")] == [True, True]
    assert write_clips(moved, tmp_path / "clips", "Open").file.nunique() == 2


@pytest.mark.parametrize("has_paths_file", [True, False])
def test_report_locates_cohort_moved_without_results(surgnb, archive, results, tmp_path, monkeypatch, has_paths_file):
    (tmp_path / "disk").mkdir()
    moved = archive.rename(tmp_path / "disk/renamed")
    if not has_paths_file:
        results.with_name("results.paths.js").unlink()
        monkeypatch.setenv("SURGNB_CACHE", str(tmp_path / "cache"))
    command = "phase", "report", results, "--out", tmp_path / "report"
    outcome = surgnb(*command)
    assert outcome.status == 0 and "--recordings" in outcome.err and "surgeon, site and date are unknown" in outcome.err
    outcome = surgnb(*command, "--recordings", moved)
    assert (outcome.status, outcome.err) == (0, "")
    assert pd.read_csv(tmp_path / "report/durations.csv").sort_values("video").surgeon.tolist() == ["Ames", "Baker"]
    assert ["<video" in read_text(path) for path in tmp_path.glob("report/operations/*")] == [True, True]


def test_report_omits_player_for_overwritten_recording(surgnb, archive, results, tmp_path):
    write(archive / "videos/Smith/capture.mp4", range(100), fps=5)
    outcome = surgnb("phase", "report", results, "--out", tmp_path / "report")
    assert outcome.status == 0 and "is not the recording that was predicted" in outcome.err
    assert sorted("<video" in read_text(path) for path in tmp_path.glob("report/operations/*")) == [False, True]


def test_clips_skip_overwritten_review_recording(surgnb, tmp_path):
    cohort = write_labels(tmp_path / "cohort", "a,Cut,0,3,yes", "b,Cut,0,3,yes")
    sizes = {video: write(cohort / f"videos/{video}.mp4", range(30), fps=10).stat().st_size for video in "ab"}
    write_review_state(cohort, {}, {})
    with closing(sqlite3.connect(cohort / ".review/history.db", autocommit=True)) as database:
        database.executemany("insert into notes values ('size', ?, ?)", [(video, str(sizes[video])) for video in "ab"])
    write_color_video(cohort / "videos/b.mp4", [GRAY] * 15)
    outcome = surgnb("phase", "clips", cohort, "--phase", "Cut", "--out", tmp_path / "clips")
    assert "b.mp4: is not the recording" in outcome.err
    assert [path.name for path in tmp_path.glob("clips/*.mp4")] == ["a.mp4"]


def test_unreadable_file_blocks_the_report_only_if_it_has_labels(surgnb, tmp_path):
    cohort = write_labels(tmp_path / "cohort", "a,Cut,0,3,yes")
    write(cohort / "videos/a.mp4", range(30), fps=10)
    (cohort / "videos/broken.mp4").write_bytes(b"not a video")
    (cohort / "videos.csv").write_text("video,path\na,videos/a.mp4\nbroken,videos/broken.mp4\ngone,videos/gone.mp4\n")
    write_review_state(cohort, {}, {})
    assert surgnb("phase", "report", cohort, "--out", tmp_path / "report").status == 0
    assert surgnb("phase", "clips", cohort, "--phase", "Cut", "--out", tmp_path / "clips").status == 0
    write_labels(cohort, "a,Cut,0,3,yes", "broken,Cut,0,3,yes")
    assert surgnb("phase", "report", cohort, "--out", tmp_path / "report").refused("broken.mp4")


@pytest.mark.parametrize("color", [DRAPE, SKIN, GRAY, (0, 0, 0)])
def test_cohort_clip_omits_one_unlabelled_out_of_body_frame(surgnb, tmp_path, color):
    cohort = write_labels(tmp_path / "cohort", "a,Cut,0,12,yes")
    write_color_video(cohort / "videos/a.mp4", [TISSUE] * 27 + [color] + [TISSUE] * 32)
    command = "phase", "clips", cohort, "--phase", "Cut", "--out", tmp_path / "clips"
    outcome = surgnb(*command)
    assert read_intervals(tmp_path / "clips") == [[0, 3.4], [7.6, 12]]
    assert "left out 0:00:03-0:00:07" in outcome.err
    assert surgnb(*command, "--trust-labels").status == 0 and read_intervals(tmp_path / "clips") == [[0, 12]]


def test_color_check_applies_to_results_of_model_without_detector(surgnb, tmp_path):
    write_color_video(tmp_path / "a.mp4", [TISSUE] * 27 + [DRAPE] + [TISSUE] * 32)
    assert surgnb("phase", "predict", FORMAT_1_MODEL, tmp_path / "a.mp4", "--out", tmp_path / "results").status == 0
    clips = write_clips(write_labels(tmp_path / "results", "a,Cut,0,10,no"), tmp_path / "clips", "Cut")
    assert clips[["start", "end"]].to_numpy().tolist() == [[0, 3.4], [7.6, 10]]


def test_summary_preserves_duration_when_color_check_removes_frames(tmp_path):
    cohort = write_labels(tmp_path / "cohort", "a,Cut,0,30,yes")
    write_color_video(cohort / "videos/a.mp4", [TISSUE] * 60 + [DRAPE] * 30 + [TISSUE] * 60)
    write_clips(cohort, tmp_path / "clips", summary=4)
    frames = np.array([frame for _, frame in read_frames(tmp_path / "clips/a.mp4", rate=5)])
    assert len(frames) == 20 and (frames.mean((1, 2)).argmax(1) == 0).all()


@pytest.mark.parametrize("colors", [(GRAY, (200, 200, 200)), (DRAPE, GRAY), (DRAPE, TISSUE)])
def test_recording_that_is_not_mostly_red_is_kept_with_a_warning(surgnb, tmp_path, colors):
    cohort = write_labels(tmp_path / "cohort", "a,Cut,0,6,yes")
    write_color_video(cohort / "videos/a.mp4", [colors[0]] * 20 + [colors[1]] * 10)
    outcome = surgnb("phase", "clips", cohort, "--phase", "Cut", "--out", tmp_path / "clips")
    assert outcome.status == 0 and "--detector" in outcome.err and read_intervals(tmp_path / "clips") == [[0, 6]]


def test_color_check_accepts_synthetic_smoke(operations, tmp_path):
    checked = write_clips(operations, tmp_path / "a", summary=999)
    assert checked.equals(write_clips(operations, tmp_path / "b", summary=999, trust_labels=True))


def test_color_check_removes_operating_room_frames_from_real_video(data, tmp_path):
    cohort = write_labels(tmp_path / "cohort", "a,Cut,0,1200,yes")
    (cohort / "videos.csv").write_text(f"video,path,fps\na,{data / 'cholec80-frames/frames/video03'},25\n")
    clips = write_clips(cohort, tmp_path / "clips", "Cut")
    operating_room_times = 4 * np.array([156, 158, 168, 169, 193, 194, 245])  # model-labelled frames of the room
    assert [time for time in operating_room_times if ((clips.start <= time) & (time < clips.end)).any()] == []
    assert (clips.end - clips.start).sum() > 1000


def test_review_model_also_checks_reviewed_operations(phase_model, operations, tmp_path):
    cohort = write_labels(tmp_path / "cohort", "a,Cut,0,30,yes")
    frames = np.array([frame for _, frame in read_frames(operations / "videos/case06.mp4", rate=1)][:30])
    frames[14:17] = 0
    frames[14:17, ::2, :, 0] = 255  # red stripes, which pass the color check
    write_video(cohort / "a.mp4", frames, 1)
    write_review_state(cohort, {}, {})
    (cohort / ".review/review.json").write_text(json.dumps({"model": str(phase_model)}))
    clips = write_clips(cohort, tmp_path / "clips", "Cut")
    assert not ((clips.start < 17) & (clips.end > 14)).any()
    (cohort / ".review/review.json").write_text(json.dumps({"model": "deleted"}))
    assert write_clips(cohort, tmp_path / "clips", "Cut")[["start", "end"]].to_numpy().tolist() == [[0, 30]]


def read_display_aspect(path):
    with av.open(str(path)) as container:
        codec = container.streams.video[0].codec_context
        return float(codec.width * (codec.sample_aspect_ratio or 1) / codec.height)


def test_clip_keeps_the_sample_aspect_ratio(tmp_path):
    def set_aspect_ratio(frame, stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        return frame

    write(tmp_path / "cohort/videos/a.mp4", range(20), fps=10, prepare=set_aspect_ratio)
    write_clips(write_labels(tmp_path / "cohort", "a,Cut,0,2,yes"), tmp_path / "clips", "Cut")
    assert read_display_aspect(tmp_path / "clips/a.mp4") == pytest.approx(2)


def test_anamorphic_user_file(surgnb, data, tmp_path):
    directory = data / "user-files/anamorphic-clips"
    assert surgnb("phase", "clips", directory / "cohort", "--phase", "Cut", "--out", tmp_path / "clips").status == 0
    [expected] = pd.read_csv(directory / "expected.csv").itertuples()
    assert read_display_aspect(tmp_path / f"clips/{expected.video}.mp4") == pytest.approx(
        expected.shown_aspect, abs=0.01
    )


def test_clip_of_hdr_user_file_has_expected_color(data, tmp_path):
    write_clips(data / "user-files/hdr/cohort", tmp_path / "clips", summary=1)
    [expected] = pd.read_csv(data / "user-files/hdr/expected.csv").itertuples()
    _, frame = next(read_frames(tmp_path / f"clips/{expected.video}.mp4"))
    assert frame.mean((0, 1)) == pytest.approx([expected.red, expected.green, expected.blue], abs=35)


def test_operation_page_masks_out_of_body_and_ignored_intervals(browser, archive, tmp_path):
    write_report(archive, tmp_path / "report", ignore=["Idle"])
    page = browser.new_page()
    page.goto((tmp_path / "report/index.html").as_uri())
    page.locator("div.line a").first.click()
    page.wait_for_function("() => document.querySelector('video').readyState > 1")
    assert page.locator("#hidden").count() == 1
    timeline = page.get_by_role("img", name="Phases")
    for time, message in (7.5, "labelled as outside the body"), (10.5, "left out"):
        timeline.click(position={"x": timeline.bounding_box()["width"] * time / 20, "y": 5})
        expect(page.locator("#hidden")).to_be_visible()
        expect(page.locator("#hidden")).to_contain_text(message)
    page.get_by_role("button", name="0:00:12").first.press("Enter")
    page.keyboard.press("Space")
    page.wait_for_function("() => document.querySelector('video').currentTime > 12.2")
    expect(page.locator("#hidden")).to_be_hidden()


def test_collapsed_rows_expand_by_keyboard_and_when_printed(browser, archive, tmp_path):
    write_report(archive, tmp_path / "report")
    page = browser.new_page()
    page.goto((tmp_path / "report/index.html").as_uri())
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("details table").first).to_be_visible()
    expect(page.locator("details table").last).to_be_hidden()
    page.evaluate("""addEventListener('beforeprint', () => {
        printed = [...document.querySelectorAll('details table')].map((table) => table.checkVisibility());
    })""")
    page.pdf()
    assert page.evaluate("printed") == [True] * 6
