"""Labels in `surgnb review` survive changes to the phases, the recordings and the database."""

import errno
import json
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pandas as pd
import pytest
from numbered_videos import write
from reviewing import SIMULATE_TABLE_LOCKS, ReviewServer, create_labels, read_rows, wait_until, write_recording
from test_parts import draw

from surgnb import Cohort
from surgnb.cohort import review_state
from surgnb.core.errors import InputError, InputWarning
from surgnb.review import routes, storage
from surgnb.review.editing import change_phases, save_detail, save_edit, set_phase_order, undo_phase_change
from surgnb.review.jobs import (
    Job,
    JobRunner,
    OperationSummary,
    _handle_message,
    find_next_operation,
    plan_job,
    save_proposal,
)
from surgnb.review.playback import PlaybackManager
from surgnb.review.project import export_tables, open_review
from surgnb.review.recordings import (
    add_recordings,
    check_recordings,
    find_reviewable_recordings,
    remove_video,
    rescan_sources,
    resolve_detached_labels,
    restore_video,
    save_source_directories,
)
from surgnb.review.segments import normalize_segments
from surgnb.video.codec.encoder import write_video

pytestmark = [
    pytest.mark.xdist_group("review-storage"),
    pytest.mark.filterwarnings("ignore::surgnb.core.errors.InputWarning"),
]
REVIEWED = create_labels(0, 10, 20, reviewed=True)


@contextmanager
def open_context(directory, archive=None):
    with open_review(directory) as review:
        if archive:
            save_source_directories(review, [archive], {})
            add_recordings(review, find_reviewable_recordings([archive]))
            set_phase_order(review, ["Open", "Cut", "Close"])
        yield routes.AppContext(review, PlaybackManager(review), JobRunner(review, Job(directory)))


def get_operations(context):
    return {operation["video"]: operation for operation in routes.get_cohort(context)["operations"]}


@pytest.fixture
def archive(tmp_path):
    for index, name in enumerate(["ash", "beech"]):
        write_recording(tmp_path / f"archive/{name}.mp4", index)
    return tmp_path / "archive"


@pytest.fixture
def context(archive, tmp_path):
    """Yield the context of a review in which ash is reviewed."""
    with open_context(tmp_path / "labels", archive) as context:
        routes.edit_labels(context, "ash", [], REVIEWED)
        yield context


@pytest.fixture
def review(context):
    return context.review


@pytest.fixture
def legacy_directory(tmp_path):
    return shutil.copytree(Path(__file__).parent / "release_0_2/review", tmp_path / "released")


def test_release_0_2_directory_opens_with_its_history(legacy_directory):
    expected = json.loads((legacy_directory / "expected.json").read_text())
    tables = {path: path.read_bytes() for path in (legacy_directory / "labels").glob("*.csv")}
    for _ in "migration", "reopening":
        with open_context(legacy_directory / "labels") as context:
            check_recordings(context.review)
            state, operations = routes.get_cohort(context), get_operations(context)
            assert [phase["name"] for phase in state["phases"]] == expected["phases"] and not state["reverted_videos"]
            assert list(operations) == list(expected["operations"])
            for video, values in expected["operations"].items():
                actual = operations[video] | {
                    "versions": [
                        (entry["author"], entry["value"]) for entry in routes.list_versions(context, video)["versions"]
                    ]
                }
                actual["doubtful"] = actual["uncertain_intervals"]  # the key in expected.json
                renamed = json.dumps(values).replace('"Cut"', '"Dissection"')
                assert json.dumps({key: actual[key] for key in values}) == renamed
        assert {path: path.read_bytes() for path in tables} == tables
    with open_context(legacy_directory / "labels") as context:
        old_version = routes.list_versions(context, "ash")["versions"][3]["value"]
        routes.edit_labels(context, "ash", context.review.get_labels("ash"), old_version)
        assert save_proposal(
            context.review, "elm", normalize_segments(create_labels(0, 9)), [], []
        )  # a model from before the rename
    table = pd.read_csv(legacy_directory / "labels/phases.csv")
    assert set(table.phase) == {"Open", "Dissection", "Close", "Out of body"}
    assert table.start[table.video == "ash"].tolist() == [0, 10, 20] and table.Remark[0] == "smoke"


