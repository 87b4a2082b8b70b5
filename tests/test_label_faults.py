"""Labels and files that must be parsed correctly, rejected or reported, and never ignored. All inputs are synthetic."""

import json
import os

import numpy as np
import pandas as pd
import pytest
from numbered_videos import picture, write
from PIL import Image

from surgnb import Cohort, InputError, InputWarning
from surgnb.cohort.discovery.catalog import find_sources
from surgnb.cohort.skill import load_cohort_tips, load_skill_labels
from surgnb.core.errors import ErrorList


def write_files(directory, files):
    """Write `files` as text or bytes. Content of None writes a 4 s recording, or 30 rows of features."""
    for name, content in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        elif path.suffix == ".npy":
            np.save(path, np.zeros((30, 2)))
        else:
            write(directory / "made.mp4", range(100)).rename(path)
    return directory


@pytest.fixture
def read_segments(tmp_path):
    def read(text, **options):
        write_files(tmp_path, {"a.npy": None, "a.csv": text})
        return Cohort.open(tmp_path, fps=1, **options).phases[["phase", "start", "end"]].to_numpy().tolist()

    return read


def test_phase_ids_one_and_minus_one_are_distinct(surgnb, tmp_path):
    phases_by_role = {"pred": [1] * 4 + [-1] * 4 + [2] * 4, "truth": [-1] * 4 + [1] * 4 + [2] * 4}
    for role, steps in phases_by_role.items():
        write_files(
            tmp_path, {f"{role}/a.csv": "time,step\n" + "".join(f"{time},{step}\n" for time, step in enumerate(steps))}
        )
    scores = json.loads(surgnb("phase", "evaluate", tmp_path / "pred", tmp_path / "truth", "--json").out)
    assert scores["accuracy"] == pytest.approx(100 / 3, abs=0.01)


def test_videos_and_items_with_different_names_stay_distinct(tmp_path):
    ratings = "video,item 1-1,item 11\nop(1),5,2\nop1,5,5\n"
    cohort = Cohort.open(write_files(tmp_path, {"op(1).npy": None, "op1.npy": None, "ratings.csv": ratings}), fps=1)
    assert load_skill_labels(cohort).table.rating.to_dict() == {"op(1)": 3.5, "op1": 5}


@pytest.mark.parametrize(
    ("names", "encoding"),
    [("切開 縫合", "shift-jis"), ("止血 開腹", "shift-jis"), ("Разрез Шов", "cp1251"), ("切开 缝合", "gbk")],
)
def test_unsupported_encoding_is_rejected(read_segments, names, encoding):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_segments("phase,start\n{},0\n{},15\n".format(*names.split()).encode(encoding))


def test_windows_1252_text_is_decoded(read_segments):
    names = ["Größe „Öffnung“", "Dissecção \u2013 l\u2019artère"]
    assert [row[0] for row in read_segments("phase,start\n{},0\n{},15\n".format(*names).encode("cp1252"))] == names


@pytest.mark.parametrize("header", ["time,phase,Status", "start,phase,event", "frame,phase,type"])
@pytest.mark.parametrize("expected_text", [("START", "STOP"), ("begin", "end")])
def test_start_and_stop_rows_are_paired(read_segments, header, expected_text):
    rows = "2,A,{0}\n4,A,{1}\n9,B,{0}\n12,A,{0}\n12,B,{1}\n19,A,{1}".format(*expected_text)
    assert read_segments(f"{header}\n{rows}") == [["A", 2, 4], ["B", 9, 12], ["A", 12, 19]]


@pytest.mark.parametrize("column", ["frame", "time"])
def test_sparse_samples_leave_gaps_unlabelled(read_segments, column):
    rows = "0,A\n1,A\n2,A\n9,A\n10,A\n14,B\n20,B\n21,B\n27,B\n29,B"
    expected = [["A", 0, 3], ["A", 9, 11], ["B", 14, 15], ["B", 20, 22], ["B", 27, 28], ["B", 29, 30]]
    assert read_segments(f"{column},phase\n{rows}") == expected


