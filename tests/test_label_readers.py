"""Label formats, their clocks, and malformed or oversized files. All generated inputs are synthetic."""

import json
import os
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import openpyxl
import pandas as pd
import pytest
from numbered_videos import picture, write
from PIL import Image
from test_label_tools import (
    ROWS,
    SPANS,
    format_anvil,
    format_csv,
    format_elan,
    format_label_studio,
    read_phase_rows,
    write_files,
)

from surgnb import Cohort, InputError, InputWarning
from surgnb.cohort.discovery.catalog import find_sources, open_operation
from surgnb.core.errors import ErrorList

FRAME_PHASES = ["Open"] * 4 + ["Cut"] * 6
WHOLE_ROWS = [["a", "Open", 0, 4], ["a", "Cut", 4, 10]]


@pytest.fixture
def open_files(tmp_path):
    """Return a function that opens a cohort of `files` and the 10 s video `a`, which has a feature row a second."""
    return lambda files, **options: Cohort.open(write_files(tmp_path, {"a.npy": None} | files), fps=1, **options)


def get_rows(cohort):
    return cohort.phases.to_numpy().tolist()


def format_boris(*events):
    """Return an aggregated export of `events`, each of which is an observation, a file, a phase, a start and an end."""
    lines = (f"{name},{media},,{phase},STATE,{start},{end}\n" for name, media, phase, start, end in events)
    return "Observation id,Media file,Subject,Behavior,Behavior type,Start (s),Stop (s)\n" + "".join(lines)


# Formats


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ground-truth", {"fps": 1}),
        ("picture-list", {"fps": 1}),
        ("no-frame-column", {}),
        ("wide-initials", {}),
        ("supervisely", {}),
        ("other-annotator", {"annotator": "01"}),
        ("boris-two-files", {}),
    ],
)
def test_user_files_match_expected_segments(data, name, options):
    directory = data / "user-files" / name
    expected = pd.read_csv(directory / "expected.csv", dtype={"video": str, "phase": str})
    actual = Cohort.open(directory / "cohort", **options).phases
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False)


def test_user_frame_level_results_match_expected_accuracy(data, surgnb):
    directory = data / "user-files/frame-level-results"
    paths = directory / "cohort/results", directory / "cohort/truth.csv"
    scores = json.loads(surgnb("phase", "evaluate", *paths, "--fps", 1, "--json").out)
    assert scores["accuracy"] == pytest.approx(pd.read_csv(directory / "expected.csv").value[0], abs=0.001)


@pytest.mark.parametrize("lines", [FRAME_PHASES, [1] * 4 + [0] * 6], ids=["names", "ids"])
def test_ground_truth_directory_uses_mapping(tmp_path, lines):
    text = "".join(f"{line}\r\n" for line in lines)
    cohort = Cohort.open(
        write_files(tmp_path, {"videos/a.mp4": None, "groundTruth/a.txt": text, "mapping.txt": "0 Cut\n1 Open\n"}),
        fps=1,
    )
    assert (get_rows(cohort), cohort.phase_names) == (WHOLE_ROWS, ["Cut", "Open"])


@pytest.mark.parametrize("name", ["a", "a.txt"])
def test_frame_level_results_are_scored(surgnb, tmp_path, name):
    text = "### Frame level recognition: ###\n" + " ".join(["Open"] * 6 + ["Cut"] * 4)
    write_files(
        tmp_path, {f"results/{name}": text, "results/Makefile": "all:", "groundTruth/a.txt": "\n".join(FRAME_PHASES)}
    )
    outcome = surgnb("phase", "evaluate", tmp_path / "results", tmp_path / "groundTruth", "--fps", 1, "--json")
    assert json.loads(outcome.out)["accuracy"] == 80


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("a/a-{frame}.jpg {phase}", {}),
        ("/data/frames/a/{frame:04}.jpg\t{phase}", {}),
        ("a_{frame}.jpg,{phase}", {}),
        ("a/a-{frame}.jpg 0 1 {phase}", {"columns": "frame=1,phase=4"}),
    ],
)
def test_image_list_without_header(tmp_path, line, options):
    (tmp_path / "frames/a").mkdir(parents=True)
    for frame in range(1, 11):
        Image.fromarray(picture(frame)).save(tmp_path / f"frames/a/a-{frame}.jpg")
    lines = (line.format(frame=frame, phase=phase) for frame, phase in enumerate(FRAME_PHASES, start=1))
    assert read_phase_rows(write_files(tmp_path, {"phases.txt": "\n".join(lines)}), fps=1, **options) == WHOLE_ROWS


