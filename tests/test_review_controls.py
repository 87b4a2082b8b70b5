"""Every field and dialog of `surgnb review`, with real key presses and mouse events in Chromium."""

import pandas as pd
import pytest
from playwright.sync_api import expect
from reviewing import (
    SIMULATE_TABLE_LOCKS,
    ReviewServer,
    create_labels,
    launch_chromium,
    read_rows,
    wait_until,
    write_recording,
)

from surgnb.core.names import CHOLEC80_PHASES

pytestmark = pytest.mark.xdist_group("review-controls")
expect.set_options(timeout=30_000)
REVIEWED = create_labels(0, 10, 20, reviewed=True)


@pytest.fixture
def open_tab(browser):
    """Open a tab at an address. The tabs close when the test ends."""
    windows = []

    def open_address(url, *size):
        windows.append(window := browser(*size))
        window.open_url(url)
        window.wait_until_idle() if "operation.html" in url else window.wait_for_element("#rows tr")
        return window

    yield open_address
    for window in windows:
        window.page.close()


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as opener:
        yield opener


def start_server(directory, *arguments):
    for index, name in enumerate(["ash", "beech", "cedar"]):
        write_recording(directory / f"archive/{name}.mp4", index)
    server = ReviewServer(directory / "archive", "--out", directory / "labels", *arguments, setup=SIMULATE_TABLE_LOCKS)
    server.archive, server.output_directory = directory / "archive", directory / "labels"
    return server


@pytest.fixture
def fresh_server(tmp_path):
    """Yield a per-test server in which ash is reviewed."""
    with start_server(tmp_path, "--phases", "Open,Cut,Close") as server:
        set_labels(server, REVIEWED)
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("review"), "--phases", "Open,Cut,Close") as server:
        yield server


def set_labels(server, segments, video="ash"):
    base = server.get_json("cohort", video=video)["operations"][0]["segments"]
    server.post_json("edit", video=video, base=base, segments=segments)


def assert_saved(server, expected, video="ash"):
    try:
        wait_until(lambda: read_rows(server.output_directory, video) == expected)
    finally:
        assert read_rows(server.output_directory, video) == expected


@pytest.fixture
def open_labelled(server, open_tab):
    def open_operation(segments):
        set_labels(server, segments)
        return open_tab(server.get_page_url("ash"))

    return open_operation


def test_detail_inputs_accept_typing_and_tab_navigation(server, open_tab):
    window = open_tab(server.url)
    page, date = window.page, window.page.get_by_label("date of beech")

    def read_details():
        return (
            pd.read_csv(server.output_directory / "videos.csv", index_col="video")
            .loc["beech", ["surgeon", "date", "site"]]
            .tolist()
        )

    page.get_by_label("surgeon of beech").click()
    window.press_keys(*"Dr Newton", "Tab", *"04/02/26", "Tab", *"North", "Enter")
    expect(page.locator("td.detail .error", has_text="2026-02-04")).to_be_visible()
    wait_until(lambda: read_details()[::2] == ["Dr Newton", "North"])
    assert pd.isna(read_details()[1])
    expect(date).to_have_value("04/02/26")
    window.type_into(date, "4 Feb 2026")
    window.press_keys("Enter")
    expect(date).to_have_value("2026-02-04")
    wait_until(lambda: read_details() == ["Dr Newton", "2026-02-04", "North"])
    window.type_into(page.locator("#search"), "newton")
    expect(page.locator("#rows tr:visible a")).to_have_text(["beech"])
    page.locator("#search").press("Tab")
    window.press_keys("End")
    expect(page.locator("#filter")).to_have_value("reviewed")
    expect(page.locator("#rows tr:visible")).to_have_count(0)


