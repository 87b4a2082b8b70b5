"""The pages in a real browser, opened from disk."""

import base64
import io
import shutil
import time
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numbered_videos import number_of, write
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from surgnb import PhaseRecognizer
from surgnb.cli.main import main
from surgnb.core.files import write_text
from surgnb.report.html import create_playback
from surgnb.report.timelines import get_phase_colors
from surgnb.synthetic.scene import PHASES, RATED_STEP
from surgnb.video.multipart.concatenation import open_parts
from surgnb.workflow.results.hidden_intervals import find_hidden_intervals
from surgnb.workflow.results.paths import write_paths_file

pytestmark = pytest.mark.xdist_group("pages")
NO_DETECTOR = Path(__file__).parent / "format1/phase"  # any other model would hide a test pattern
XSS_PAYLOAD = "<img src=x onerror=\"document.title='ran'\">"
PAGES = {
    "phases/case06.html": [
        "Truth",
        "Each frame alone",
        "Confidence",
        "Attention received",
        "In the training operations",
        "Doubtful",
    ],
    "phases/index.html": ["case06"],
    "skill/case06.html": [
        "Probability of expert",
        "duration only",
        "What changes the score",
        "Where the model looked",
    ],
    "skill/index.html": ["case06"],
    "analysis/case06.html": [f"Skill in {RATED_STEP}", "Truth", "Key frames"],
    "analysis/index.html": ["case06"],
    "report/index.html": ["Unusual operations", "By surgeon", "surgeon01", "Learning curves"],
    "report/operations/case06.html": ["Middle half", "reviewed labels"],
    "phase-scores.html": [
        "Model: opera-plus",
        "Truth: operations",
        "no error at a boundary is forgiven",
        "Confusion",
        "The best video",
        "The worst video",
        "95% intervals",
    ],
    "skill-scores.html": [
        "Model: ",
        "Truth: operations",
        "ROC curves",
        "Confusion",
        "The worst videos",
        "95% interval",
    ],
    "phases-compared/index.html": ["Confusion", "The best video", "The worst video", "95% intervals"],
    "skills-compared/index.html": ["ROC curves", "Confusion", "95% interval"],
}
FIND_OVERFLOWING_ELEMENTS = """[...document.querySelectorAll('body *')]
    .filter(element => element.checkVisibility() && element.closest('svg, .axis') === null
    && (element.getBoundingClientRect().right > innerWidth || element.clientWidth && element.scrollWidth > element.clientWidth + 1))
    .map(element => element.outerHTML.slice(0, 80))"""


def run_cli(*arguments):
    with pytest.raises(SystemExit) as raised:
        main(list(map(str, arguments)))
    assert raised.value.code == 0