def test_table_without_frame_column(open_files):
    files = {"annotations/a_annotation.txt": "Phase\tStep\n" + "".join(f"{phase}\tOne\n" for phase in FRAME_PHASES)}
    assert get_rows(open_files(files)) == WHOLE_ROWS
    assert get_rows(open_files(files, columns="phase=Step")) == [["a", "One", 0, 10]]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("phase\n" + "Open\n" * 7, "row_count_mismatch"),
        ("phase\n" + "Open\n" * 50, "row_count_mismatch"),
        ("phase\n" + "Open\n" * 5 + "\n" + "Cut\n" * 4, "empty_frame_row"),
        ("Schritt\n" + "Open\n" * 10, "unknown_heading"),
        (
            "phase,Zeit\n" + "".join(f"{phase},{index / 2}\n" for index, phase in enumerate(FRAME_PHASES)),
            "unknown_format",
        ),
        ("phase\n" + "".join(f"step {index}\n" for index in range(10)), "unknown_format"),
    ],
)
def test_rows_that_may_not_be_frames_are_rejected(open_files, text, code):
    with pytest.raises(InputError) as caught:
        open_files({"a.csv": text})
    assert caught.value.code == code


@pytest.mark.parametrize(
    "text",
    [
        "ID,Open-S,Open-E,Open-T,Cut-S,Cut-E,Cut-T\na,1,4,2,4,9,5",
        "Patient,Open_s,Open_e,Dye_s,Dye_e,Cut_s,Cut_e\na,1,4,NA,NA,4,9",
        "Video,Open,,Cut,\n,S,E,S,E\na,1,4,4,9",
    ],
)
def test_wide_sheet_with_initials(open_files, text):
    assert get_rows(open_files({"phases.csv": text})) == ROWS


@pytest.mark.parametrize(
    "tags",
    [
        [{"name": "phase", "value": "Open", "frameRange": [5, 19]}, {"name": "phase", "value": "Cut", "frameRange": [20, 44]}],
        [{"name": "Open", "value": None, "frameRange": [5, 20]}, {"name": "Cut", "frameRange": [20, 44]}, {"name": "Done"}],
    ],
    ids=["values", "names"],
)  # fmt: skip
def test_supervisely_project(surgnb, tmp_path, tags):
    annotation = {"tags": tags, "framesCount": 50}
    write_files(tmp_path, {"meta.json": {"tags": []}, "ds0/video/a.mp4": None, "ds0/ann/a.mp4.json": annotation})
    assert read_phase_rows(tmp_path) == ROWS
    assert surgnb("check", tmp_path).err == ""


def test_boris_observation_over_two_files(tmp_path):
    events = format_boris(("o", "first.mp4", "Open", 0, 12), ("o", "second.mp4", "Cut", 12, 20))
    for index, name in enumerate(["first", "second", "third"]):
        write(
            tmp_path / f"{name}.mp4",
            range(50),
            fps=5,
            size=(64, 96 + 48 * (index == 2)),
            options={"crf": str(20 + index)},
        )
    write_files(tmp_path, {"events.csv": events})
    assert read_phase_rows(tmp_path) == [["first", "Open", 0, 12], ["first", "Cut", 12, 20]]
    assert {name: len(source.paths) for name, source in find_sources([tmp_path], ErrorList()).items()} == {
        "first": 2,
        "third": 1,
    }
    with pytest.raises(InputError, match="parts of one operation"):
        Cohort.open(tmp_path, parts="none")