def test_cholec80_preset_and_phone_viewport(tmp_path, open_tab):
    with start_server(tmp_path) as server:
        window = open_tab(server.url, 390, 664)
        window.page.get_by_text("Use Cholec80").click()
        window.get_button("Save").click()
        expect(window.page.locator("#legend li")).to_have_text(list(CHOLEC80_PHASES))
        window.page.get_by_role("link", name="ash").click()
        window.wait_until_idle()
        for index in range(9):
            expect(window.page.locator(".phase").nth(index)).to_be_in_viewport(ratio=1)
        window.page.locator(".phase").nth(6).click()
        assert_saved(server, [(CHOLEC80_PHASES[6], 0, 30, False)])


def test_phase_dialog_inserts_moves_renames_merges_deletes_and_undoes(fresh_server, open_tab):
    window, old_tab = open_tab(fresh_server.url), open_tab(fresh_server.get_page_url("beech"))
    page = window.page
    legend, question = page.locator("#legend li"), page.locator(".question")

    def get_field(number):
        return page.get_by_label(f"Phase {number}", exact=True)

    def save_and_confirm(expected_text):
        window.get_button("Save").click()
        expect(question).to_contain_text(expected_text)
        assert read_rows(fresh_server.output_directory, "ash") == REVIEWED
        window.get_button("Change the labels").click()
        expect(page.locator("dialog")).to_have_count(0)

    window.get_button("Phases…").click()
    window.get_button("Insert a phase above").nth(1).click()
    for name in "Extracorporeal", "NaN", "#N/A":
        window.type_into(get_field(2), name)
        window.get_button("Save").click()
        expect(page.locator("dialog .error")).to_contain_text(f"'{name}' is reserved")
    window.type_into(get_field(2), "Clip")
    window.get_button("Move down").nth(1).click()
    window.get_button("Move up").nth(3).click()
    window.get_button("Save").click()
    expect(legend).to_have_text(["Open", "Cut", "Close", "Clip"])
    assert read_rows(fresh_server.output_directory, "ash") == REVIEWED

    window.get_button("Phases…").click()
    page.get_by_label("Merge phase 2").press("ArrowDown")
    window.get_button("Delete").nth(1).click()
    save_and_confirm("Merge “Cut”: 0:00:10 in 1 operation (1 reviewed) becomes “Open”.Delete “Close”: 0:00:10")
    assert_saved(fresh_server, [("Open", 0, 20, True)])
    window.get_button("Undo this change").click()
    assert_saved(fresh_server, REVIEWED)
    expect(legend).to_have_count(4)

    window.get_button("Phases…").click()
    window.get_button("Delete").first.click()
    window.get_button("Keep").click()
    window.type_into(get_field(2), "Dissect")
    window.get_button("Save").click()
    question.get_by_text("Cancel").click()
    save_and_confirm("Rename “Cut”")
    old_tab.press_keys("2")
    assert_saved(fresh_server, [("Dissect", 0, 30, False)], "beech")
    old_tab.get_button("Edit the phases…").click()
    old_tab.get_button("Undo the last change").click()
    old_tab.get_button("Undo it").click()
    assert_saved(fresh_server, REVIEWED)
    assert_saved(fresh_server, [("Cut", 0, 30, False)], "beech")


def test_rescan_remove_restore_and_overwritten_recording(fresh_server, open_tab):
    window, old_tab = open_tab(fresh_server.url), open_tab(fresh_server.get_page_url("ash"))
    links = window.page.locator("#rows a")
    write_recording(fresh_server.archive / "elm.mp4", 4)
    window.get_button("Rescan").click()
    expect(window.page.locator("#notices")).to_contain_text("Rescan found")
    expect(links).to_have_text(["ash", "beech", "cedar", "elm"])
    window.get_button("Dismiss").click()
    expect(window.page.locator(".notice")).to_have_count(0)
    write_recording(fresh_server.output_directory / "other.mp4", 6).replace(fresh_server.archive / "ash.mp4")
    window.get_button("Rescan").click()
    expect(old_tab.page.locator("#notices")).to_contain_text("its labels are set aside")
    assert_saved(fresh_server, [])
    window.get_button("Same operation: use the labels").click()
    assert_saved(fresh_server, REVIEWED)
    window.get_button("Remove ash").click()
    window.get_button("Remove").click()
    expect(links).to_have_text(["beech", "cedar", "elm"])
    assert_saved(fresh_server, [])
    window.get_button("Restore ash").click()
    assert_saved(fresh_server, REVIEWED)


