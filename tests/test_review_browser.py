"""`surgnb review` in real browsers, on real files."""

import base64
import io
import shutil
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from numbered_videos import number_of, picture, write
from PIL import Image
from reviewing import ReviewServer, launch_chromium, launch_firefox, wait_until

from surgnb import Cohort
from surgnb.core.names import CHOLEC80_PHASES

pytestmark = pytest.mark.xdist_group("review-browser")
MARKUP_NAME = "<img src=x onerror=document.title='ran'>&amp;#?"
NTSC = Fraction(30000, 1001)
# Each recording's frame numbers, and its frame rate.
RECORDINGS = {
    "plain": (range(150), NTSC),
    "late": (range(150), 25),
    "varying": ([*range(0, 60, 3), *range(60, 150)], 25),
    "xvid": (range(150), 25),
    "hevc": (range(150), 25),
    "frames": (range(150), 2),
    "parts": (range(150), 25),
}


@pytest.fixture(scope="module", params=[launch_chromium, launch_firefox])
def open_tab(request):
    with request.param() as opener:
        yield opener


only_chromium = pytest.mark.parametrize("open_tab", [launch_chromium], indirect=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    archive, output_directory = tmp_path_factory.mktemp("archive"), tmp_path_factory.mktemp("labels")
    write(archive / "plain.mp4", range(150), NTSC)
    write(archive / "late.ts", range(150), start=90_000)
    write(archive / "varying.mkv", RECORDINGS["varying"][0], start=7)
    write(archive / "xvid.avi", range(150), codec="mpeg4", options={"bf": "2"})
    write(archive / "hevc.mp4", range(150), codec="libx265", options={"x265-params": "log-level=none"})
    write(archive / "a.mp4", range(70))
    write(archive / "b.ts", range(70, 150))
    (archive / "frames").mkdir()
    for number in range(150):
        Image.fromarray(picture(number)).save(archive / f"frames/{number}.png")
    rows = [f"{path.stem},{path.name}," for path in sorted(archive.glob("???*.*"))]
    rows += [
        "frames,frames,2",
        "parts,a.mp4,",
        "parts,b.ts,",
        f"{MARKUP_NAME},{write(archive / 'c.mp4', range(99)).name},",
    ]
    (archive / "videos.csv").write_text("\n".join(["video,path,fps", *rows]))
    with ReviewServer(
        archive, "--out", output_directory, "--phases", ",".join([*CHOLEC80_PHASES, MARKUP_NAME])
    ) as server:
        server.output_directory = output_directory
        yield server


def open_unlabelled(open_tab, server, video, *size):
    """Clear the labels of `video`, open it in a tab, and wait until all of its chunks are ready."""
    server.post_json(
        "edit", video=video, base=server.get_json("cohort", video=video)["operations"][0]["segments"], segments=[]
    )
    window = open_tab(*size)
    window.open_url(server.get_page_url(video))
    window.wait_until_idle()
    wait_until(lambda: all(piece["ready"] for piece in server.get_json("pieces", video=video, time=0)["chunks"]))
    window.wait_for_element("#marks:empty")
    return window


def read_displayed_frame_number(window):
    window.wait_until_idle()
    content = window.evaluate("document.getElementById('picture').toDataURL()").partition(",")[2]
    return number_of(np.array(Image.open(io.BytesIO(base64.b64decode(content))).convert("RGB")))


def read_segment_starts(server, video):
    table = pd.read_csv(server.output_directory / "phases.csv")
    return table.start[table.video == video].round(3).tolist()


@pytest.mark.parametrize("video", RECORDINGS)
def test_boundary_is_set_on_displayed_frame(open_tab, server, video):
    numbers, fps = RECORDINGS[video]
    window = open_unlabelled(open_tab, server, video)
    assert read_displayed_frame_number(window) == 0
    window.press_keys("1", ".")
    assert read_displayed_frame_number(window) == numbers[1]
    window.seek_to(round(float(68.5 / fps), 3))
    for key, number in (".", 69), (".", 70), ("End", 149), (",", 148):
        window.press_keys(key)
        assert read_displayed_frame_number(window) == number
    window.seek_to(round(float(121.5 / fps), 3))
    window.press_keys("2", ">", "r")
    assert read_displayed_frame_number(window) == 122
    window.wait_for_element("#waiting[hidden]")  # so this was the video, and no still
    cohort = Cohort.open(server.output_directory, only=[video])
    start = cohort.phases.start.iloc[1]
    source = cohort.sources[video]
    assert start == pytest.approx(float(122 / fps), abs=1e-5)
    assert cohort.get_phase_indices(video, source.timeline.shown).tolist() == [int(number >= 122) for number in numbers]


@pytest.mark.parametrize("speed", [2, 16])
def test_multipart_playback_and_boundary_at_paused_frame(open_tab, server, speed):
    window = open_unlabelled(open_tab, server, "parts")
    window.press_keys("1", *"l" * int(np.log2(speed) + 1))
    window.wait_for_element("#play", "Play")
    assert read_displayed_frame_number(window) == 149
    window.press_keys(*"j" * int(np.log2(speed)), "Space")
    wait_until(lambda: window.evaluate("document.getElementById('time').value").startswith("0:00:01"))
    window.press_keys("Space", "2")
    number = read_displayed_frame_number(window)
    assert read_segment_starts(server, "parts") == [0, number / 25]


@only_chromium
def test_keyboard_edits_undo_and_redo(open_tab, server):
    window = open_unlabelled(open_tab, server, "frames")
    steps = [
        (["1", "Shift+ArrowRight", "2", "Shift+ArrowRight", "ArrowRight", "3"], [0, 10, 21]),
        (["ArrowUp", "]", "]", "<"], [0, 11.5, 21]),
        (["ArrowDown", "ArrowLeft", "b"], [0, 11.5, 20]),
        (["Shift+ArrowRight", "o", "ArrowRight", "3"], [0, 11.5, 20, 30, 31]),
        (["ArrowUp", "Delete"], [0, 11.5, 20]),
        (["Shift+Digit2"], [0, 11.5]),
        (["Control+z", "Control+z"], [0, 11.5, 20, 30, 31]),
        (["Control+Shift+Z"], [0, 11.5, 20]),
        (["ArrowRight", "3"], [0, 11.5, 31]),
    ]
    for keys, expected in steps:
        window.press_keys(*keys)
        window.wait_until_idle()
        assert read_segment_starts(server, "frames") == expected, keys
    window.press_keys("h")
    window.page.locator("#versions button").nth(1).click()
    window.wait_until_idle()
    assert read_segment_starts(server, "frames") == [0, 11.5, 20]


@only_chromium
def test_dragged_boundary_is_set_on_displayed_frame(open_tab, server):
    window = open_unlabelled(open_tab, server, "late")
    window.seek_to(3)
    window.press_keys("2", "+")
    box, mouse = window.page.locator(".boundary").bounding_box(), window.page.mouse
    mouse.move(box["x"] + 7, box["y"] + 9)
    mouse.down()
    mouse.move(box["x"] + 207, box["y"], steps=3)
    mouse.up()
    wait_until(lambda: read_segment_starts(server, "late") != [0, 3])
    assert (
        read_displayed_frame_number(window) == 75 + int(200 / 1334 * 75) == read_segment_starts(server, "late")[1] * 25
    )


@only_chromium
def test_edits_from_two_tabs_are_merged_and_displayed(open_tab, server):
    first_tab = open_unlabelled(open_tab, server, "frames")
    first_tab.press_keys("1", "Shift+ArrowRight", "2")
    first_tab.wait_until_idle()
    second_tab = open_tab()
    second_tab.open_url(server.get_page_url("frames"))
    second_tab.wait_until_idle()
    second_tab.seek_to(50)
    first_tab.press_keys("]")
    second_tab.press_keys("3")
    first_tab.wait_for_element("#ribbon", CHOLEC80_PHASES[2])
    first_tab.press_keys("Control+z")
    first_tab.wait_until_idle()
    assert read_segment_starts(server, "frames") == [0, 11, 50]


@only_chromium
def test_offline_edit_is_saved_after_restart(open_tab, tmp_path):
    with ReviewServer(
        write(tmp_path / "case.mp4", range(50)), "--out", tmp_path / "out", "--phases", "A,B"
    ) as first_server:
        window = open_unlabelled(open_tab, first_server, "case")
        window.seek_to(1)
    window.press_keys("2")
    window.wait_for_element("#notices", "Not saved yet")
    window.page.close()
    with ReviewServer("--out", tmp_path / "out") as second_server:
        second_server.output_directory = tmp_path / "out"
        open_tab().open_url(second_server.url)
        wait_until(lambda: read_segment_starts(second_server, "case") == [0, 1])


@only_chromium
@pytest.mark.parametrize("width", [390, 1280])
def test_names_are_escaped_and_layout_fits_viewport(open_tab, server, width):
    window = open_unlabelled(open_tab, server, MARKUP_NAME, width, 620)
    window.press_keys("8")
    window.wait_until_idle()
    assert window.get_text("#name") == window.get_text("#current") == window.get_text("#ribbon") == MARKUP_NAME
    size = "[document.documentElement.scrollWidth, document.documentElement.scrollHeight]"
    assert window.evaluate(size)[0] == width and (width == 390 or window.evaluate(size)[1] == 620)
    window.press_keys("Escape")
    window.type_into(window.page.get_by_label(f"surgeon of {MARKUP_NAME}"), f"={width}{MARKUP_NAME}")
    wait_until(lambda: f"'={width}{MARKUP_NAME}" in (server.output_directory / "videos.csv").read_text())
    assert MARKUP_NAME in window.get_text("#legend") and not window.evaluate("document.querySelector('main img')")
    assert window.evaluate(size)[0] == width


def test_end_to_end_labelling_training_correction_and_report(open_tab, operations, tiny_backbone, tmp_path, surgnb):
    truth, output_directory = Cohort.open(operations), tmp_path / "labels"
    (tmp_path / "archive").mkdir()
    for name in "case01", "case03":
        shutil.copy(truth.sources[name].path, tmp_path / "archive")
    with ReviewServer(tmp_path / "archive", "--out", output_directory, "--backbone", tiny_backbone) as server:
        window = open_tab()
        window.open_url(server.url)
        window.wait_for_element("dialog[open]")
        for number in range(len(truth.phase_names)):
            window.press_keys("p", str(number), "Enter")
        window.press_keys("Enter")
        window.wait_for_element("body:not(:has(dialog)) #legend li")
        window.press_keys("n")
        window.wait_until_idle()
        for row in truth.phases[truth.phases.video == "case01"].itertuples():
            window.seek_to(row.start)
            window.press_keys(str(truth.phase_names.index(row.phase) + 1))
        window.press_keys("r", "Escape")
        window.wait_for_element("#count", "1 of 2")
        reviewed = Cohort.open(output_directory).phases
        window.press_keys("t")
        window.wait_for_element(".status.proposed", timeout=240)
        window.wait_for_element("#model-name", "Trained on 1 ")
        assert Cohort.open(output_directory).phases.equals(reviewed)
        window.press_keys("n")
        window.wait_for_element("#status", "Proposed")
        window.wait_until_idle()
        window.press_keys("End", ",", ",", "1", "r")
        window.wait_until_idle()
    assert surgnb("phase", "report", output_directory, "--out", tmp_path / "report").status == 0
    durations = pd.read_csv(tmp_path / "report/durations.csv").query("video == 'case03'").set_index("phase")
    corrected = Cohort.open(output_directory).phases.query("video == 'case03' and phase == 'p0'")
    assert corrected.end.iloc[-1] == truth.videos.duration["case03"]
    assert durations.seconds["p0"] == pytest.approx((corrected.end - corrected.start).sum())
    assert set(durations.reviewed) == {"yes"}