def test_release_0_2_labels_of_an_overwritten_file_are_not_used(legacy_directory):
    write_recording(legacy_directory / "recordings/ash.mp4", 7)
    assert Cohort.open(legacy_directory / "labels").phases.empty
    with open_context(legacy_directory / "labels") as context:
        check_recordings(context.review)
        assert get_operations(context)["ash"]["has_detached_labels"]


def test_inserting_and_moving_phases_changes_no_label(review):
    change_phases(review, [("Close", "Close"), (None, "Clip"), ("Open", "Open"), ("Cut", "Cut")], {})
    assert read_rows(review.directory, "ash") == REVIEWED
    assert list(review.get_registry().names.values()) == ["Close", "Clip", "Open", "Cut"]


@pytest.mark.parametrize("names", [("Open", "Dissect", "Close"), ("Cut", "Open", "Close")])
def test_old_phase_name_is_not_restored_after_rename(context, review, names):
    stale_table = (review.directory / "phases.csv").read_text()
    job = plan_job(review, "quick", Job(review.directory))
    _handle_message(context.job_runner, job, "model", (["Open", "Cut", "Close"], None, "", 1))
    change_phases(review, list(zip(("Open", "Cut", "Close"), names, strict=True)), {})
    (review.directory / "phases.csv").write_text(stale_table)
    routes.edit_labels(context, "ash", REVIEWED, create_labels(0, 12, 20, reviewed=True))
    routes.edit_labels(
        context, "ash", review.get_labels("ash"), routes.list_versions(context, "ash")["versions"][-1]["value"]
    )
    _handle_message(context.job_runner, job, "proposal", ("beech", normalize_segments(create_labels(0, 5, 9)), [], []))
    for video in "ash", "beech":
        assert tuple(row[0] for row in read_rows(review.directory, video)) == names
    assert tuple(review.get_registry().names.values()) == names


@pytest.mark.parametrize("replacement", ["Open", "unlabelled"])
def test_undoing_a_merge_or_deletion_keeps_later_edits(context, review, replacement):
    base, entries = [[name, name] for name in ("Open", "Cut", "Close")], [["Open", "Open"], ["Close", "Close"]]
    [summary] = routes.edit_phases(context, base, entries, {"Cut": replacement}, preview=True)
    assert (summary["seconds"], summary["videos"], summary["reviewed_count"]) == (10, ["ash"], 1)
    assert read_rows(review.directory, "ash") == REVIEWED
    routes.edit_phases(context, base, entries, {"Cut": replacement})
    assert Cohort.open(review.directory).phase_names == ["Open", "Close"]
    with pytest.raises(InputError, match="changed elsewhere"):
        routes.edit_phases(context, base, entries, {"Cut": replacement})
    routes.edit_labels(context, "ash", [], [("Close", 18, 20, True)])
    undo_phase_change(review)
    assert read_rows(review.directory, "ash") == create_labels(0, 10, 18, reviewed=True)


@pytest.mark.parametrize("name", ["Extracorporeal", "NaN", "#N/A", "null", "Unlabelled", " ", "open", "'=a", "a\0"])
def test_reserved_phase_name_is_rejected(review, name):
    with pytest.raises(InputError, match="name"):
        change_phases(review, [("Open", "Open"), ("Cut", name), ("Close", "Close")], {})
    assert read_rows(review.directory, "ash") == REVIEWED