def test_locked_table_is_reported_and_a_stale_copy_can_be_reverted(server, open_labelled):
    window = open_labelled(REVIEWED)
    stale_table, notices = (server.output_directory / "phases.csv").read_bytes(), window.page.locator("#notices")
    (server.output_directory / "phases.csv.lock").touch()
    window.press_keys("Shift+Digit3", "Control+z", "]")
    expect(notices).to_contain_text("close it there")
    (server.output_directory / "phases.csv.lock").unlink()
    assert_saved(server, create_labels(0, 11, 20, reviewed=True))
    expect(notices).to_be_empty()
    (server.output_directory / "phases.csv").write_bytes(stale_table)
    window.get_button("Bring them back").click()
    assert_saved(server, create_labels(0, 11, 20, reviewed=True))


def test_edits_of_a_tab_from_before_a_restart_are_applied_once(fresh_server, open_tab):
    old_tab = open_tab(fresh_server.get_page_url("ash"))
    fresh_server.process.kill()
    fresh_server.process.wait()
    old_tab.press_keys("Shift+Digit3")
    with ReviewServer("--out", fresh_server.output_directory) as server:
        new_tab = open_tab(server.get_page_url("ash"))
        assert_saved(fresh_server, [("Close", 0, 10, True), *REVIEWED[1:]])
        expect(new_tab.page.locator("#current")).to_have_text("Close")
        new_tab.press_keys("Shift+Digit1")
        assert_saved(fresh_server, REVIEWED)
        old_tab.press_keys("End", "Shift+Digit1")
        open_tab(server.url)
        assert_saved(fresh_server, [*REVIEWED[:2], ("Open", 20, 30, True)])
        expect(old_tab.page.locator("#saved")).to_have_text("Saved")


def test_double_click_triggers_one_action(server, open_labelled):
    window = open_labelled(create_labels(0, 10, 20))
    window.press_keys("End")
    window.page.locator("[data-do=removeSegment]").dblclick()
    window.page.locator("[data-do=toggleReviewed]").dblclick()
    window.wait_until_idle()
    assert_saved(server, create_labels(0, 10, reviewed=True))
    assert not server.get_json("cohort")["job"]["running"]


def test_history_pagination_and_reviewed_flag_confirmation(server, open_labelled):
    for step in range(22):
        set_labels(server, create_labels(0, 1 + step / 2, 20))
    window = open_labelled(create_labels(0, 11.5, 20, reviewed=True))
    versions = window.page.locator("#versions button")
    window.get_button("History").click()
    expect(versions).to_have_count(20)
    expect(versions.first).to_contain_text("Marked as reviewed")
    expect(versions.nth(1)).to_contain_text("0:00:11.00 to 0:00:11.50: Cut → Open")
    window.get_button("Older versions").click()
    versions.nth(21).click()
    window.get_button("Restore as reviewed").click()
    assert_saved(server, create_labels(0, 1.5, 20, reviewed=True))
    window.press_keys("h")
    versions.nth(2).click()
    window.get_button("Restore as not reviewed").click()
    assert_saved(server, create_labels(0, 11.5, 20))


def test_second_o_key_ends_out_of_body_interval(server, open_labelled):
    window = open_labelled(create_labels(0, 10, 20))
    for time in 3, 6, 10, 12:
        window.seek_to(time)
        window.press_keys("o")
    expected = [
        ("Open", 0, 3),
        ("Out of body", 3, 6),
        ("Open", 6, 10),
        ("Out of body", 10, 12),
        ("Cut", 12, 20),
        ("Close", 20, 30),
    ]
    assert_saved(server, [(*row, False) for row in expected])


