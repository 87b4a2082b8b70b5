"""`surgnb review` without a browser: access control, and the durability of edits."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from http.client import HTTPException

import numpy as np
import pandas as pd
import psutil
import pytest
from numbered_videos import write
from reviewing import SIMULATE_TABLE_LOCKS, ReviewServer, wait_until

from surgnb import Cohort, read_frames
from surgnb.core import progress
from surgnb.core.errors import InputError
from surgnb.review import editing, jobs, project
from surgnb.review.jobs import (
    Job,
    OperationSummary,
    describe_priority,
    plan_job,
    prioritize_operations,
    run_job,
    save_proposal,
)
from surgnb.review.phases import OUT_OF_BODY
from surgnb.review.playback import PlaybackManager
from surgnb.review.recordings import add_recordings, find_reviewable_recordings
from surgnb.review.routes import AppContext, get_frame_times
from surgnb.review.segments import Segment, normalize_segments
from surgnb.video.codec.encoder import write_video

pytestmark = pytest.mark.xdist_group("review")


def create_segments(*starts, reviewed=False):
    """Return Open, Cut and Close segments from `starts` until 30 seconds."""
    rows = zip(("Open", "Cut", "Close"), starts, (*starts[1:], 30), strict=False)
    return normalize_segments((*row, reviewed) for row in rows)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    archive = tmp_path_factory.mktemp("archive")
    for index, name in enumerate(["ash", "beech", "cedar"]):
        write(archive / f"{name}.mp4", range(60 * index, 60 * index + 60), fps=2, start=-60 * index)
    (archive / "notes.txt").write_text("PRIVATE")
    return archive


@pytest.fixture
def review(archive, tmp_path):
    with project.open_review(tmp_path / "labels") as review:
        add_recordings(review, find_reviewable_recordings([archive]))
        yield review


@pytest.fixture(scope="module")
def server(archive, tmp_path_factory):
    with ReviewServer(archive, "--out", output_directory := tmp_path_factory.mktemp("labels")) as server:
        server.output_directory = output_directory
        yield server


def get_statuses(review):
    with review.synchronized():
        return [operation.status for operation in jobs.list_operations(review)]


def test_server_binds_only_to_loopback(server):
    wait_until(lambda: server.send_request(server.path).status == 200)
    sockets = psutil.Process(server.process.pid).net_connections()
    assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize(
    "path", ["", "list.js", "api/cohort", "api/piece?video=ash&number=0", "api/still?video=ash&time=1"]
)
def test_invalid_token_host_or_origin_is_rejected(server, path):
    wait_until(lambda: server.get_json("pieces", video="ash", time=0)["chunks"][0]["ready"], 60)  # starts the proxy
    result = server.send_request(server.path + path, Origin=f"http://127.0.0.1:{server.port}")
    assert result.status == 200
    assert result.headers["Cache-Control"] == "no-store"
    assert "default-src 'self'" in result.headers["Content-Security-Policy"]
    rejected = [server.send_request(prefix + path) for prefix in ("/", server.path[:-2] + "/", "/%C3%A9/")]
    rejected += [
        server.send_request(server.path + path, Host=host) for host in (f"example.org:{server.port}", "127.0.0.1")
    ]
    rejected += [server.send_request(server.path + path, Origin=origin) for origin in ("null", "http://127.0.0.1:1")]
    assert {response.status for response in rejected} == {403}
    assert not any(server.path.strip("/").encode() in response.body for response in rejected)


def test_cross_origin_post_and_get_do_not_modify_state(server):
    body = json.dumps({"video": "ash", "column": "surgeon", "value": "Intruder"})
    assert server.send_request(server.path + "api/detail", body, Origin="http://example.org").status == 403
    assert server.send_request(server.path + "api/detail?video=ash&column=surgeon&value=Intruder").status == 404
    assert "Intruder" not in (server.output_directory / "videos.csv").read_text()


def test_only_listed_recordings_are_served(server, archive):
    other = write(archive.parent / "other.mp4", range(4))
    paths = ["../server.py", "%2e%2e/server.py", f"/{archive}/notes.txt", "api/piece?video=ash&number=-1"]
    paths += [f"api/piece?video={name}&number=0" for name in (other, "../other.mp4", "notes.txt")]
    assert {server.send_request(server.path + path).status for path in paths} <= {404, 409}
    assert "error" in server.post_json("detail", video="ash", column="path", value=str(other))


@pytest.mark.parametrize(
    "change",
    [
        {"video": "oak"},
        {"segments": [["Open", 9, 3, False]]},
        {"segments": [["Open", 0, 9, False], ["Cut", 5, 12, False]]},
        {"segments": [["Open", float("nan"), 3, False]]},
        {"segments": 7},
    ],
)
def test_invalid_edit_returns_error_and_writes_nothing(server, change):
    assert "error" in server.post_json("edit", **{"video": "ash", "base": [], "segments": create_segments(0)} | change)
    assert len(pd.read_csv(server.output_directory / "phases.csv")) == 0


def test_one_time_token_is_single_use():
    from starlette.datastructures import Headers

    from surgnb.review.routes import AuthMiddleware

    guard, headers = AuthMiddleware(None, 80), Headers({"host": "localhost:80"})
    path = f"/{guard.one_time_token}/"
    assert guard.check_request(path, headers).headers["location"] == f"/{guard.token}/"
    assert guard.check_request(path, headers).status_code == 403


def test_invalid_arguments_leave_output_directory_unchanged(surgnb, archive, server, tmp_path):
    (foreign_directory := tmp_path / "theirs").mkdir()
    (foreign_directory / "phases.csv").write_text("mine")
    for output_directory in foreign_directory, foreign_directory / "phases.csv", archive:
        assert surgnb("review", archive, "--out", output_directory).refused("was not created by")
    assert [path.name for path in foreign_directory.iterdir()] == ["phases.csv"]
    assert surgnb("review", archive, "--out", server.output_directory).refused("is locked by")
    np.save(tmp_path / "features.npy", np.ones((9, 2)))
    for arguments, expected_text in [
        ([], "Pass the recordings"),
        ([archive, tmp_path / "gone.mp4"], "no such file"),
        ([tmp_path / "features.npy", "--fps", 1], "requires video frames"),
        ([archive, "--phases", tmp_path / "gone.txt"], "no such file"),
        ([archive, "--phases", "Cut,cut"], "unique name"),
        ([archive, "--model", foreign_directory], "theirs"),
    ]:
        assert surgnb("review", *arguments, "--out", tmp_path / "new").refused(expected_text)
        assert not (tmp_path / "new").exists()
    with socket.create_server(("127.0.0.1", 0)) as bound_socket:
        assert surgnb("review", archive, "--out", tmp_path / "new", "--port", bound_socket.getsockname()[1]).refused(
            "Port"
        )


def test_acknowledged_edits_survive_sigkill(archive, tmp_path):
    saved = [[]]

    def send_edits():
        with suppress(OSError, HTTPException):
            for step in range(1, 290):
                segments = create_segments(0, step / 10, reviewed=True)
                saved.append(server.post_json("edit", video="ash", base=saved[-1], segments=segments)["segments"])

    with ReviewServer(archive, "--out", tmp_path) as server:
        (editor := threading.Thread(target=send_edits)).start()
        wait_until(lambda: len(saved) > 5)
        time.sleep(np.random.default_rng().uniform(0, 0.1))
    editor.join()
    acknowledged_start = saved[-1][1][1]
    assert round(Cohort.open(tmp_path).phases.start[1] - acknowledged_start, 6) in (0, 0.1)
    with ReviewServer("--out", tmp_path) as restarted_server:
        assert (restarted_server.port, restarted_server.path == server.path) == (server.port, False)
        assert restarted_server.get_json("cohort")["operations"][0]["segments"][1][1] >= acknowledged_start


@pytest.mark.parametrize("has_acknowledged_edit", [False, True])
def test_kill_before_export_blocks_cohort_only_if_an_edit_was_acknowledged(archive, tmp_path, has_acknowledged_edit):
    setup = f"""{SIMULATE_TABLE_LOCKS}