def test_partially_copied_recording_keeps_labels_and_updates_duration(archive, tmp_path):
    content = write(tmp_path / "whole.ts", range(600), fps=10).read_bytes()
    (archive / "cedar.ts").write_bytes(content[: len(content) // 376 * 188])
    with open_context(tmp_path / "other") as context:
        (review := context.review).allow_damage = True
        add_recordings(review, find_reviewable_recordings([archive / "cedar.ts"]))
        assert routes.get_duration(context, "cedar") < 40
        routes.edit_labels(context, "cedar", [], create_labels(0, 10, reviewed=True, end=20))
        (archive / "cedar.ts").write_bytes(content)
        routes.edit_labels(context, "cedar", [], [("Cut", 20, 60, True)])
        change_phases(review, [("Open", "Access"), ("Cut", "Cut")], {})
        assert read_rows(review.directory, "cedar") == [("Access", 0, 10, True), ("Cut", 10, 60, True)]
        assert get_operations(context)["cedar"]["duration"] == 60


def test_cached_length_never_clips_labels(review):
    with review.transaction():
        review.history.set_metadata("length", "ash", 12)
    change_phases(review, [("Open", "Access"), ("Cut", "Cut"), ("Close", "Close")], {})
    assert read_rows(review.directory, "ash")[1:] == REVIEWED[1:]


def test_overwritten_recording_is_excluded_from_clips_and_reports(archive, tmp_path, surgnb):
    with ReviewServer(archive, "--out", output_directory := tmp_path / "labels") as server:
        for video in "ash", "beech":
            server.post_json("edit", video=video, base=[], segments=REVIEWED)
    write_recording(archive / "ash.mp4", 5)
    outcome = surgnb("phase", "report", output_directory, "--out", tmp_path / "report")
    assert outcome.status == 0 and set(pd.read_csv(tmp_path / "report/durations.csv").video) == {"beech"}
    assert "is not the recording that ash was labelled on" in outcome.err
    assert surgnb("phase", "clips", output_directory, "--phase", "Cut", "--out", tmp_path / "clips").status == 0
    assert [path.stem for path in (tmp_path / "clips").rglob("*.mp4") if "ash" in str(path.name)] == []
    assert list((tmp_path / "clips").rglob("*beech*"))


def test_overwritten_recording_has_its_labels_detached(context, review, archive):
    write_recording(archive / "ash.mp4", 5)
    with pytest.raises(InputError, match="was replaced"):
        routes.edit_labels(context, "ash", REVIEWED, create_labels(0, 12, 20, reviewed=True), revision="")
    operation = get_operations(context)["ash"]
    assert (operation["status"], operation["has_detached_labels"], read_rows(review.directory, "ash")) == (
        "unlabelled",
        True,
        [],
    )
    resolve_detached_labels(review, "ash", attach=True)
    assert read_rows(review.directory, "ash") == REVIEWED and len(Cohort.open(review.directory).phases) == 3


def test_labels_follow_files_whose_names_are_swapped(review, archive):
    beech_labels = save_edit(review, "beech", [], normalize_segments(create_labels(0, 5)))
    for old, new in ("ash", "spare"), ("beech", "ash"), ("spare", "beech"):
        (archive / f"{old}.mp4").rename(archive / f"{new}.mp4")
    rescan_sources(review)
    assert (read_rows(review.directory, "ash"), read_rows(review.directory, "beech")) == (beech_labels, REVIEWED)


@pytest.mark.parametrize(("first_parts", "offset"), [((1, 2), 0), ((3, 4), 4)])
def test_later_parts_join_and_follow_a_move(tmp_path, first_parts, offset):
    archive, frames = tmp_path / "archive", draw(0, 80)

    def write_parts(numbers):
        for number in numbers:
            write_video(archive / f"case_{number:03}.mp4", frames[20 * number - 20 : 20 * number], 10)

    write_parts(first_parts)
    with open_context(tmp_path / "labels", archive) as context:
        [video] = get_operations(context)
        routes.edit_labels(context, video, [], create_labels(0, 1, reviewed=True, end=4))
        write_parts({1, 2, 3, 4} - set(first_parts))
        assert rescan_sources(context.review)[0] == []
        add_recordings(context.review, find_reviewable_recordings([archive.rename(tmp_path / "moved")]))
    cohort = Cohort.open(tmp_path / "labels")
    assert cohort.videos.duration.to_dict() == {video: 8}
    assert [path.parent.name for path in cohort.sources[video].paths] == ["moved"] * 4
    assert read_rows(tmp_path / "labels", video) == create_labels(offset, offset + 1, reviewed=True, end=offset + 4)


def test_partially_copied_file_is_tracked_after_move(context, review, archive, tmp_path):
    content = write_recording(tmp_path / "whole.mp4", 4).read_bytes()
    (archive / "cedar.mp4").write_bytes(content[:999])
    assert rescan_sources(review)[0] == ["cedar"]
    (archive / "cedar.mp4").write_bytes(content)
    routes.edit_labels(context, "cedar", [], REVIEWED)
    assert add_recordings(review, find_reviewable_recordings([archive.rename(tmp_path / "moved")])) == []
    assert Cohort.open(review.directory).phases.video.unique().tolist() == ["ash", "cedar"]


@pytest.mark.parametrize("method", ["button", "spreadsheet"])
def test_removed_recording_blocks_nothing_and_can_be_restored(context, review, method):
    save_detail(review, "ash", "surgeon", "A")
    if method == "button":
        remove_video(review, "ash")
    else:
        pd.read_csv(review.directory / "videos.csv")[1:].to_csv(review.directory / "videos.csv", index=False)
    assert rescan_sources(review)[0] == [] and routes.get_cohort(context)["removed"] == ["ash"]
    assert Cohort.open(review.directory).videos.index.tolist() == ["beech"]
    restore_video(review, "ash")
    assert read_rows(review.directory, "ash") == REVIEWED and Cohort.open(review.directory).videos.surgeon["ash"] == "A"


def test_video_renamed_in_the_table_keeps_its_labels_and_history(context, review):
    path = review.directory / "videos.csv"
    path.write_text(path.read_text().replace("\nash,", "\noak,"))
    assert len(routes.list_versions(context, "oak")["versions"]) == 1
    assert Cohort.open(review.directory).phases.video.tolist() == ["oak"] * 3


def test_missing_labelled_file_error_is_consistent(context, review, archive, tmp_path, surgnb):
    (archive / "ash.mp4").unlink()
    rescan_sources(review)
    assert "Remove" in get_operations(context)["ash"]["error"]
    for command in "report", "train":
        assert surgnb("phase", command, review.directory, "--out", tmp_path / command).refused("ash.mp4", "Remove")
    remove_video(review, "ash")
    assert Cohort.open(review.directory).videos.index.tolist() == ["beech"]


def test_unlabelled_unreadable_file_blocks_nothing(review, archive, tmp_path, surgnb):
    (archive / "broken.mp4").write_bytes(b"no video")
    rescan_sources(review)
    (archive / "beech.mp4").unlink()
    assert surgnb("phase", "report", review.directory, "--out", tmp_path / "report").status == 0
    assert Cohort.open(review.directory).videos.index.tolist() == ["ash"]
    job = plan_job(review, "quick", Job(review.directory))
    assert job.train_videos == ("ash",) and "beech" not in job.sources


def test_locked_table_records_one_version_per_edit(archive, tmp_path):
    mistaken, final = create_labels(0, 3, 20, reviewed=True), create_labels(0, 10, 25, reviewed=True)
    with ReviewServer(archive, "--out", output_directory := tmp_path / "labels", setup=SIMULATE_TABLE_LOCKS) as server:
        server.post_json("edit", video="ash", base=[], segments=REVIEWED)
        (output_directory / "phases.csv.lock").touch()
        for base, segments in (REVIEWED, mistaken), (mistaken, REVIEWED), (REVIEWED, final):
            server.post_json("edit", video="ash", base=base, segments=segments)
        assert (
            not server.get_json("cohort")["reverted_videos"]
            and "close it there" in server.get_json("cohort")["export_error"]
        )
    with pytest.raises(InputError, match="lacks saved edits to ash"):
        review_state.wait_for_export(output_directory, timeout=0)
    (output_directory / "phases.csv.lock").unlink()
    with open_context(output_directory) as context:
        assert read_rows(output_directory, "ash") == final and not routes.get_cohort(context)["reverted_videos"]
        assert len(routes.list_versions(context, "ash")["versions"]) == 4


def test_spreadsheet_edit_merges_with_edits_made_while_it_locked_the_table(context, review, monkeypatch):
    def reject_write(path, content):
        raise PermissionError(13, "Permission denied", str(path))

    with review.lock:
        with monkeypatch.context() as patch:
            patch.setattr(storage, "write_durably", reject_write)
            routes.edit_labels(context, "ash", REVIEWED, create_labels(0, 8, 20, reviewed=True))
        path = review.directory / "phases.csv"
        path.write_text(path.read_text().replace(",20,", ",22,"))
        export_tables(review)
    assert (
        read_rows(review.directory, "ash") == create_labels(0, 8, 22, reviewed=True)
        and not routes.get_cohort(context)["reverted_videos"]
    )


def test_full_disk_returns_error_and_rolls_back(archive, tmp_path):
    setup = """
from surgnb.review.storage import History
load = History.load_cache
History.load_cache = lambda self: (self.database.execute("pragma max_page_count = 40"), load(self))[1]
"""
    large = [(("Open", "Cut")[index % 2], index / 500, (index + 1) / 500, False) for index in range(15000)]
    with ReviewServer(archive, "--out", tmp_path / "labels", setup=setup) as server:
        assert "is full" in server.post_json("edit", video="ash", base=[], segments=large, id="retried")["error"]
        assert server.get_json("versions", video="ash")["versions"] == []
        server.post_json("edit", video="ash", base=[], segments=REVIEWED, id="retried")
        assert read_rows(tmp_path / "labels", "ash") == REVIEWED


def test_full_disk_during_export_returns_error(context, monkeypatch):
    def reject_flush(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(storage.os, "fsync", reject_flush)
    assert "phases.csv is full" in routes.edit_labels(context, "beech", [], REVIEWED)["export_error"]


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.99])
@pytest.mark.parametrize("has_backup", [True, False])
def test_truncated_database_is_repaired_and_loses_no_label(legacy_directory, fraction, has_backup):
    if has_backup:
        with open_review(legacy_directory / "labels"):
            pass
    table, path = (legacy_directory / "labels/phases.csv").read_bytes(), legacy_directory / "labels/.review/history.db"
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.warns(InputWarning, match="has been rebuilt"), open_context(legacy_directory / "labels") as context:
        state = routes.get_cohort(context)
        assert "was damaged" in state["repair_message"] and not state["reverted_videos"]
        assert [phase["name"] for phase in state["phases"]] == ["Open", "Dissection", "Close", "Unused"]
        assert [len(operation["segments"]) for operation in state["operations"]] == [3, 3, 3, 0]
        assert state["operations"][0]["status"] == "reviewed" and state["operations"][0]["surgeon"] == "Ødegård"
        assert len(routes.list_versions(context, "ash")["versions"]) >= (6 if has_backup or fraction >= 0.5 else 1)
    assert (legacy_directory / "labels/phases.csv").read_bytes() == table
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("pragma integrity_check").fetchone() == ("ok",)


def test_malformed_requests_and_ambiguous_dates_are_rejected(archive, tmp_path):
    with ReviewServer(archive, "--out", tmp_path / "labels") as server:
        huge_time = {"video": "ash", "base": [], "segments": [["A", 0, 10**999, 0]]}
        for body in (
            "[" * 500_000,
            '{"video":' * 100_000,
            "[]",
            json.dumps(huge_time),
        ):
            assert server.send_request(f"{server.path}api/edit", body).status == 400
        assert server.post_json("detail", video="ash", column="date", value="04/02/26")["code"] == "ambiguous_date"
        assert server.post_json("detail", video="ash", column="date", value="25/02/2026") == "2026-02-25"
        write_recording(archive / "cedar.mp4", 3)
        wait_until(lambda: len(server.get_json("cohort")["operations"]) == 3, 120)  # with no Rescan and no restart


def test_history_is_paginated_and_lists_changes(context, review):
    for step in range(1, 31):
        routes.edit_labels(context, "ash", review.get_labels("ash"), create_labels(0, 10 + step / 4, 20, reviewed=True))
    first = routes.list_versions(context, "ash")
    second = routes.list_versions(context, "ash", before=first["versions"][-1]["number"])
    assert [(len(page["versions"]), page["has_more"]) for page in (first, second)] == [(20, True), (11, False)]
    assert first["versions"][-1]["changes"] == [("Cut", "Open", 12.5, 12.75)]


def test_edit_and_proposal_do_not_process_other_operations(context, review, monkeypatch):
    """Count the rows that are parsed or formatted, as a proxy for the cost that benchmarks/review.py measures."""
    with review.lock:  # blocks the export thread
        calls, format_csv = [], storage._format_csv
        monkeypatch.setattr("surgnb.review.project.MAX_SMALL_TABLE_SIZE", 0)
        monkeypatch.setattr(storage, "read_table", lambda *arguments: pytest.fail("A table was parsed again."))
        monkeypatch.setattr(storage, "_format_csv", lambda rows: calls.append(text := format_csv(rows)) or text)
        save_proposal(review, "beech", normalize_segments(create_labels(0, 5)), [], [])
        routes.edit_labels(context, "beech", create_labels(0, 5), create_labels(0, 6))
        assert not calls
    wait_until(lambda: read_rows(review.directory, "beech") == create_labels(0, 6))
    assert not [text for text in calls if "ash" in text]


@pytest.mark.parametrize("times", [(12, 8), (8, 12), (14, 12), (6, 8)])
def test_concurrent_boundary_moves_keep_last_write(context, review, times):
    for time in times:
        routes.edit_labels(context, "ash", REVIEWED, create_labels(0, time, 20, reviewed=True))
    assert read_rows(review.directory, "ash") == create_labels(0, times[1], 20, reviewed=True)


def test_undo_restores_proposed_status_and_allows_new_proposal(context, review):
    save_proposal(review, "beech", normalize_segments(create_labels(0, 5)), [], [])
    routes.edit_labels(context, "beech", create_labels(0, 5), create_labels(0, 6))
    assert get_operations(context)["beech"]["status"] == "started"
    routes.edit_labels(context, "beech", create_labels(0, 6), create_labels(0, 5))
    assert routes.get_cohort(context, "beech")["operations"][0]["status"] == "proposed"
    assert list(review_state.read_review_state(review.directory).proposals) == ["beech"]
    _handle_message(
        context.job_runner,
        Job(review.directory),
        "proposal",
        ("beech", normalize_segments(create_labels(0, 9)), [], []),
    )
    assert read_rows(review.directory, "beech") == create_labels(0, 9)


def test_next_visits_every_unfinished_operation():
    operations = [
        OperationSummary("a", "started"),
        OperationSummary("b", "started"),
        OperationSummary("c"),
        OperationSummary("d", "reviewed"),
    ]
    assert [find_next_operation(operations, video).video for video in "dabc"] == ["a", "b", "c", "a"]


@pytest.mark.parametrize("is_restored_first", [True, False])
@pytest.mark.parametrize("method", ["remove", "overwrite"])
def test_undoing_merges_reverts_detached_labels(review, archive, method, is_restored_first):
    content = (archive / "ash.mp4").read_bytes()
    change_phases(review, [("Open", "Open"), ("Close", "Close")], {"Cut": "Open"})
    change_phases(review, [("Open", "Open")], {"Close": "Open"})
    remove_video(review, "ash") if method == "remove" else write_recording(archive / "ash.mp4", 5)
    check_recordings(review)
    assert read_rows(review.directory, "ash") == []

    def restore_recording():
        restore_video(review, "ash") if method == "remove" else (archive / "ash.mp4").write_bytes(content)
        check_recordings(review)

    if is_restored_first:
        restore_recording()
    undo_phase_change(review)
    undo_phase_change(review)
    restore_recording()
    assert read_rows(review.directory, "ash") == REVIEWED


@pytest.mark.parametrize(("video", "expected"), [("ash", REVIEWED), ("beech", [])])
def test_removed_recording_stays_removed_after_file_rename(review, archive, video, expected):
    save_detail(review, video, "surgeon", "A")
    remove_video(review, video)
    (archive / f"{video}.mp4").rename(archive / "renamed.mp4")
    assert rescan_sources(review)[0] == [] and len(review.videos) == 1
    restore_video(review, video)
    assert review.videos.path[video].name == "renamed.mp4" and review.get_detail(video, "surgeon") == "A"
    assert read_rows(review.directory, video) == expected


@pytest.mark.parametrize("is_removed", [False, True])
def test_name_derived_from_directories_is_replaced_after_file_rename(review, archive, is_removed):
    path = write_recording(archive / "Vanterpool_Rex/opE.mp4", 3)
    [video] = rescan_sources(review)[0]
    assert "Vanterpool" in video
    save_edit(review, video, [], normalize_segments(create_labels(0, 7, reviewed=True)))
    save_detail(review, video, "surgeon", "A")
    if is_removed:
        remove_video(review, video)
    path.rename(archive / "done.mp4")
    assert rescan_sources(review)[0] == []
    restore_video(review, "done")
    assert read_rows(review.directory, "done") == create_labels(0, 7, reviewed=True)
    assert Cohort.open(review.directory).videos.surgeon.to_dict() == {"ash": "", "beech": "", "done": "A"}
    assert "Vanterpool" not in (review.directory / "phases.csv").read_text()