@pytest.mark.parametrize(
    "files",
    [
        {"labels/a.csv": "instrument,count\nHook,3"},
        {"labels/a.csv": format_csv([("Open", 0, 10)])},
        {"labels/a_events.csv": "label,time\nBleeding,2\nSmoke,7"},
        {"labels/summary.csv": "video,label,time\na,Easy,0\nb,Hard,0"},
    ],
)
def test_labels_beside_recordings_supersede_other_tables(open_files, files):
    with pytest.warns(InputWarning, match="not used"):
        assert get_rows(open_files({"a.csv": format_csv()} | files)) == ROWS


def test_label_directory_still_adds_annotators_and_videos(open_files):
    cohort = open_files(
        {
            "a.csv": format_csv(),
            "labels/ben/a.csv": format_csv([("Open", 1, 9)]),
            "b.npy": None,
            "labels/b.csv": format_csv(),
        }
    )
    assert get_rows(cohort) == [["a", "Open", 1, 4], *(["b", *span] for span in SPANS)]


# Cell values


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("phase,start,end\nOpen,1,4\nDye,,\nCut,4,9", {}),
        ("phase,start,end\nOpen,1,4\nDye,NA,NA\nDrain,-,-\nCut,4,9", {}),
        ("phase,start_frame,end_frame\nOpen,1,4\nDye,,\nCut,4,9\nunlabelled,0,1", {}),
        ("phase,start\nOpen,1\nDye,\nCut,4\nunlabelled,9", {}),
        ("phase,start,length\nOpen,1,3\nDye,,\nCut,4,5", {"columns": "duration=length"}),
    ],
)
def test_phase_row_without_times_is_dropped(open_files, text, options):
    assert get_rows(open_files({"a.csv": text}, **options)) == ROWS


def test_end_without_start_is_an_error_with_its_location(open_files, tmp_path):
    with pytest.raises(InputError) as caught:
        open_files({"a.csv": "phase,start,end\nOpen,1,4\nCut,,9"})
    error = caught.value
    assert (error.code, error.path, error.row, error.video) == ("missing_start", tmp_path / "a.csv", 3, "a")


@pytest.mark.parametrize(("yes", "no"), [("Y", "N"), ("Yes", "No"), ("T", "F"), ("true", "false")])
def test_boolean_spellings(open_files, yes, no):
    labels = f"phase,start,end,reviewed\nOpen,1,4,{yes}\nCut,4,9,{no}"
    cohort = open_files({"a.csv": labels, "tools.csv": f"video,time,Hook\na,0,{yes}\na,1,{no}\na,2,NA"})
    assert get_rows(cohort) == ROWS[:1]
    np.testing.assert_equal(cohort.tools["a"].Hook.tolist(), [1, 0, np.nan])


def test_missing_values_from_r(open_files):
    videos = '"video"\t"path"\t"label_fps"\t"surgeon"\t"split"\n"1"\t"a"\tNA\tNA\tNA\tNA\n'
    labels = "time,phase\n" + "".join(
        f"{time},{phase}\n" for time, phase in enumerate(["NA", *FRAME_PHASES[1:9], "NA"])
    )
    cohort = open_files({"videos.tsv": videos, "a.csv": labels})
    assert get_rows(cohort) == ROWS
    assert cohort.videos.loc["a", ["surgeon", "split"]].tolist() == ["", ""]


def test_spellings_of_one_phase_make_one_segment(open_files):
    assert get_rows(open_files({"a.csv": "phase,start,end\nOpen,１,２\nOPEN,2,4\nCut,4,9"})) == ROWS


def test_listed_phase_may_be_named_na(open_files):
    assert open_files({"a.csv": format_csv([("NA", 0, 10)])}, phases=["NA"]).phases.phase.tolist() == ["NA"]


@pytest.mark.parametrize(
    "other_row", ["Cut,00:00:21:24,00:00:09:00", "Cut,00:00:21:24,00:00:40:00", "Cut,00:00:21:24,"]
)
def test_errors_quote_timecodes_as_written(open_files, other_row):
    with pytest.raises(InputError, match=r"00:00:(21:24|09:00)") as caught:
        open_files({"a.csv": f"phase,start,end\nOpen,00:00:00:00,00:00:30:00\n{other_row}"})
    assert "21.024" not in str(caught.value)