@pytest.mark.parametrize(
    ("text", "expected_warning"),
    [
        ("time,phase,status\n1,A,START\n4,A,STOP\n9,B,START", "row 4: status 'START' is unpaired"),
        ("time,phase,status\n1,A,START\n4,A,STOP\n9,B,POINT", "row 4: status 'POINT' is neither"),
        ("time,phase,Ereignis\n1,A,Anfang\n4,A,Schluss\n9,B,Anfang\n20,B,Schluss", "no steady step"),
        ("time,phase\n1,A start\n4,A stop\n9,B start\n20,B stop", "look like starts and stops"),
        ("frame,phase\n0,A\n3,A\n10,A\n14,B\n25,B", "no steady step"),
        ("phase,start,duration\nA,0,5\nB,10,\nC,20,5", "'duration' is not read"),
        ("phase,time,Length (s)\nA,0,5\nB,10,4\nC,20,5", "is not read"),
        ("phase,start,bis\nA,0,5\nB,10,14\nC,20,25", "'bis' is not read"),
        ("phase,start,Checked by surgeon\nA,0,yes\nB,10,no", "row 3: Checked by surgeon 'no' looks like a review"),
    ],
)
def test_ambiguous_table_layout_is_rejected(read_segments, text, expected_warning):
    with pytest.raises(InputError, match=expected_warning):
        read_segments(text)


@pytest.mark.parametrize("heading", ["Reviewed?", "Reviewed (Y/N)", "is_reviewed"])
def test_unreviewed_rows_are_excluded_under_any_heading(read_segments, heading):
    assert read_segments(f"phase,start,end,{heading}\nA,0,20,yes\nB,20,30,no") == [["A", 0, 20]]


@pytest.mark.parametrize(
    ("heading", "cells"), [("total", (9, 4)), ("Punkte", (9, 4)), ("Surgeon ID", (1, 2)), ("Fälle", (250, 3))]
)
def test_non_item_column_is_excluded_from_the_mean(surgnb, tmp_path, heading, cells):
    ratings = "video,x,y,{}\na,4,5,{}\nb,2,2,{}\n".format(heading, *cells)
    check = ["check", write_files(tmp_path, {"a.npy": None, "b.npy": None, "ratings.csv": ratings}), "--fps", 1]
    assert surgnb(*check, "--rating-threshold", 2.5).refused(heading, "--rating-items")
    assert "1 expert and 1 novice" in surgnb(*check, "--rating-threshold", 2.5, "--rating-items", "x,y").out


DEEPLABCUT = (
    "scorer,,,me,me\nbodyparts,,,tip,tip\ncoords,,,x,y\nlabeled-data,a,img000.png,4,4\nlabeled-data,b,img025.png,9,9\n"
)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", DEEPLABCUT),
        ("CollectedData_me.csv", DEEPLABCUT),
        ("a.csv", "video,time,tip,x,y\na,0,t,4,4\nb,1,t,9,9"),
    ],
    ids=["deeplabcut", "its own name", "plain"],
)
def test_tips_file_is_split_by_video(tmp_path, name, text):
    tips = load_cohort_tips(Cohort.open(write_files(tmp_path, {"a.mp4": None, "b.mp4": None, f"tips/{name}": text})))
    assert {video: keypoints.time.tolist() for video, keypoints in tips.items()} == {"a": [0], "b": [1]}


def test_tips_whose_video_differs_from_the_file_name_are_rejected(tmp_path):
    write_files(tmp_path, {"a.mp4": None, "b.mp4": None, "tips/a.csv": DEEPLABCUT.replace(",a,", ",b,")})
    with pytest.raises(InputError, match="its rows refer to b"):
        load_cohort_tips(Cohort.open(tmp_path))