@pytest.fixture(scope="module")
def browser():
    if not (path := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)):
        pytest.skip("needs Chromium on the path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_page(browser):
    """Return a function that opens a page. At teardown, assert that it requested only local files and raised no error."""
    requests, errors = [], []

    def open_file(path, width=1100):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.goto(path.as_uri())
        return page

    with browser.new_context(offline=True) as context:
        yield open_file
    assert not errors and all(url.startswith(("file:", "data:", "blob:")) for url in requests)
    assert all(
        url.partition("#")[0].endswith((".html", ".mp4", ".mkv", ".avi", ".paths.js"))
        for url in requests
        if url.startswith("file:")
    )


@pytest.fixture(scope="module")
def pages_directory(browser, operations, tiny_backbone, tmp_path_factory):
    """Write every type of page, and return their directory."""
    output_directory, small = tmp_path_factory.mktemp("pages"), ["--backbone", tiny_backbone]
    skill, test = [*small, "--epochs", 1, "--width", 4, "--step", RATED_STEP], [operations, "--split", "test", "--out"]
    run_cli("phase", "train", operations, *small, "--out", output_directory / "phase-model")
    run_cli("skill", "train", operations, *skill, "--out", output_directory / "skill-model")
    run_cli("phase", "predict", output_directory / "phase-model", *test, output_directory / "phases")
    run_cli("skill", "predict", output_directory / "skill-model", *test, output_directory / "skill", "--video")
    run_cli(
        "analyze",
        "--phase-model",
        output_directory / "phase-model",
        "--skill-model",
        output_directory / "skill-model",
        "--step",
        RATED_STEP,
        *test,
        output_directory / "analysis",
    )
    run_cli(
        "phase", "evaluate", output_directory / "phases", operations, "--page", output_directory / "phase-scores.html"
    )
    run_cli("phase", "report", operations, "--out", output_directory / "report")
    run_cli(
        "skill", "evaluate", output_directory / "skill", operations, "--page", output_directory / "skill-scores.html"
    )
    run_cli(
        "phase",
        "compare",
        operations,
        *small,
        "--epochs",
        2,
        "--models",
        "frame,opera-plus",
        "--folds",
        2,
        "--out",
        output_directory / "phases-compared",
    )
    run_cli(
        "skill",
        "compare",
        operations,
        *skill,
        "--models",
        "baseline,aggregation",
        "--folds",
        2,
        "--out",
        output_directory / "skills-compared",
    )
    return output_directory


def get_playback_time(page):
    """Return the video's current time in seconds, once it has finished seeking."""
    page.wait_for_function(
        "() => { const video = document.querySelector('video'); return video.readyState >= 2 && !video.seeking }"
    )
    return page.evaluate("document.querySelector('video').currentTime")


def get_thumbnails(page):
    frames = page.locator("figure[data-time]").all()
    assert frames
    return frames


def read_displayed_frame_number(page):
    return number_of(np.array(Image.open(io.BytesIO(page.locator("video").screenshot())).convert("RGB")))


def click_timeline(page, fraction):
    timeline = page.locator(".strips svg").first
    get_playback_time(page)
    timeline.click(position={"x": fraction * timeline.bounding_box()["width"], "y": 8})


@pytest.mark.parametrize("name", PAGES)
def test_page_fits_phone_and_print_layouts(pages_directory, open_page, name):
    page = open_page(pages_directory / name, width=360)
    text = page.inner_text("body")
    assert [part for part in PAGES[name] if part not in text] == [] and "nan" not in text.lower().split()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert (
        page.evaluate("document.documentElement.scrollWidth") <= 360 and page.evaluate(FIND_OVERFLOWING_ELEMENTS) == []
    )

    page.emulate_media(media="print")
    page.set_viewport_size({"width": 718, "height": 1000})  # A4 within its margins
    assert page.evaluate("document.documentElement.scrollWidth") <= 718 and not page.locator("video").first.is_visible()
    assert page.pdf().startswith(b"%PDF")


@pytest.mark.parametrize("name", ["phases", "skill", "analysis"])
def test_index_links_to_page_with_seekable_timeline_and_thumbnails(pages_directory, open_page, name):
    page = open_page(pages_directory / name / "index.html")
    page.get_by_role("link", name="case06").click()
    click_timeline(page, 0.5)
    assert get_playback_time(page) == pytest.approx(
        page.evaluate("document.querySelector('video').duration") / 2, abs=0.1
    )
    for frame in get_thumbnails(page)[-2:]:
        frame.click()
        assert get_playback_time(page) == pytest.approx(float(frame.get_attribute("data-time")), abs=0.002)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("case #1 é.mp4", {}),
        ("late.mp4", {"start": 20}),
        ("very late.mp4", {"start": 900}),
        ("late.mkv", {"start": 900}),
        ("ntsc.mp4", {"fps": Fraction(30000, 1001)}),
    ],
)
def test_thumbnail_click_displays_sampled_frame(open_page, tmp_path, name, options):
    recording = write(tmp_path / "archive" / name, range(500), size=(240, 360), **options)
    run_cli("phase", "predict", NO_DETECTOR, recording, "--out", tmp_path / "out")
    page = open_page(tmp_path / "out" / f"{recording.stem}.html")
    page.evaluate(
        "Object.assign(document.querySelector('video'), {controls: false, style: 'width: 360px; height: 240px'})"
    )
    get_playback_time(page)
    for frame in get_thumbnails(page)[::-2]:  # the last first, which is the longest seek
        frame.click()
        expected_time = float(frame.get_attribute("data-time")) + options.get("start", 0) / 25
        page.wait_for_function(
            "time => Math.abs(document.querySelector('video').currentTime - time) < 0.01", arg=expected_time
        )
        number = int(Fraction(frame.get_attribute("data-time")) * options.get("fps", 25))
        deadline = time.monotonic() + 20  # Chromium can announce the end of a seek while a later one is under way
        while read_displayed_frame_number(page) != number:
            assert time.monotonic() < deadline, f"frame {read_displayed_frame_number(page)} is shown, not {number}"
        page.wait_for_timeout(200)
        assert read_displayed_frame_number(page) == number
    assert not list((tmp_path / "out").rglob(f"*{recording.suffix}"))