@pytest.mark.parametrize(
    "header",
    [
        "Operator,Centre,Date of procedure",
        "Primary surgeon,Institution,Surgery date",
        "Performed by,Center ID,OP-Datum",
    ],
)
def test_video_table_headings(open_files, header):
    videos = open_files({"videos.csv": f"video,{header}\na,Lee,North,2026-01-15"}).videos
    assert videos.loc["a", ["surgeon", "site", "date"]].tolist() == ["Lee", "North", "2026-01-15"]


def test_preferred_heading_takes_precedence(open_files):
    videos = open_files({"videos.csv": "video,Operator,Surgeon ID,Centre,Hospital\na,Kim,7,C,North"}).videos
    assert videos.loc["a", ["surgeon", "site", "Operator"]].tolist() == ["7", "North", "Kim"]


# Time bases


@pytest.mark.parametrize("label_fps", [24, 60])
def test_label_studio_rate_is_inferred_from_the_last_frame(tmp_path, label_fps):
    write(tmp_path / "a.mp4", range(240), fps=60)
    write_files(tmp_path, {"a.json": format_label_studio([("Open", 0, 1), ("Cut", 1, 4)], fps=label_fps)})
    assert read_phase_rows(tmp_path) == [["a", "Open", 0, 1], ["a", "Cut", 1, 4]]


def test_label_studio_ambiguous_rate_is_an_error(tmp_path):
    write(tmp_path / "a.mp4", range(240), fps=60)
    tasks = format_label_studio([("Open", 0, 3)], fps=24)
    with pytest.raises(InputError, match="--label-fps"):
        Cohort.open(write_files(tmp_path, {"a.json": tasks}))
    assert read_phase_rows(tmp_path, label_fps=24) == [["a", "Open", 0, 3]]
    tasks[0]["annotations"][0]["result"].append({"value": {"sequence": [{"frame": 12, "time": 0.5}]}})
    assert read_phase_rows(write_files(tmp_path, {"a.json": tasks})) == [["a", "Open", 0, 3]]


def write_delayed_video(path, delay):
    """Write 10 s of video at 5 fps that starts `delay` seconds after its audio."""
    with av.open(path, "w") as container:
        video = container.add_stream("libx264", 5, width=96, height=64)
        audio = container.add_stream("pcm_s16le", 8000, layout="mono")
        for second in range(10 + delay):
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
            samples.sample_rate, samples.pts = 8000, 8000 * second
            container.mux(audio.encode(samples))
        for index in range(50):
            frame = av.VideoFrame.from_ndarray(picture(index + 1000 * delay), "rgb24")
            frame.pts, frame.time_base = index + 5 * delay, Fraction(1, 5)
            container.mux(video.encode(frame))
        container.mux(video.encode())


@pytest.mark.parametrize(
    ("name", "text", "shift"),
    [
        ("a.eaf", format_elan({"Steps": SPANS}), 1),
        ("a.anvil", format_anvil(), 1),
        ("a.json", format_label_studio(SPANS), 1),
        ("a.csv", format_boris(*(("o", "a.mkv", *span) for span in SPANS)), 1),
        ("a.csv", format_csv(), 0),
    ],
    ids=["ELAN", "ANVIL", "Label Studio", "BORIS", "plain"],
)
def test_player_times_are_shifted_by_the_video_start_offset(tmp_path, name, text, shift):
    write_delayed_video(tmp_path / "a.mkv", delay=1)
    expected = [["a", phase, start - shift, end - shift] for phase, start, end in SPANS]
    assert read_phase_rows(write_files(tmp_path, {name: text}), label_fps=5) == expected


def test_each_part_of_an_observation_has_its_own_offset(tmp_path):
    write_delayed_video(tmp_path / "first.mkv", delay=1)
    write_delayed_video(tmp_path / "second.mkv", delay=2)
    events = format_boris(("o", "first.mkv", "Open", 0, 15), ("o", "second.mkv", "Cut", 15, 23))
    assert read_phase_rows(write_files(tmp_path, {"events.csv": events})) == [
        ["first", "Open", 0, 12],
        ["first", "Cut", 12, 20],
    ]


