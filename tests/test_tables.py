from datetime import time, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest

from surgnb import Cohort, InputError, InputWarning

CLEAN = "video,phase,start,end\n007,Préparation,0,12.5\n007,Clip,12.5,100\nNA,Préparation,0,70\nNA,Clip,70,100\n"
EXPECTED = [
    ["007", "Préparation", 0, 12.5],
    ["007", "Clip", 12.5, 100],
    ["NA", "Préparation", 0, 70],
    ["NA", "Clip", 70, 100],
]


@pytest.fixture
def read_segments(tmp_path):
    """Return a function that opens a cohort of two 100 s videos with a given phases.csv, and returns its segments."""
    for name in "007", "NA":
        np.save(tmp_path / f"{name}.npy", np.zeros((2500, 1)))

    def read(content=None, **options):
        if content is not None:
            (tmp_path / "phases.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return Cohort.open(tmp_path, fps=25, **options).phases.sort_values(["video", "start"]).to_numpy().tolist()

    return read


HEADER, *ROWS = CLEAN.splitlines()
SAVED_VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("12.5", '"12,5"'),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "windows": CLEAN.encode("cp1252"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "header spelling": CLEAN.replace(HEADER, " Video ID , PHASE ,Start (s),End time"),
    "column order": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()),
    "title": "Phases, second reading\n\n" + CLEAN,
    "excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows and columns": "\n,,,,,\n".join(f",{line}," for line in CLEAN.splitlines()),
    "rows out of order": "\n".join([HEADER, ROWS[0], *ROWS[:0:-1]]),
    "repeated row": CLEAN + ROWS[0],
    "clock times": CLEAN.replace("12.5", "0:00:12.5").replace("70", "1:10").replace("100", "01:40"),
    "phase spelling": CLEAN.replace("NA,Préparation", "NA, PRE\u0301PARATION").replace("NA,Clip", "NA,cl ip\u00a0"),
    "file names": CLEAN.replace("007,Clip", "007.MP4,Clip").replace("NA,", "na.mp4,"),
    "zeros lost by a spreadsheet": CLEAN.replace("007", "7"),
    "notes": "\n".join([HEADER + ",notes", *(row + ',"a; b,\nc"' for row in ROWS)]),
    "starts only": "\n".join(line.rpartition(",")[0] for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize("variant", SAVED_VARIANTS)
def test_encodings_and_delimiters_give_the_same_segments(read_segments, variant):
    assert read_segments(SAVED_VARIANTS[variant]) == EXPECTED


def test_a_workbook_with_time_cells(read_segments, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet()
    for row in [
        ["A title"],
        [],
        ["Video", "Phase", "Start", "End"],
        ["007", "Préparation", time(0), time(0, 0, 12, 500000)],
    ]:
        sheet.append(row)
    for row in [
        ["007", "Clip", 12.5, timedelta(seconds=100)],
        ["NA", "Préparation", 0, "1:10"],
        ["NA", "Clip", time(0, 1, 10), 100],
    ]:
        sheet.append(row)
    book.save(tmp_path / "phases.xlsx")
    assert read_segments() == EXPECTED


@pytest.mark.parametrize(
    "content",
    [
        "video,phase,start_frame,end_frame\nNA,A,0,1000\nNA,B,1000,2500",
        "video,phase,start_frame,end_frame\nNA,A,0,999\nNA,B,1000,2499",
        "video,phase,start_frame,end_frame\nNA,A,1,1000\nNA,B,1001,2500",
        "video,frame,phase\nNA,0,A\nNA,1000,B",
        "video,frame,phase\n" + "".join(f"NA,{n},{'AB'[n >= 1000]}\n" for n in range(2500)),
        "video,frame,phase\n" + "".join(f"NA,{n},{'AB'[n >= 1000]}\n" for n in range(0, 2500, 25)),
        "video,time,phase\n" + "".join(f"NA,{n / 10},{'AB'[n >= 400]}\n" for n in range(1000)),
    ],
    ids=["half open", "inclusive", "from one", "starts", "each frame", "each 25th frame", "tenths"],
)
def test_every_phase_table_layout(read_segments, content):
    assert read_segments(content) == [["NA", "A", 0, 40], ["NA", "B", 40, 100]]


def test_non_latin_phase_names(read_segments):
    actual = read_segments("video,phase,start\n007,Разрез,0\n007,縫合,50\nNA,РАЗРЕЗ,0\nNA,縫\u3000合,50")
    assert [row[1] for row in actual] == ["Разрез", "縫合"] * 2


def test_gaps_ignored_phases_and_unreviewed_rows_are_unlabelled(read_segments):
    rows = "NA,A,0,10,yes\nNA,out of body,10,20,\nNA,A,30,40,\nNA,B,40,50,No\nNA,unlabelled,50,100,"
    assert read_segments("video,phase,start,end,reviewed\n" + rows, ignore=["Out-of-body"]) == [
        ["NA", "A", 0, 10],
        ["NA", "A", 30, 40],
    ]


def test_labels_slightly_past_the_end_are_trimmed_with_a_warning(read_segments):
    with pytest.warns(InputWarning, match="trimmed 2 s"):
        assert read_segments(CLEAN.replace("NA,Clip,70,100", "NA,Clip,70,102")) == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("Clip,70", "Clip,60", "row 4 .* overlaps row 5"),
        ("70,100", "70,2500", "end at 0:41:40 .* recording at 0:01:40"),
        ("0,70\nNA,Clip,70,100", "0,1.1\nNA,Clip,1.1,1.6", "end at 0:00:01"),
        ("70,100", '70,"1,000"', "row 5: end '1,000' could contain a decimal separator"),
        ("12.5,100", "12,5,100", "row 3: more cells than the header"),
        ("70,100", "70,soon", "row 5: end 'soon' is not a time"),
        ("70,100", "70,1:75", "is not a time"),
        ("70,100", "70,60", "row 5: end '60' is before the start"),
        ("Préparation,0,70", "Préparation,-5,70", "row 4: start '-5' is not a time"),
        ("NA,Clip", "NA,", "row 5: phase '' is empty"),
        ("NA,Clip", ",Clip", "row 5: video '' is empty"),
        ("NA,Clip", "NB,Clip", "NB has labels but is not in the cohort"),
        ("start,end", "start,start", "more than one column means start"),
        ("start,end", "start,end_frame", "starts and ends must match"),
        ("phase", "stage", "has no phase column.*video, stage"),
        ("start,end", "start,duration", "'duration' is not read"),
        ("007,Clip", "7,Clip", "7 has labels but is not in the cohort"),
    ],
)
def test_error_messages_name_the_cause(read_segments, old, new, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_segments(CLEAN.replace(old, new))


def test_labels_at_the_wrong_frame_rate_are_rejected(read_segments):
    with pytest.raises(InputError, match="Check the frame rate"):
        read_segments("video,frame,phase\n" + "".join(f"NA,{n},A\n" for n in range(2083)))


def test_starts_in_the_wrong_unit_are_rejected(read_segments):
    with pytest.raises(InputError, match="Check the frame rate"):
        read_segments("video,phase,start_frame\nNA,A,0\nNA,B,30\nNA,C,70")


def test_a_split_under_another_heading_is_not_ignored(read_segments, tmp_path):
    (tmp_path / "videos.csv").write_text("video,usage\n007,train\nNA,Test\n")
    with pytest.raises(InputError, match="usage 'Test' looks like a split"):
        read_segments(CLEAN)


def test_from_tables_matches_the_files(read_segments, tmp_path):
    videos = pd.DataFrame({"video": ["007", "NA"], "path": ["007.npy", tmp_path / "NA.npy"], "fps": 25})
    phases = pd.DataFrame(EXPECTED, columns=["video", "phase", "start", "end"])
    assert Cohort.from_tables(videos, phases, folder=tmp_path).phases.to_numpy().tolist() == EXPECTED


@pytest.mark.parametrize(
    "pair",
    [
        "-1|1",
        "Step 1-1|Step 11",
        "1 2|12",
        "Step -1|Step 1",
        "Node-|Node",
        "1(2)|12",
        "1²|12",
        "_1|1",
        "Cut (a)b|Cut a(b)",
    ],
)
def test_names_that_differ_beyond_case_and_spacing_stay_distinct(read_segments, pair):
    first, second = pair.split("|")
    assert read_segments(f"video,phase,start\nNA,{first},0\nNA,{second},50") == [
        ["NA", first, 0, 50],
        ["NA", second, 50, 100],
    ]


def test_ignored_intervals_are_stored_separately(read_segments, tmp_path):
    read_segments("video,phase,start,end\nNA,A,0,10\nNA,out of body,10,20\nNA,A,30,40\nNA,Unlabelled,50,100")
    ignored = Cohort.open(tmp_path, fps=25, ignore=["Out-of-body"]).ignored
    assert ignored.to_numpy().tolist() == [["NA", "out of body", 10, 20], ["NA", "Unlabelled", 50, 100]]


def test_label_fps_is_the_rate_at_which_labels_count(read_segments):
    assert read_segments("video,frame,phase\nNA,0,A\nNA,80,B", label_fps=2) == [
        ["NA", "A", 0, 40],
        ["NA", "B", 40, 100],
    ]