def test_fps_sets_label_fps_in_a_cohort_of_recordings(tmp_path):
    write_files(tmp_path, {"videos/a.mp4": None, "phase_annotations/a.txt": "Frame\tPhase\n1\tA\n2\tA\n3\tB\n4\tB\n"})
    assert Cohort.open(tmp_path, fps=1).phases.to_numpy().tolist() == [["a", "A", 0, 2], ["a", "B", 2, 4]]
    with pytest.raises(InputError, match="label_fps"):
        Cohort.open(tmp_path)


VALID_FILES = {"videos/a.mp4": None, "phases.csv": "video,phase,start\na,A,0\na,B,2\n"}


def test_unused_options_are_reported(surgnb, tmp_path):
    assert "--fps is not used" in surgnb("check", write_files(tmp_path, VALID_FILES), "--fps", 5).err
    with pytest.warns(InputWarning, match="--splits is not used"):
        find_sources([tmp_path], ErrorList(), splits="cholec80-40-40", split=None)


@pytest.mark.parametrize(
    "unused_file",
    ["tips/a.h5", "tips/old/a.csv", "phase_annotations/a.docx", "tool_annotations/a.mat", "tool_annotations/b-tool.txt",
     "videos/a.txt", "ratings.docx", "b.mp4", "more/b.mov", "videos/b.rmvb"],
)  # fmt: skip
def test_check_reports_an_unused_file(surgnb, tmp_path, unused_file):
    write_files(tmp_path, VALID_FILES | {"README.txt": "About"})
    assert surgnb("check", tmp_path).err == ""
    outcome = surgnb("check", write_files(tmp_path, {unused_file: "frame,phase\n0,A"}))
    assert outcome.status == 0 and "not used" in outcome.err and unused_file.rpartition("/")[2] in outcome.err


@pytest.mark.parametrize("unused_file", ["b.mp4", "videos/b.rmvb"])
def test_batch_prediction_reports_skipped_recordings(tmp_path, unused_file):
    with pytest.warns(InputWarning, match=unused_file):
        assert list(find_sources([write_files(tmp_path, VALID_FILES | {unused_file: ""})], ErrorList())) == ["a"]


def test_camcorder_extensions_are_discovered(tmp_path):
    write_files(tmp_path, dict.fromkeys(["a.mp4", "b.m2t", "c.asf", "d.MOD"]))
    assert list(find_sources([tmp_path], ErrorList())) == list(Cohort.open(tmp_path).sources) == list("abcd")


def test_an_empty_split_is_train(feature_cohort):
    assert list(find_sources([feature_cohort(["train", "", "test"])], ErrorList(), split="train")) == ["v0", "v1"]


@pytest.mark.parametrize(
    ("over", "options"),
    [
        ("Out", {"ignore": ["out"]}),
        ("unlabelled", {}),
        ("9", {"ignore": ["Out"], "phases": {1: "A", 2: "B", 9: "Out"}}),
    ],
)
def test_ignored_row_may_overlap_other_rows(read_segments, over, options):
    text = f"phase,start,end\nA,0,12\n{over},4,6\nB,12,30\n{over},11,14\n{over},28,29"
    assert read_segments(text, **options) == [["A", 0, 4], ["A", 6, 11], ["B", 14, 28], ["B", 29, 30]]


def test_from_tables_ignores_label_files_on_disk(tmp_path, monkeypatch):
    unused_files = {
        "ratings.csv": "video,x,y\na,5,5",
        "tips.csv": "video,time,tip,x,y\na,0,t,4,4",
        "tool_annotations/a.txt": "frame,Hook\n0,1",
    }
    monkeypatch.chdir(write_files(tmp_path, {"a.mp4": None} | unused_files))
    cohort = Cohort.from_tables(pd.DataFrame({"video": ["a"]}))
    assert (cohort.tools, load_cohort_tips(cohort)) == ({}, {})
    with pytest.raises(InputError, match="has no skill labels"):
        load_skill_labels(cohort)