# Annotators


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([("1", "Open", 1, 4), ("1", "Cut", 4, 7), ("2", "Cut", 6, 9)], SPANS),
        (
            [("1", "Open", 1, 4), ("1", "Cut", 4, 9), ("2", "Out of body", 5, 6), ("2", "Cut", 8, 9)],
            [("Open", 1, 4), ("Cut", 4, 5), ("Cut", 6, 9)],
        ),
    ],
)
def test_boris_observations_are_merged(open_files, events, expected):
    cohort = open_files({"events.csv": format_boris(*((name, "a.mp4", *span) for name, *span in events))})
    assert get_rows(cohort) == [["a", *span] for span in expected]
    assert cohort.agreement.empty


def test_conflicting_boris_observations_require_a_selection(open_files):
    events = [*(("a_steps", "a.mp4", *span) for span in SPANS), ("a_tools", "a.mp4", "Hook", 2, 8)]
    files = {"events.csv": format_boris(*events)}
    with pytest.raises(InputError, match="a_steps, a_tools give different phases at 0:00:02"):
        open_files(files)
    assert get_rows(open_files(files, annotator="steps")) == ROWS


def test_files_for_different_intervals_are_merged(open_files):
    files = {f"{span[0]}-session.csv": format_boris((span[0], "a.mp4", *span)) for span in SPANS}
    assert get_rows(open_files(files)) == ROWS


def test_files_with_no_common_phase_have_no_majority(open_files):
    with pytest.raises(InputError, match="no phase in common"):
        open_files({"a_one.anvil": format_anvil(), "a_two.anvil": format_anvil([("Hook", 2, 8)])})


@pytest.mark.parametrize(
    "invalid",
    [format_anvil([("Open", 1, 6), ("Cut", 4, 9)]), format_anvil([("Open", 1, 900)]), format_anvil()[:-20]],
    ids=["overlap", "too long", "truncated"],
)
def test_error_of_unselected_annotator_is_a_warning(open_files, invalid):
    files = {"a_01.anvil": format_anvil(), "a_02.anvil": invalid}
    with pytest.warns(InputWarning, match="a_02.anvil.*not used"):
        assert get_rows(open_files(files, annotator="01")) == ROWS
    for annotator in "2", "majority", None:
        with pytest.raises(InputError, match=r"a_02\.anvil"):
            open_files(files, annotator=annotator)


def test_annotator_phases_keep_disputed_time(open_files):
    files = {
        "a_anna.csv": format_csv(),
        "a_ben.csv": format_csv([("open", 1, 6), ("Out of body", 6, 7), ("Rinse", 7, 9)]),
    }
    assert open_files(files).annotator_phases.to_numpy().tolist() == [
        *(["a", "anna", *span] for span in SPANS),
        ["a", "ben", "Open", 1, 6],
        ["a", "ben", "Rinse", 7, 9],
    ]
    assert open_files(files, annotator="anna").annotator_phases.empty


# Malformed and oversized files

MEASURE_MEMORY = """
import sys, psutil, threading, time
from surgnb import Cohort, InputError
process = psutil.Process()
sizes = [process.memory_info().rss]
def sample_memory():
    while True:
        sizes.append(process.memory_info().rss)
        time.sleep(0.005)
threading.Thread(target=sample_memory, daemon=True).start()
for directory in sys.argv[1:]:
    try:
        print(len(Cohort.open(directory, fps=1).phases))
    except InputError as error:
        print(getattr(error, "code", None))
print((max(sizes) - sizes[0]) // 2**20)
"""