def test_multistep_seek_waits_for_paint_between_steps(open_page, tmp_path):
    recording = write(tmp_path / "very late.mp4", range(2500), start=5000)
    page = open_page(write_example_page(tmp_path, [recording]))
    get_playback_time(page)
    page.evaluate("""() => {
        const video = document.querySelector('video');
        let paints = 0;
        (function count() { paints++; requestAnimationFrame(count); })();
        window.seeks = [];
        video.addEventListener('seeking', () => seeks.push(paints));
    }""")
    click_timeline(page, 0.1)
    page.wait_for_function("() => document.querySelector('video').currentTime > 209")
    assert all(np.diff(page.evaluate("seeks")) >= 3)


def test_thumbnail_time_is_keyframe_time(open_page, tmp_path):
    recording = write(tmp_path / "a.mp4", range(500), size=(240, 360), options={"g": "47", "sc_threshold": "0"})
    recognizer = PhaseRecognizer.load(NO_DETECTOR)
    recognizer._model = replace(recognizer.model, settings=replace(recognizer.model.settings, picture_age=2))
    recognizer.predict_batch(recording, tmp_path / "out")
    page = open_page(tmp_path / "out/a.html")
    for frame in get_thumbnails(page):
        thumbnail = Image.open(
            io.BytesIO(base64.b64decode(frame.locator("img").get_attribute("src").partition(",")[2]))
        )
        number = number_of(np.array(thumbnail.convert("RGB")))
        assert number % 47 == 0 and float(frame.get_attribute("data-time")) == pytest.approx(number / 25)


def test_player_is_unmasked_at_embedded_thumbnail(open_page, tmp_path):
    write(tmp_path / "a.mp4", range(400))
    pictures = {10.0: np.zeros((8, 8, 3), np.uint8)}
    page = open_page(write_example_page(tmp_path, [tmp_path / "a.mp4"], hidden=[[0, 12]], pictures=pictures))
    get_playback_time(page)
    page.wait_for_function("() => document.querySelector('video').style.objectPosition")
    get_thumbnails(page)[0].click()
    page.wait_for_function("() => !document.querySelector('video').style.objectPosition")
    click_timeline(page, 0.11)
    page.wait_for_function("() => document.querySelector('video').style.objectPosition")


def test_player_advances_across_parts(open_page, tmp_path):
    parts = [write(tmp_path / f"part, {part}.mp4", range(count), fps=2) for part, count in enumerate([70, 60, 70])]
    page = open_page(write_example_page(tmp_path, parts))
    click_timeline(page, 0.64)
    page.wait_for_function("() => document.querySelector('video').currentSrc.endsWith('1.mp4')")
    assert get_playback_time(page) == pytest.approx(29, abs=0.3)
    page.evaluate("document.querySelector('video').play()")
    page.wait_for_function("() => document.querySelector('video').currentSrc.endsWith('2.mp4')")
    page.wait_for_function("() => parseFloat(document.querySelector('.cursor').style.left) > 65.2")


def test_unplayable_recording_shows_notice(pages_directory, open_page, operations, tmp_path):
    write(tmp_path / "archive/old.avi", range(100), codec="mpeg4")
    moved = tmp_path / "archive/moved.mp4"
    moved.write_bytes((operations / "videos/case06.mp4").read_bytes())
    run_cli("phase", "predict", pages_directory / "phase-model", tmp_path / "archive", "--out", tmp_path / "out")
    moved.unlink()
    for name in "old", "moved":
        page = open_page(tmp_path / f"out/{name}.html")
        expect(page.get_by_text("This browser cannot play the recording")).to_be_visible()
    page.locator("figure[data-time] img").first.click()
    playable = open_page(pages_directory / "phases/case06.html")
    get_playback_time(playable)
    expect(playable.get_by_text("This browser cannot play the recording")).to_be_hidden()


