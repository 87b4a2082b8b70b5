"""The player in Chromium, opened from disk and operated with real key presses and clicks."""

# ruff: noqa: F811
import io
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from test_pages import browser, get_playback_time, open_page, run_cli  # noqa: F401

from surgnb.video.codec.encoder import write_video

pytestmark = pytest.mark.xdist_group("pages")
MODELS = Path(__file__).parent / "format1"  # they have no detector, so only labels hide time
PAGES = [
    "phases/a.html",
    "skill/a.html",
    "analysis/a.html",
    "report/operations/a.html",
    "phases/report/operations/a.html",
]


@pytest.fixture(scope="module")
def root_directory(tmp_path_factory):
    """Write every page with a player, for a 30 s recording that is out of body until 0:06 and unlabelled from 0:20 to 0:24."""
    root_directory = tmp_path_factory.mktemp("player") / "study #1"
    write_video(
        root_directory / "cohort/videos/a.mp4",
        (np.full((72, 96, 3), (200, index, 80), np.uint8) for index in range(150)),
        5,
    )
    rows = ["Out of body,0,6", "Exploration,6,12", "Suturing,12,20", "unlabelled,20,24", "Retrieval,24,30"]
    (root_directory / "cohort/phases.csv").write_text("video,phase,start,end\n" + "".join(f"a,{row}\n" for row in rows))
    run_cli("phase", "predict", MODELS / "phase", root_directory / "cohort", "--out", root_directory / "phases")
    run_cli("skill", "predict", MODELS / "skill", root_directory / "cohort", "--out", root_directory / "skill")
    models = ["--phase-model", MODELS / "phase", "--skill-model", MODELS / "skill", "--step", "Suturing"]
    run_cli("analyze", *models, root_directory / "cohort", "--out", root_directory / "analysis")
    run_cli("phase", "report", root_directory / "cohort", "--out", root_directory / "report")
    run_cli("phase", "report", root_directory / "phases", "--out", root_directory / "phases/report")
    return root_directory


def is_black(page):
    """Return whether the middle of the video, clear of its notice and its controls, is black."""
    page.evaluate("async () => { for (let count = 0; count < 4; count++) await new Promise(requestAnimationFrame) }")
    screenshot = np.array(Image.open(io.BytesIO(page.locator("video").screenshot())).convert("L"))
    height, width = screenshot.shape
    return screenshot[height * 4 // 10 : height * 5 // 10, width * 4 // 10 : width * 9 // 20].max() < 10


def click_timeline(page, seconds):
    get_playback_time(page)
    timeline = page.locator(".strips svg").last
    timeline.click(position={"x": seconds / 30 * timeline.bounding_box()["width"], "y": 5})
    assert get_playback_time(page) == pytest.approx(seconds, abs=0.2)


@pytest.mark.parametrize("name", PAGES)
def test_player_explains_hidden_time_and_reveals_it_on_request(root_directory, open_page, name):
    page = open_page(root_directory / name)
    get_playback_time(page)
    expect(page.get_by_role("status").filter(has_text="labelled as outside the body")).to_be_visible()
    expect(page.get_by_text("Hidden in the player: 0:00:1")).to_be_visible()
    assert is_black(page)
    page.get_by_role("button", name="Show anyway").click()
    assert not is_black(page)

    click_timeline(page, 22.5)
    expect(page.get_by_role("status").filter(has_text="unlabelled")).to_be_visible()
    assert is_black(page)
    page.get_by_role("button", name="Skip hidden time").click()
    expect(page.get_by_role("button", name="Show anyway")).to_be_hidden()
    assert get_playback_time(page) == pytest.approx(24, abs=0.1) and not is_black(page)


def press_tab_until(page, condition):
    for _ in range(80):
        page.keyboard.press("Tab")
        if page.evaluate(f"(element => {condition})(document.activeElement)"):
            return
    pytest.fail(f"Tab never reached an element where {condition}")


@pytest.mark.parametrize("element", ["button", "tr"])
def test_keyboard_plays_selected_time(root_directory, open_page, element):
    page = open_page(root_directory / "phases/a.html")
    get_playback_time(page)
    press_tab_until(page, f"element.matches('{element}') && element.dataset.time > 5")
    selected_time = page.evaluate("Number(document.activeElement.dataset.time)")
    page.keyboard.press("Enter")
    assert get_playback_time(page) == pytest.approx(selected_time, abs=0.01)
    page.keyboard.press("Space")
    page.wait_for_function(
        "time => document.querySelector('video').currentTime > time + 0.3", arg=selected_time, timeout=10_000
    )
    page.keyboard.press("Escape")
    assert page.evaluate("Number(document.activeElement.dataset.time)") == selected_time


def test_arrow_keys_seek_on_timeline(root_directory, open_page):
    page = open_page(root_directory / "phases/a.html")
    get_playback_time(page)
    press_tab_until(page, "element.role === 'slider'")
    for key in "ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft":
        page.keyboard.press(key)
    assert get_playback_time(page) == pytest.approx(10, abs=0.05)


def test_page_plays_after_tree_is_moved(root_directory, open_page, tmp_path):
    moved = shutil.copytree(root_directory, tmp_path / "moved")
    page = open_page(moved / "phases/a.html")
    get_playback_time(page)
    assert page.evaluate("document.querySelector('video').currentSrc") == (moved / "cohort/videos/a.mp4").as_uri()


def test_page_plays_after_results_and_paths_file_are_moved(root_directory, open_page, tmp_path):
    shutil.copytree(root_directory / "skill", tmp_path / "skill")
    shutil.copy(root_directory / "skill.paths.js", tmp_path)
    click_timeline(open_page(tmp_path / "skill/a.html"), 15)


def test_page_without_paths_file_prompts_for_recording_and_masks_it(root_directory, open_page, tmp_path):
    page = open_page(shutil.copytree(root_directory / "phases", tmp_path / "phases") / "a.html")
    expect(page.get_by_text("The recording is not part of these results")).to_be_visible()
    with page.expect_file_chooser() as chooser:
        page.get_by_label("Choose a.mp4").click()
    chooser.value.set_files(root_directory / "cohort/videos/a.mp4")
    click_timeline(page, 3)
    assert is_black(page)


def test_printed_report_command_runs(root_directory, open_page, surgnb, tmp_path, monkeypatch):
    results = shutil.copytree(root_directory / "phases", tmp_path / "phases", ignore=shutil.ignore_patterns("report"))
    command = open_page(results / "a.html").locator("code", has_text="surgnb phase report").inner_text()
    monkeypatch.chdir(results)
    assert surgnb(*shlex.split(command)[1:]).status == 0 and (results / "report/index.html").exists()
    assert "phases.csv" not in open_page(root_directory / "analysis/a.html").inner_text("body")


def test_collapsed_rows_are_expanded_while_printing(root_directory, open_page):
    page = open_page(root_directory / "report/index.html")
    page.evaluate("""() => {
        const details = document.body.appendChild(document.createElement('details'));
        addEventListener('beforeprint', () => { window.wasOpen = details.open });
    }""")
    page.pdf()
    assert page.evaluate("[window.wasOpen, document.body.lastChild.open]") == [True, False]


@pytest.mark.parametrize(
    ("name", "explanations"),
    [
        ("phases/a.html", ["how much the model relied on the picture", "how sure the model was"]),
        ("skill/a.html", ["“Majority” always gives the same answer", "relied on most for its score"]),
    ],
)
def test_page_explains_its_terms(root_directory, open_page, name, explanations):
    text = open_page(root_directory / name).inner_text("body")
    assert [explanation for explanation in explanations if explanation not in text] == []