def test_short_segment_drag_defers_key_press(server, open_labelled):
    window = open_labelled(create_labels(0, 10, 10.05))
    box, mouse = window.page.locator(".boundary").first.bounding_box(), window.page.mouse
    pixels_per_second = window.page.locator("#track").bounding_box()["width"] / 30
    mouse.move(box["x"] + 7, box["y"] + 9)
    mouse.down()
    mouse.move(box["x"] + 7 - 3.8 * pixels_per_second, box["y"], steps=3)
    window.press_keys("r")
    mouse.up()
    assert_saved(server, create_labels(0, 6, 10.05, reviewed=True))


def test_low_label_coverage_requires_confirmation(server, open_labelled):
    window = open_labelled([("Open", 0, 2, False)])
    window.press_keys("r")
    expect(window.page.locator(".question")).to_contain_text("Only 7%")
    window.press_keys("Escape")
    expect(window.page.locator("#status")).to_have_text("Started")
    window.page.locator("[data-do=toggleReviewed]").click()
    window.get_button("Mark reviewed anyway").click()
    assert_saved(server, [("Open", 0, 2, True)])


def test_transport_controls_help_and_next(server, open_labelled):
    set_labels(server, create_labels(0), "beech")
    window = open_labelled(create_labels(0, 10, 20))
    page, time = window.page, window.page.locator("#time")
    assert "Total time" in window.get_text("aside h2")
    window.type_into(time, "0:12")
    window.press_keys("Enter")
    for action, expected in (
        ("showNextFrame", "12.50"),
        ("seekToNextBoundary", "20.00"),
        ("seekToPreviousBoundary", "10.00"),
        ("showPreviousFrame", "09.50"),
    ):
        page.locator(f"[data-do={action}]").click()
        expect(time).to_have_value(f"0:00:{expected}")
    for action, start in ("moveBoundaryToPlayhead", 9.5), ("undo", 10), ("redo", 9.5):
        page.locator(f"[data-do={action}]").click()
        assert_saved(server, create_labels(0, start, 20))
    page.locator("#speed").press("ArrowDown")
    expect(page.locator("#speed")).to_have_value("2")
    page.locator("[data-do=showHelp]").click()
    window.get_button("Close").click()
    for video in "beech", "cedar":
        page.locator("[data-do=openNextOperation]").click()
        expect(page.locator("#name")).to_have_text(video)
        window.wait_until_idle()


def test_model_panel_distinguishes_quick_and_full_models(server, open_tab):
    window = open_tab(server.url)
    for model, expected in ("model-quick", "Quick model"), ("model", "Full model"):
        state = server.get_json("cohort") | {"model": {"model": model, "trained_on": 2, "expectation": ""}}
        window.page.route("**/api/cohort?", lambda route, _request, state=state: route.fulfill(json=state))
        expect(window.page.locator("#model-name")).to_contain_text(expected)


def test_decode_error_switches_to_a_proxy(server, browser):
    from test_review_browser import read_displayed_frame_number

    window, proxy_requests = browser(), []
    window.page.on("request", lambda request: "api/proxy" in request.url and proxy_requests.append(request))
    window.page.route(
        "**/api/piece?*", lambda route: route.continue_() if proxy_requests else route.fulfill(body=b"not decodable")
    )
    window.open_url(server.get_page_url("cedar"))
    window.wait_until_idle()
    window.wait_for_element("#waiting[hidden]", timeout=60)
    window.seek_to(21)
    assert read_displayed_frame_number(window) == 442 and len(proxy_requests) == 1
    expect(window.page.locator("#waiting")).to_be_hidden()
    window.page.close()


def test_undo_after_an_external_edit_shows_an_explanation(server, open_labelled):
    window = open_labelled(create_labels(0, 10, 20))
    window.press_keys("]")
    assert_saved(server, create_labels(0, 11, 20))
    set_labels(server, create_labels(0, 11, 25))
    expect(window.page.locator("[data-do=undo]")).to_be_disabled()
    window.press_keys("Control+z")
    expect(window.page.locator("#toast")).to_have_text(
        "The labels were changed elsewhere. Press H for earlier versions."
    )
    assert_saved(server, create_labels(0, 11, 25))