def test_phase_color_is_consistent_across_timelines_and_swatches(pages_directory, open_page):
    expected = {
        name: "rgb({}, {}, {})".format(*bytes.fromhex(code[1:]))
        for name, code in get_phase_colors(list(PHASES)).items()
    }
    for name in "phases", "analysis":
        colors = open_page(pages_directory / name / "case06.html").evaluate("""[
            ...[...document.querySelectorAll('rect')].map(band => [band.textContent.split(',')[0], getComputedStyle(band).fill]),
            ...[...document.querySelectorAll('.swatch')].map(i => [i.parentNode.textContent, getComputedStyle(i).backgroundColor])
        ]""")
        assert set(map(tuple, colors)) == set(expected.items())


def test_phase_names_are_html_escaped(feature_cohort, open_page, tmp_path):
    cohort = feature_cohort()
    pd.read_csv(cohort / "phases.csv").replace("Open", XSS_PAYLOAD).to_csv(cohort / "phases.csv", index=False)
    run_cli("phase", "train", cohort, "--epochs", 1, "--out", tmp_path / "model")
    run_cli("phase", "predict", tmp_path / "model", cohort, "--split", "test", "--out", tmp_path / "out")
    run_cli("phase", "evaluate", tmp_path / "out", cohort, "--page", tmp_path / "scores.html")
    for path in tmp_path / "out/v3.html", tmp_path / "scores.html":
        page = open_page(path)
        assert XSS_PAYLOAD in page.inner_text("body") and page.title() != "ran"


def test_overlay_video_is_linked_and_plays(pages_directory, open_page):
    page = open_page(pages_directory / "skill/case06.html")
    page.get_by_role("link", name="attention drawn on it").click()
    get_playback_time(page)
    assert page.evaluate("document.querySelector('video').videoWidth") == 96


def write_example_page(tmp_path, paths=(), hidden=(), **changes):
    from surgnb.report.html import PhaseReport, render_phase_page

    segments = pd.DataFrame({"phase": ["Open", "Cut"], "start": [0, 40], "end": [40, 100]})
    durations = pd.DataFrame({"phase": ["Open", "Cut"], "seconds": [40, 60], "shortest": 30, "longest": 70})
    frames = pd.DataFrame({"phase": ["Open", "Cut"], "kind": "highest", "time": [10.0, 50.0]})
    report = PhaseReport(["Open", "Cut"], {"Predicted": segments}, {}, durations, segments[:0], frames)
    if paths:
        labels = pd.DataFrame(hidden, columns=["start", "end"]).assign(phase="Out of body")
        playback = changes["playback"] = create_playback(open_parts(paths), find_hidden_intervals(100, labels))
        write_paths_file(tmp_path / "out", "0" * 64, {}, {playback.key: playback.paths})
    write_text(tmp_path / "out/page.html", render_phase_page("case", "", replace(report, **changes)))
    return tmp_path / "out/page.html"


def test_player_is_masked_during_hidden_interval(open_page, tmp_path):
    write(tmp_path / "a.mp4", range(400), size=(240, 360))
    page = open_page(write_example_page(tmp_path, [tmp_path / "a.mp4"], hidden=[[0, 5]]))
    page.evaluate(
        "Object.assign(document.querySelector('video'), {controls: false}).style.cssText += 'width: 360px; height: 240px'"
    )
    get_playback_time(page)
    screenshot = page.locator("video").screenshot(style="#hidden { visibility: hidden }")
    assert np.array(Image.open(io.BytesIO(screenshot)).convert("L"))[5:-5, 5:-5].max() == 0
    get_thumbnails(page)[0].click()
    page.wait_for_function("() => !document.querySelector('video').style.objectPosition")
    assert read_displayed_frame_number(page) == 250