@pytest.mark.parametrize("rows", ["A,0,5\nB,5,1e10", "A,0,5\nB,1e10,"])
def test_label_past_the_maximum_duration_is_rejected(surgnb, tmp_path, rows):
    path = write_files(tmp_path, {"a.csv": f"phase,start,end\n{rows}"}) / "a.csv"
    assert surgnb("phase", "evaluate", path, path).refused("row 3", "48 hours")


def test_file_names_that_are_not_utf8_become_distinct_text(tmp_path):
    first, second = os.fsdecode(b"caf\xe9"), os.fsdecode(b"caf\xe8")
    write_files(tmp_path, {f"{first}.npy": None, f"{second}.npy": None, f"{first}.csv": "phase,start\nA,0"})
    assert list(find_sources([tmp_path], ErrorList(), fps=1)) == ["caf%E8", "caf%E9"]
    assert Cohort.open(tmp_path, fps=1).phases.video.tolist() == ["caf%E9"]
    with pytest.raises(InputError, match="caf%E9"):
        Cohort.open(tmp_path)


def test_same_error_in_many_videos_is_merged(surgnb, feature_cohort):
    directory = feature_cohort(["train"] * 20)
    (directory / "phases.csv").write_text((directory / "phases.csv").read_text().replace("20,30", "20,31"))
    [warning] = surgnb("check", directory).err.splitlines()
    assert "trimmed 1 s" in warning and "19 more" in warning
    (directory / "videos.csv").unlink()
    other_videos = ", ".join(f"v{number}" for number in range(1, 20))
    assert surgnb("check", directory).refused("--fps", "v0.npy", f"19 more: {other_videos}.")


def test_check_reports_the_directory_with_the_lowest_frame_rate(surgnb, tmp_path):
    for name, step in {"full": 1, "sparse": 5}.items():
        (tmp_path / "frames" / name).mkdir(parents=True)
        for number in range(0, 20, step):
            Image.fromarray(picture(number)).save(tmp_path / f"frames/{name}/{number}.png")
    write_files(tmp_path, {"phases.csv": "video,phase,start\nfull,A,0\nsparse,A,0"})
    out = surgnb("check", tmp_path, "--fps", 1).out
    assert "0.2 Hz" in out and "sparse" in out and "full" not in out


def test_check_does_not_require_phase_labels_in_a_skill_cohort(surgnb, tmp_path):
    write_files(tmp_path, {"a.npy": None, "videos.csv": "video,fps,skill\na,1,expert"})
    outcome = surgnb("check", tmp_path)
    assert outcome.status == 0 and "1 expert" in outcome.out and "phase" not in outcome.out


@pytest.mark.parametrize(
    ("case", "options"),
    [("minus-one", {"fps": 1}), ("start-stop-rows", {}), ("sparse-frame-rows", {"fps": 1}), ("label-rate", {"fps": 1}),
     ("ignore-overlay", {"fps": 1, "ignore": ["camera_out"]})],
)  # fmt: skip
def test_invalid_user_files_are_reported(data, case, options):
    expected = pd.read_csv(data / "field-cases" / case / "expected.csv", dtype={"video": str, "phase": str})
    actual = Cohort.open(data / "field-cases" / case / "cohort", **options).phases
    assert actual.to_numpy().tolist() == expected.to_numpy().tolist()


def test_empty_label_file_is_reported(surgnb, tmp_path):
    write_files(tmp_path, VALID_FILES | {"tool_annotations/a.txt": "Frame\tHook\n"})
    assert "a.txt: has a header and no rows" in surgnb("check", tmp_path).err


def test_boolean_tool_column_is_parsed(tmp_path):
    write_files(tmp_path, VALID_FILES | {"tool_annotations/a.txt": "Frame,Hook,Clip,Notes\n0,1,FALSE,dark\n25,0,TRUE,"})
    assert Cohort.open(tmp_path).tools["a"].to_dict("list") == {"Hook": [1, 0], "Clip": [0, 1]}


def test_notes_column_is_not_parsed_as_ends(read_segments):
    assert read_segments("phase,start,findings\nA,0,2 small stones\nB,10,") == [["A", 0, 10], ["B", 10, 30]]