from surgnb.review import project
export_tables = project.export_tables
project.export_tables = lambda review, *size: (
    os._exit(1) if len(review.get_labels("ash")) == 3 else export_tables(review, *size)
)
"""
    with ReviewServer(archive, "--out", tmp_path, setup=setup) as server:
        base = server.post_json("edit", video="ash", base=[], segments=create_segments(0, 10, reviewed=True))[
            "segments"
        ]
        if has_acknowledged_edit:
            (tmp_path / "phases.csv.lock").touch()
            server.post_json("edit", video="ash", base=base, segments=create_segments(0, 12, reviewed=True))
        with pytest.raises(ConnectionError):
            server.post_json("edit", video="ash", base=base, segments=create_segments(0, 10, 20, reviewed=True))
    if has_acknowledged_edit:
        with pytest.raises(InputError) as error:
            Cohort.open(tmp_path)
        assert error.value.code == "unexported_edits"
    else:
        assert Cohort.open(tmp_path).phases.start.tolist() == [0, 10]


def test_concurrent_edits_are_merged(review):
    base = editing.save_edit(review, "ash", [], create_segments(0, 10, 20))
    edits = [
        ("ash", base, create_segments(0, 12, 20)),
        ("ash", base, create_segments(0, 10, 25)),
        ("beech", [], create_segments(0, 5)),
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda edit: editing.save_edit(review, *edit), edits))
    assert pd.read_csv(review.directory / "phases.csv").groupby("video").start.agg(list).tolist() == [
        [0, 12, 25],
        [0, 5],
    ]


def test_external_edits_and_extra_columns_are_preserved(review):
    base = editing.save_edit(review, "ash", [], create_segments(0, 10, 20, reviewed=True))
    rows = ["Video;Phase;Start;End;Reviewed;Remark", "ash;Open;0:00;0:10;yes;fumée", "ash;Cut;10;22,5;yes;"]
    rows += ["ash;Close;22,5;30;yes;", "beech;Open;0;;yes;by hand"]
    (review.directory / "phases.csv").write_bytes("\r\n".join(rows).encode("cp1252"))
    videos = pd.read_csv(review.directory / "videos.csv", dtype=str).assign(code=["007", "", "1e3"])
    videos.to_csv(review.directory / "videos.csv", index=False, sep=";")
    editing.save_edit(review, "ash", base, create_segments(0, 8, 20, reviewed=True))
    editing.save_detail(review, "beech", "surgeon", "Ødegård")
    cohort = Cohort.open(review.directory)
    assert cohort.phases.start.tolist() == [0, 8, 22.5, 0]
    assert cohort.videos.surgeon.tolist() == ["", "Ødegård", ""]
    assert pd.read_csv(review.directory / "phases.csv").Remark.dropna().tolist() == ["fumée", "by hand"]
    assert pd.read_csv(review.directory / "videos.csv", dtype=str).code.dropna().tolist() == ["007", "1e3"]
    assert not editing.find_reverted_edits(review)


@pytest.mark.parametrize("restore", [True, False])
def test_stale_table_is_detected_after_a_restart(archive, tmp_path, restore):
    with project.open_review(tmp_path) as review:
        add_recordings(review, find_reviewable_recordings([archive]))
        base = editing.save_edit(review, "ash", [], create_segments(0, 10, 20))
        stale_tables = {path: path.read_text() for path in tmp_path.glob("*.csv")}
        editing.save_edit(review, "ash", base, create_segments(0, 15, 20))
        editing.save_edit(review, "beech", [], create_segments(0, 5))
        editing.save_detail(review, "cedar", "date", "2026-03-04")
    for path, text in stale_tables.items():
        path.write_text(text.replace(",20,", ",21,"))
    with project.open_review(tmp_path) as review:
        with review.synchronized():
            assert [video for video, *_ in editing.find_reverted_edits(review)] == ["ash", "beech", "cedar"]
        editing.resolve_reverted_edits(review, restore)
        with review.synchronized():
            assert not editing.find_reverted_edits(review)
        actual = review.get_labels("ash"), review.get_labels("beech"), review.get_detail("cedar", "date")
    assert actual == (
        (create_segments(0, 15, 21), create_segments(0, 5), "2026-03-04")
        if restore
        else (create_segments(0, 10, 21), [], "")
    )


def test_labels_survive_loss_of_leading_zeros_in_video_name(tmp_path):
    with project.open_review(tmp_path / "labels") as review:
        add_recordings(review, find_reviewable_recordings([write(tmp_path / "007.mp4", range(60), fps=2)]))
        base = editing.save_edit(review, "007", [], create_segments(0, 10, reviewed=True))
        path = review.directory / "videos.csv"
        path.write_text(path.read_text().replace("\n007,", "\n7,"))
        assert get_statuses(review) == ["reviewed"]
        editing.save_edit(review, "7", base, create_segments(0, 12, reviewed=True))
    assert Cohort.open(review.directory).phases.start.tolist() == [0, 12]


def test_cohort_route_reports_durations_and_read_errors(archive, tmp_path):
    (tmp_path / "broken.mp4").write_bytes(b"no video")
    with ReviewServer(archive / "ash.mp4", tmp_path / "broken.mp4", "--out", tmp_path / "labels") as server:
        wait_until(lambda: server.get_json("cohort")["operations"][1]["error"], 60)
        ash, broken = server.get_json("cohort")["operations"]
        assert ash["duration"] == 30 and "cannot be read" in broken["error"]
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0


def test_unparsable_rows_are_not_overwritten(review):
    path = review.directory / "phases.csv"
    path.write_text("video,phase,start,end\nash,Open,0,ten\n")
    with pytest.raises(InputError, match="row 2"):
        editing.save_edit(review, "ash", [], create_segments(0))
    assert not save_proposal(review, "ash", create_segments(0), [], [])
    editing.save_edit(review, "beech", [], create_segments(0))
    assert "ash,Open,0,ten" in path.read_text()
    path.write_text("no table")
    with pytest.raises(InputError, match="header"):
        editing.save_edit(review, "cedar", [], create_segments(0))
    assert path.read_text() == "no table"


def test_export_is_retried_after_permission_error(review, monkeypatch):
    def reject_write(path, content):
        raise PermissionError(13, "Permission denied", str(path))

    with monkeypatch.context() as patch:
        patch.setattr("surgnb.review.storage.write_durably", reject_write)
        editing.save_edit(review, "ash", [], create_segments(0, 10, reviewed=True))
        assert "Permission denied" in review.export_error
    wait_until(lambda: not review.export_error)
    assert Cohort.open(review.directory).phases.start.tolist() == [0, 10]
    with review.synchronized():
        assert not editing.find_reverted_edits(review) and not review.export_error


def test_proposal_replaces_only_proposals_and_is_excluded_from_training(review):
    editing.save_edit(review, "ash", [], create_segments(0, 10, reviewed=True))
    editing.save_edit(review, "beech", [], create_segments(0, 5))
    for start in 20, 21:
        result = [
            save_proposal(review, video, create_segments(0, start, reviewed=True), [], [])
            for video in review.videos.index
        ]
        assert result == [False, False, True]
    assert get_statuses(review) == ["reviewed", "started", "proposed"]
    assert set(Cohort.open(review.directory).phases.video) == {"ash"}
    assert plan_job(review, "quick", Job(review.directory)).train_videos == ("ash",)
    path = review.directory / "phases.csv"
    path.write_text(path.read_text().replace(",21,", ",22,"))
    assert not save_proposal(review, "cedar", create_segments(0, 3), [], [])


def test_reviewed_flag_excludes_concurrent_proposal(review):
    save_proposal(review, "ash", create_segments(0, 10), [], [])
    editing.save_edit(review, "ash", [], [Segment("Close", 20, 30, True)])
    assert Cohort.open(review.directory).phases.phase.tolist() == ["Close"]
    assert get_statuses(review)[0] == "started"


def test_partial_and_out_of_body_labels_export_to_valid_cohort(review):
    segments = [Segment("=1+1", 1, 3, True), Segment(OUT_OF_BODY, 3, 5, True), Segment('a, "b"', 5, 6, True)]
    editing.save_edit(review, "ash", [], segments)
    assert Cohort.open(review.directory).phases.phase.tolist() == ["=1+1", 'a, "b"']
    assert ",=1+1" not in (review.directory / "phases.csv").read_text()
    assert list(review.get_registry().names.values()) == ["=1+1", 'a, "b"']


def test_moved_recordings_keep_labels_and_duplicate_names_are_numbered(archive, tmp_path):
    first = shutil.copytree(archive, tmp_path / "first")
    with project.open_review(tmp_path / "labels") as review:
        add_recordings(review, find_reviewable_recordings([first]))
        editing.save_edit(review, "ash", [], create_segments(0, 10, reviewed=True))
        add_recordings(review, find_reviewable_recordings([first.rename(tmp_path / "moved")]))
        add_recordings(review, find_reviewable_recordings([write(tmp_path / "other/ash.mp4", range(9))]))
    cohort = Cohort.open(tmp_path / "labels")
    assert {name: path.parent.name for name, path in cohort.videos.path.items() if "ash" in name} == {
        "ash": "moved",
        "ash (2)": "other",
    }
    assert cohort.phases.video.tolist() == ["ash", "ash"]


def test_model_option_sets_phases_and_proposes_three_operations(phase_model, operations, tmp_path):
    recordings = [shutil.copy(path, tmp_path) for path in sorted(operations.glob("videos/*"))[:4]]
    with ReviewServer(*recordings, "--out", tmp_path / "labels", "--model", phase_model) as server:
        wait_until(lambda: time.sleep(0.5) or not server.get_json("cohort")["job"]["running"], 240)
        state = server.get_json("cohort")
    assert sorted(operation["status"] for operation in state["operations"]) == ["proposed"] * 3 + ["unlabelled"]
    assert [phase["name"] for phase in state["phases"]] == Cohort.open(operations).phase_names and not state["job"][
        "errors"
    ]
    assert set(pd.read_csv(tmp_path / "labels/phases.csv").reviewed) == {"no"}


def test_constant_frame_rate_timestamps_need_no_index(review, tmp_path):
    add_recordings(
        review, find_reviewable_recordings([write(tmp_path / "long.mp4", range(1100), Fraction(30000, 1001))])
    )
    with review.synchronized():
        context = AppContext(review, PlaybackManager(review), None)
    times, source = np.frombuffer(get_frame_times(context, "long").body), context.playback_manager.get_source("long")
    assert "index" not in vars(source)
    np.testing.assert_allclose(times, source.timeline.shown, atol=1e-6)


def test_operation_priority_order():
    operations = [
        OperationSummary("known surgeon", surgeon="A"),
        OperationSummary("new surgeon", surgeon="B"),
        OperationSummary("sure", "proposed", "A", duration=10),
        OperationSummary("unsure", "proposed", "A", duration=10, uncertain_intervals=[(0, 4)]),
        OperationSummary("strange", "proposed", "A", duration=10, warnings=["Unlike the others."]),
        OperationSummary("begun", "started", "A"),
        OperationSummary("done", "reviewed", "A"),
        OperationSummary("broken", error="Damaged."),
    ]
    order = prioritize_operations(operations)
    assert [operation.video for operation in order] == [
        "begun",
        "strange",
        "unsure",
        "sure",
        "new surgeon",
        "known surgeon",
    ]
    assert "40%" in describe_priority(order[2], operations) and "surgeon B" in describe_priority(order[4], operations)


def test_cli_import_does_not_import_server_dependencies():
    script = "import sys, surgnb.cli.main; assert not {'starlette', 'uvicorn', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_training_reports_progress_and_excludes_duplicates(operations, tiny_backbone, tmp_path, monkeypatch):
    (videos := tmp_path / "labels/videos").mkdir(parents=True)
    shutil.copy(operations / "videos/case01.mp4", videos / "a.mp4")
    write_video(videos / "b.mp4", [frame[::2, ::2] for _, frame in read_frames(videos / "a.mp4", rate=2)], 2)
    (videos.parent / "phases.csv").write_text("video,phase,start\na,Open,0\na,Cut,20\nb,Open,0\nb,Cut,21\n")
    bars, show_progress_bar = [], progress.show_progress_bar
    monkeypatch.setattr(
        progress,
        "show_progress_bar",
        lambda description, total: bars.append(description) or show_progress_bar(description, total),
    )
    messages = dict(run_job(Job(videos.parent, tmp_path / "model", ("a", "b"), backbone=str(tiny_backbone))))
    assert (
        messages["error"].startswith("b shows the same operation as a") and "open a, press Unmark" in messages["error"]
    )
    assert messages["model"][0] == ["Open", "Cut"] and messages["model"][-1] == 1
    assert bars[:3] == ["Opening recordings", "Reading recordings", "Looking for copies"]