def test_gaps_are_hatched_and_listed(open_page, tmp_path):
    assert "no pictures</h2>" not in write_example_page(tmp_path).read_text(encoding="utf-8")
    page = open_page(write_example_page(tmp_path, missing=pd.DataFrame({"start": [50, 100], "end": [75, 125]})))
    timeline = page.locator(".strips svg").bounding_box()
    gaps = [gap.bounding_box() for gap in page.locator(".gap").all()]
    assert [(gap["x"] - timeline["x"]) / timeline["width"] for gap in gaps] == pytest.approx([0.4, 0.8], abs=0.005)
    assert [gap["width"] / timeline["width"] for gap in gaps] == pytest.approx([0.2, 0.2], abs=0.005)
    assert "0:00:50\t0:01:15\t0:00:25" in page.inner_text("body")


def test_attention_peak_caption_matches_displayed_frames(open_page, tmp_path):
    text = open_page(write_example_page(tmp_path, pictures={10.0: np.zeros((9, 16, 3), np.uint8)})).inner_text("body")
    assert "the most attention" in text and "least" not in text and text.count("Not shown") == 1
    both = pd.DataFrame({"phase": "Open", "kind": ["highest", "lowest"], "time": [10.0, 20.0]})
    text = open_page(write_example_page(tmp_path, key_frames=both)).inner_text("body")
    assert "the most and the least" in text and "lowest, 0:00:20" in text and "Not shown" not in text


def test_file_chooser_accepts_moved_recording_and_rejects_other_duration(pages_directory, open_page, tmp_path):
    recording = write(tmp_path / "archive/my case.mp4", range(250))
    run_cli("phase", "predict", pages_directory / "phase-model", recording, "--out", tmp_path / "out")
    moved = recording.rename(tmp_path / "moved.mp4")
    write(recording, range(100))
    page = open_page(tmp_path / "out/my case.html")
    expect(page.get_by_text("is not as long as the recording")).to_be_visible()
    expect(page.locator("video")).to_be_hidden()
    page.get_by_label("Choose my case.mp4 again").set_input_files(moved)
    expect(page.locator("#unplayable")).to_be_hidden()
    click_timeline(page, 0.8)
    assert get_playback_time(page) == pytest.approx(8, abs=0.1)


def test_row_click_seeks_and_updates_current_phase(pages_directory, open_page):
    page = open_page(pages_directory / "phases/case06.html")
    get_playback_time(page)
    row = page.locator("h2:text-is('Segments') + table tr").last
    row.locator("td").last.click()
    assert get_playback_time(page) == pytest.approx(float(row.get_attribute("data-time")), abs=0.002)
    expect(page.locator(".ribbon output").first).to_have_text(row.locator(".phase").inner_text())
    page.get_by_role("link", name="All recordings").click()
    assert page.url.endswith("phases/index.html")


def test_cholec80_names_fit_phone_and_rounded_durations_add_up(open_page, tmp_path):
    from surgnb.core.names import CHOLEC80_PHASES

    edges = np.array([0, 300.6, 1500.4, 1700.6, 3000.4, 3100.6, 3300.4, 3400.6])
    segments = pd.DataFrame({"phase": CHOLEC80_PHASES, "start": edges[:-1], "end": edges[1:]})
    durations = pd.DataFrame({"phase": CHOLEC80_PHASES, "seconds": np.diff(edges), "shortest": 200, "longest": 900})
    changes = {"ribbons": {"Predicted": segments}, "durations": durations, "key_frames": pd.DataFrame()}
    page = open_page(write_example_page(tmp_path, names=CHOLEC80_PHASES, doubtful=segments[:2], **changes), width=390)
    expect(page.locator(".names span", has_text="Calot Triangle Dissection")).to_be_visible()
    assert page.evaluate(FIND_OVERFLOWING_ELEMENTS) == []
    text = page.inner_text("body")
    assert "0:05:00\t0:25:00\t0:20:00" in text and "0:19:59" not in text
    assert text.index("Doubtful stretches") < text.index("Time in each phase")


def test_index_marks_training_recordings(pages_directory, operations, open_page, tmp_path):
    run_cli("phase", "predict", pages_directory / "phase-model", operations, "--out", tmp_path)
    page = open_page(tmp_path / "index.html", width=390)
    marked = {
        name: "Trained the model" in page.locator("tr", has_text=name).inner_text() for name in ("case01", "case06")
    }
    assert marked == {"case01": True, "case06": False}