def test_one_very_wide_row_does_not_pad_the_table(tmp_path):
    lines = [f"{'AB'[index % 2]},{index / 200},{(index + 1) / 200}" for index in range(2000)]
    suffixes = {"commas": "," * 16383, "stray": "," * 16383 + "x", "values": ",1" * 16383}
    for name, suffix in suffixes.items():
        text = "\n".join(["phase,start,end", lines[0] + suffix, *lines[1:]])
        write_files(tmp_path / name, {"a.npy": None, "a.csv": text})
    book = openpyxl.Workbook()
    for line in ["phase,start,end", *lines]:
        book.active.append(line.split(","))
    book.active["XFD2"] = "stray"
    book.save(write_files(tmp_path / "book", {"a.npy": None}) / "a.xlsx")
    command = [sys.executable, "-c", MEASURE_MEMORY, *(tmp_path / name for name in [*suffixes, "book"])]
    *outcomes, growth_mb = subprocess.run(
        command, capture_output=True, text=True, check=True, env=os.environ
    ).stdout.split()
    assert int(growth_mb) < 150
    assert outcomes == ["2000", "too_many_cells", "too_many_columns", "2000"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("phases.json", "[" * 200_000),
        ("a.json", '{"phases": ' + "[" * 200_000 + "]" * 200_000 + "}"),
        ("phase_annotations/a.json", '{"a":' * 200_000),
        ("phases.json", [{"data": {}, "annotations": format_label_studio(SPANS)[0]["annotations"]}]),
        ("a.json", json.dumps(format_label_studio(SPANS)).replace('"start": 6', f'"start": {10**400}')),
        ("a.json", '{"categories": {"phase": {}}, "annotations": {"0": [[Infinity]]}}'),
        ("phases.csv", f"video,phase,start\n{'9' * 5000},Open,0"),
        ("phases.csv", "Video,Open start,Open end,Cut start,Cut end\na,0,4,4," + "9" * 200_000),
        ("phases.xlsx", "PK\x03\x04 truncated"),
    ],
    ids=["list", "value", "object", "empty data", "overflow", "infinity", "long number", "long cell", "workbook"],
)
def test_malformed_file_is_an_input_error(surgnb, tmp_path, name, text):
    outcome = surgnb("check", write_files(tmp_path, {"a.npy": None, "b.npy": None, name: text}), "--fps", 1)
    assert outcome.status == 2 and name.rpartition("/")[2] in outcome.err


def test_label_studio_task_without_data_labels_the_files_video(open_files):
    tasks = [{"data": {}, "annotations": format_label_studio(SPANS)[0]["annotations"]}]
    assert get_rows(open_files({"a.json": tasks}, label_fps=5)) == ROWS


def test_recording_errors_carry_video_and_path(tmp_path):
    write_files(tmp_path, {"21.npy": "not an array", "videos.csv": "video,path\n1,1.mp4\n21,21.npy"})
    expected = {"1": tmp_path / "1.mp4", "21": tmp_path / "21.npy"}
    Cohort.open(tmp_path, fps=1, errors=(errors := ErrorList()))
    assert {error.video: error.path for error in errors} == expected
    for paths in [tmp_path], [expected["1"]]:
        find_sources(paths, errors := ErrorList(), fps=1)
        assert (errors[0].video, errors[0].path) == ("1", expected["1"])


def test_unlabelled_unreadable_recording_does_not_block_labels(tmp_path):
    write_files(tmp_path, {"a.mp4": None, "a.csv": format_csv(), "b.mp4": "not a video"})
    with pytest.warns(InputWarning, match=r"b\.mp4.*left out"):
        assert read_phase_rows(tmp_path, labels_only=True) == ROWS


# Python arguments


def test_string_argument_is_one_name(open_files, tmp_path):
    files = {"case.npy": None, "phases.csv": "video,phase,start,end\ncase,Open,0,10\ncase,Lens,2,3\na,Open,0,10"}
    cohort = open_files(files, only="case", ignore=iter(["Lens"]))
    assert get_rows(cohort) == [["case", "Open", 0, 2], ["case", "Open", 3, 10]]
    assert cohort.get_phase_indices("case", np.array([0, 2]), "Open").tolist() == [0, -1]
    videos, phases = pd.DataFrame({"video": ["case", "a"], "fps": 1}), pd.read_csv(tmp_path / "phases.csv")
    assert Cohort.from_tables(videos, phases, folder=tmp_path, phase_names="Open", ignore="Lens").phase_names == [
        "Open"
    ]


@pytest.mark.parametrize("source", [np.zeros((4, 2)), None, 3, [], [3]], ids=repr)
def test_source_of_wrong_type_is_an_input_error(source):
    with pytest.raises(InputError, match=f"a path.*{type(source).__name__}"):
        open_operation(source)
