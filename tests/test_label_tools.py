"""Annotation tool formats, tables with named columns, and multiple annotators. All inputs are synthetic."""

# ruff: noqa: E501

import json

import numpy as np
import pytest
from numbered_videos import picture, write
from PIL import Image

from surgnb import Cohort, InputError, InputWarning

SPANS = [("Open", 1, 4), ("Cut", 4, 9)]
ROWS = [["a", *span] for span in SPANS]


def write_files(directory, files):
    """Write `files` as text. Content of None writes a 10 s recording at 5 fps, or features at 1 Hz."""
    for name, text in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if text is not None:
            path.write_text(text if isinstance(text, str) else json.dumps(text))
        elif path.suffix == ".npy":
            np.save(path, np.zeros((10, 2)))
        else:
            write(path, range(50), fps=5)
    return directory


def read_phase_rows(directory, **options):
    return Cohort.open(directory, **options).phases.to_numpy().tolist()


def format_csv(spans=SPANS):
    return "phase,start,end\n" + "".join(f"{phase},{start},{end}\n" for phase, start, end in spans)


def format_anvil(spans=SPANS, video="a.mp4"):
    elements = "".join(
        f'<el start="{start}" end="{end}"><attribute name="s">{phase}</attribute></el>' for phase, start, end in spans
    )
    return f'<annotation><head><video src="{video}"/></head><body><track name="t" type="primary">{elements}</track></body></annotation>'


def format_elan(tiers, origin=0, video="file:///C:/films/a.mp4"):
    slots = "".join(f'<TIME_SLOT TIME_SLOT_ID="t{time}" TIME_VALUE="{1000 * time - origin}"/>' for time in range(1, 10))
    template = '<ANNOTATION><ALIGNABLE_ANNOTATION TIME_SLOT_REF1="t{1}" TIME_SLOT_REF2="t{2}"><ANNOTATION_VALUE>{0}</ANNOTATION_VALUE></ALIGNABLE_ANNOTATION></ANNOTATION>'
    body = "".join(
        f'<TIER TIER_ID="{name}">{"".join(template.format(*span) for span in spans)}</TIER>'
        for name, spans in tiers.items()
    )
    media = f'<MEDIA_DESCRIPTOR MEDIA_URL="{video}" TIME_ORIGIN="{origin}"/>'
    return f"<ANNOTATION_DOCUMENT><HEADER>{media}</HEADER><TIME_ORDER>{slots}</TIME_ORDER>{body}</ANNOTATION_DOCUMENT>"


def format_label_studio(*annotators, fps=5):
    def result(phase, start, end):
        ranges = [{"start": round(start * fps) + 1, "end": end * fps}]
        return {"type": "timelinelabels", "value": {"ranges": ranges, "timelinelabels": [phase]}}

    annotations = [
        {"completed_by": annotator, "result": [result(*span) for span in spans]}
        for annotator, spans in enumerate(annotators, start=1)
    ]
    skipped = {"was_cancelled": True, "completed_by": 9, "result": [result("Wrong", 0, 9)]}
    return [{"data": {"video": "/data/upload/3/0a1b2c3d-a.mp4"}, "annotations": [*annotations, skipped]}]


def format_multibypass(*spans):
    return [{"label_name": name, "start": 1000 * start, "end": 1000 * end} for name, start, end in spans]


BORIS_EVENTS = [
    (101, "Open", "START"),
    (102, "Drip", "POINT"),
    (104, "Open", "STOP"),
    (104, "Cut", "START"),
    (109, "Cut", "STOP"),
]
FORMATS = {
    "old BORIS": ("export.csv", "Player #1,D:\\films\\a.mp4\nTime offset (s),100.0\n\nTime,Media file path,Subject,Behavior,Status\n"
                  + "".join(f"{time}.000,D:\\films\\a.mp4,,{phase},{status}\n" for time, phase, status in BORIS_EVENTS)),
    "new BORIS": ("labels/export.tsv", "Observation id\tSource\tTime offset (s)\tSubject\tBehavior\tBehavior type\tTime\tMedia file name\n"
                  + "".join(f"o\tplayer #1:/x/a.mp4|player #2:/x/b.mp4\t100\tLee\t{phase}\t{status}\t{time}\tNot found\n" for time, phase, status in BORIS_EVENTS)),
    "aggregated BORIS": ("export.csv", "Media file,Subject,Behavior,Behavior type,Start (s),Stop (s)\n"
                         "a.mp4,Lee,Open,STATE,1,4\na.mp4,Lee,Drip,POINT,2,2\na.mp4,Kim,Cut,STATE,4,9"),
    "ANVIL": ("annotations/a_03.anvil", format_anvil()),
    "ANVIL of a renamed recording": ("videos/a_03.anvil", format_anvil(video="capture.mp4")),
    "ELAN": ("session.eaf", format_elan({"Steps": SPANS, "default": []}, origin=700)),
    "ELAN's table": ("a.txt", "Begin Time - ss.msec\tEnd Time - ss.msec\tDuration - ss.msec\tSteps\n1.0\t4.0\t3.0\tOpen\n4.0\t9.0\t5.0\tCut"),
    "Label Studio": ("project-3.json", format_label_studio(SPANS)),
    "MultiBypass140": ("labels/a.mp4.json", {"phases": format_multibypass(*SPANS, ("out_of_body", 2, 3), ("severe_index", 3, 5)), "steps": format_multibypass(("s", 0, 9))}),
    "timecodes": ("a.csv", "phase,start_time,Stop (s)\nOpen,00:00:01:00,00:00:04:00\nCut,00:00:04:00,00:00:09:00"),
    "pictures": ("a.csv", "Frame,Phase\n" + "".join(f"a_{5 * time}.jpg,{'Open' if time < 4 else 'Cut'}\n" for time in range(1, 9)) + "a_45.jpg,unlabelled"),
    "wide by video": ("phases.csv", ",a,,b,\nPhase,Start,End,Start,End\nOpen,1,4,,\nDye,-,-,,\nCut,4,9,,"),
    "wide by phase": ("phases.csv", "Case,Open start,Open end,Cut start,Cut end\na,1,4,4,9"),
    "wide under merged cells": ("phases.csv", "Video,Open,,Cut,\n,Start,End,Start,End\na,0:01,0:04,0:04,0:09"),
}  # fmt: skip


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_opens_in_a_cohort_and_in_evaluate(surgnb, tmp_path, name):
    file, text = FORMATS[name]
    cohort = write_files(tmp_path / "cohort", {"videos/a.mp4": None, file: text})
    options = {"label_fps": 5} if name == "Label Studio" else {}  # its export has no frame rate
    assert read_phase_rows(cohort, **options) == ROWS
    late = write_files(tmp_path, {"a.csv": format_csv([("Open", 0, 6), ("Cut", 6, 10)])}) / "a.csv"
    for truth in [cohort, *["--label-fps", 5] * bool(options)], [cohort / file, "--label-fps", 5]:
        assert json.loads(surgnb("phase", "evaluate", late, *truth, "--json").out)["accuracy"] == 75


def format_frame_ids(first, step, header=""):
    return header + "".join(f"{first + frame},{1 + (frame >= 4 * step)}\n" for frame in range(10 * step))


@pytest.mark.parametrize(
    ("files", "names"),
    [
        ({"videos/07.mp4": None, "labels/label_07.txt": format_frame_ids(1, 1, "Frame,Phase\n")}, ["Preparation", "Dividing Ligament and Peritoneum"]),
        ({"train07.mp4": None, "train07.csv": format_frame_ids(1, 5, "Frame,Steps\n")}, ["1", "2"]),
        ({"videos/HeiChole7.mp4": None, "Annotations/Phase/Hei-Chole7_Annotation_Phase.csv": format_frame_ids(0, 5)}, ["CalotTriangleDissection", "ClippingCutting"]),
        ({"videos/case_7.mp4": None, "annotations/case_7/case_7_annotations_phases.csv": "caseId,comment,frame,endFrame,sec,endSec\n7,A,0,80,0,4\n7,B,80,200,4,10"}, ["A", "B"]),
        ({"video_07.mp4": None, "map_steps.csv": "int_step,str_step\n-1,x\n-1,y\n1,A \n2,B", "annotations_07.csv": "int_video,int_time,int_step\n" + "".join(f"7,{time},{1 + (time >= 4)}\n" for time in range(11))}, ["A", "B"]),
    ],
    ids=["AutoLaparo", "CATARACTS", "HeiChole", "Cataract-1K", "PitVis"],
)  # fmt: skip
def test_dataset_opens_with_its_phase_names_and_no_warning(surgnb, tmp_path, files, names):
    assert surgnb("check", write_files(tmp_path, files)).err == ""
    assert [row[1:] for row in read_phase_rows(tmp_path)] == [[names[0], 0, 4], [names[1], 4, 10]]


def test_custom_phase_list_overrides_dataset_names(tmp_path):
    write_files(
        tmp_path,
        {"videos/07.mp4": None, "labels/label_07.txt": format_frame_ids(1, 1, "Frame,Phase\n").replace(",2", ",9")},
    )
    with pytest.raises(InputError, match="'9' is not a phase id of AutoLaparo"):
        Cohort.open(tmp_path)
    assert Cohort.open(tmp_path, phases={1: "Eins", 9: "Neun"}).phase_names == ["Eins", "Neun"]


def test_cholect50_needs_no_rate(tmp_path):
    (tmp_path / "videos/VID07").mkdir(parents=True)
    for second in range(5):
        Image.fromarray(picture(second)).save(tmp_path / f"videos/VID07/{second:06}.png")
    annotations = {"1": [[3, 0], [4, 0]], "2": [[-1, -1]], "4": [[3, 1]]}
    write_files(
        tmp_path, {"labels/VID07.json": {"categories": {"phase": {"0": "A", "1": "B"}}, "annotations": annotations}}
    )
    assert read_phase_rows(tmp_path) == [["VID07", "A", 1, 2], ["VID07", "B", 4, 5]]


def test_label_studio_uses_the_project_frame_rate(tmp_path):
    write_files(tmp_path, {"a.mp4": None, "a.json": format_label_studio([("Open", 0.25, 4), ("Cut", 4, 9)], fps=4)})
    assert read_phase_rows(tmp_path, label_fps=4) == [["a", "Open", 0.25, 4], ["a", "Cut", 4, 9]]
    with pytest.raises(InputError, match="--label-fps"):
        Cohort.open(tmp_path)


def test_a_timecode_counts_frames(tmp_path):
    write_files(tmp_path, {"a.mp4": None, "a.csv": "phase,start,end\nOpen,00:00:00:01,00:00:09:04"})
    assert read_phase_rows(tmp_path) == [["a", "Open", 0.2, 9.8]]
    with pytest.raises(InputError, match="not below the frame rate, 4"):
        read_phase_rows(tmp_path, label_fps=4)


def test_multiple_tiers_require_a_selection(surgnb, tmp_path):
    write_files(tmp_path, {"a.mp4": None, "a.eaf": format_elan({"Tools": [("Hook", 2, 8)], "Steps": SPANS})})
    assert surgnb("check", tmp_path).refused("a.eaf", "Steps, Tools", "--tier")
    assert surgnb("check", tmp_path, "--tier", "Stages").refused("no tier called 'Stages'")
    assert read_phase_rows(tmp_path, tier="steps") == ROWS


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Phase;Tätigkeit;Von;Bis\nearly;Open;1;4\nlate;Cut;4;9", "phase=Tätigkeit,start=Von,end=Bis"),
        ("task,t0,t1,frame\nOpen,1000,4000,7\nCut,4000,9000,8", "phase=task,start_ms=t0,end_ms=t1"),
        ("File,phase,start,Length\nx.pdf,Open,1,3\ny.pdf,Cut,4,5", "duration=length,video="),
        ("5,19,Open\n20,44,Cut", "start_frame=1,end_frame=2,phase=3"),
        ("task,start,end,reviewed\nWrong,0,1,no\nOpen,1,4,yes\nCut,4,9,yes", "phase=task"),
    ],
)
def test_any_table_opens_by_naming_its_columns(surgnb, tmp_path, text, columns):
    cohort = write_files(tmp_path / "cohort", {"a.mp4": None, "a.csv": text})
    assert surgnb("check", cohort).status == 2 or "reviewed" in text
    assert (
        read_phase_rows(cohort, columns=columns)
        == read_phase_rows(cohort, columns=dict(pair.split("=") for pair in columns.split(",")))
        == ROWS
    )
    same = write_files(tmp_path, {"a.csv": format_csv()}) / "a.csv"
    outcome = surgnb("phase", "evaluate", same, cohort / "a.csv", "--columns", columns, "--label-fps", 5, "--json")
    assert json.loads(outcome.out)["accuracy"] == 100


@pytest.mark.parametrize(
    ("file", "text", "options", "expected_text"),
    [
        ("a.csv", "task,start,end\nOpen,0,9", [], ["no phase column", "task, start, end", "--columns"]),
        ("a.csv", "phase,von,bis\nOpen,0,9", [], ["no start column"]),
        ("tasks.csv", "video,task,start\na,Open,0", [], ["no phase column"]),
        ("a.csv", format_csv(), ["--columns", "phase=Task"], ["no column 'Task'"]),
        ("a.csv", "phase,start_part,start,end\nOpen,1,0,4\nCut,2,5,9", [], ["row 3", "another part"]),
        (
            "phases.csv",
            "Video,Open start,Open end,Cut start,Cut end\na,0,,4,9",
            [],
            ["row 2, column 2", "end '' is empty"],
        ),
        ("a.xml", "<annotations/>", [], ["no phase column", "Cohort.from_tables"]),
        ("a.anvil", format_anvil().replace(' end="4"', ""), [], ["lacks 'end'"]),
        ("a.eaf", format_elan({"Steps": SPANS})[:-30], [], ["not an ELAN file"]),
        ("a.json", json.dumps(format_label_studio(SPANS))[:-30], [], ["not JSON"]),
        ("phases.csv", "Video,Open start,Open end,Cut start\na,0,4,4", [], ["column 4", "its end"]),
    ],
)
def test_format_error_names_the_file_and_missing_column(surgnb, tmp_path, file, text, options, expected_text):
    assert surgnb("check", write_files(tmp_path, {"a.mp4": None, file: text}), *options).refused(file, *expected_text)


def test_recorder_logs_are_not_read_as_labels(tmp_path):
    write_files(
        tmp_path,
        {
            "a.mp4": None,
            "a.csv": format_csv(),
            "a.json": {"camera": 1},
            "a.xml": "<clip/>",
            "a_log.txt": "Started",
            "b.json": "{",
        },
    )
    assert read_phase_rows(tmp_path) == ROWS


THREE_ANNOTATORS = {"anna": SPANS, "ben": [("open", 1, 5), ("Cut", 5, 9)], "cleo": [("Open", 0, 8), ("Cut", 8, 10)]}


@pytest.mark.parametrize(
    "files",
    [
        {f"a_{name}.anvil": format_anvil(spans) for name, spans in THREE_ANNOTATORS.items()},
        {f"a-{name}.csv": format_csv(spans) for name, spans in THREE_ANNOTATORS.items()},
        {f"phase_annotations/{name}/a-phase.txt": format_csv(spans) for name, spans in THREE_ANNOTATORS.items()},
        {f"{name}.eaf": format_elan({"Steps": spans}) for name, spans in THREE_ANNOTATORS.items() if name != "cleo"} | {"a_cleo.csv": format_csv(THREE_ANNOTATORS["cleo"])},
        {"phases.csv": "video,annotator,phase,start,end\n" + "".join(f"a,{name},{phase},{start},{end}\n" for name, spans in THREE_ANNOTATORS.items() for phase, start, end in spans)},
    ],
    ids=["ANVIL", "names", "folders", "mixed", "a column"],
)  # fmt: skip
def test_annotator_agreement_selection_and_majority(surgnb, tmp_path, files):
    cohort = write_files(tmp_path / "cohort", {"a.npy": None, "videos.csv": "video,fps\na,1"} | files)
    outcome = surgnb("check", cohort)
    assert (
        outcome.status == 0
        and "anna and ben: 87.5% of the time, kappa 0.75" in outcome.out
        and "--annotator" in outcome.err
    )
    assert surgnb("check", cohort, "--annotator", "majority").err == ""
    assert read_phase_rows(cohort, annotator="majority") == [["a", "Open", 1, 5], ["a", "Cut", 5, 9]]
    assert read_phase_rows(cohort, annotator="Anna") == ROWS
    assert surgnb("check", cohort, "--annotator", "dora").refused("anna, ben, cleo")
    predicted = write_files(tmp_path, {"a.csv": format_csv(THREE_ANNOTATORS["cleo"])}) / "a.csv"
    assert (
        json.loads(surgnb("phase", "evaluate", predicted, cohort, "--annotator", "anna", "--json").out)["accuracy"]
        == 50
    )


def test_two_annotators_label_only_where_they_agree(tmp_path):
    write_files(
        tmp_path, {"a.mp4": None, "a.json": format_label_studio(THREE_ANNOTATORS["anna"], THREE_ANNOTATORS["ben"])}
    )
    assert read_phase_rows(tmp_path, label_fps=5) == [["a", "Open", 1, 4], ["a", "Cut", 5, 9]]
    assert read_phase_rows(tmp_path, annotator="1", label_fps=5) == ROWS


def test_complementary_annotators_in_one_table_are_merged(tmp_path):
    assert (
        read_phase_rows(
            write_files(tmp_path, {"a.mp4": None, "a.csv": "phase,start,end,annotator\nOpen,1,4,anna\nCut,4,9,ben"})
        )
        == ROWS
    )


def test_video_of_an_unselected_annotator_is_excluded(tmp_path):
    write_files(tmp_path, {"a.npy": None, "b.npy": None, "a_anna.csv": format_csv(), "b_ben.csv": format_csv()})
    with pytest.warns(InputWarning, match="Left out the labels of b"):
        assert read_phase_rows(tmp_path, fps=1, annotator="anna") == ROWS


@pytest.mark.parametrize(
    ("files", "expected_text"),
    [
        ({"a.csv": format_csv(), "a.txt": format_csv([("Open", 0, 9)])}, "has phases in both"),
        ({"phase_annotations/a_2.csv": format_csv()}, "a_2 has labels but"),
    ],
)
def test_copy_or_numbered_file_is_not_a_second_annotator(tmp_path, files, expected_text):
    with pytest.raises(InputError, match=expected_text):
        Cohort.open(write_files(tmp_path, {"a.npy": None} | files), fps=1)


@pytest.mark.parametrize(
    "location",
    ["videos/{}/capture.anvil", "phase_annotations/{}/capture.anvil", "labels/{}/capture.anvil", "{}-export.anvil"],
)
def test_labels_match_same_named_recordings_by_subdirectory(tmp_path, location):
    for month in "March", "April":
        text = format_anvil(
            [(month, 0, 9)], video=f"D:\\{month}\\capture.mp4" if "export" in location else "capture.mp4"
        )
        write_files(tmp_path, {f"videos/{month}/capture.mp4": None, location.format(month): text})
    cohort = Cohort.open(tmp_path)
    assert [cohort.sources[video].path.parent.name for video in cohort.phases.video] == cohort.phases.phase.tolist()
    assert len(cohort.phases) == 2


def test_labels_that_match_two_recordings_are_rejected(surgnb, tmp_path):
    write_files(tmp_path, {"March/capture.mp4": None, "April/capture.mp4": None, "labels/capture.csv": format_csv()})
    assert surgnb("check", tmp_path).refused("capture.csv", "could be", "March", "April")


WHOLE = [("Open", 1, 12), ("Cut", 12, 20)]


@pytest.mark.parametrize(
    "files",
    [
        {"op/op.csv": format_csv(WHOLE)},
        {"op/one1.anvil": format_anvil(WHOLE, "one1.mp4")},
        {"op/one1.csv": "phase,start\nOpen,1", "op/one2.csv": "phase,start\nOpen,0\nCut,2"},
        {"phases.csv": "video,phase,start_frame,end_frame\none1,Open,5,50\none2,Open,0,10\none2,Cut,10,50"},
        {"export.csv": "Source,Subject,Behavior,Start (s),Stop (s)\nplayer #1:one1.mp4;one2.mp4,,Open,1,12\nplayer #1:one1.mp4;one2.mp4,,Cut,12,20"},
    ],
    ids=["the whole", "from the first part", "each part", "rows of parts", "BORIS"],
)  # fmt: skip
def test_labels_match_a_multipart_operation(tmp_path, files):
    write_files(tmp_path, files | {"op/one1.mp4": None})
    write(tmp_path / "op/one2.mp4", range(50, 100), fps=5)
    assert read_phase_rows(tmp_path, parts="folder") == [["op", *span] for span in WHOLE]


@pytest.mark.parametrize("form", ["{},{}.0,", "{},{}E+00,", "{},{},a remark"])
def test_dataset_file_resaved_by_a_spreadsheet(tmp_path, form):
    text = "Frame,Phase,Remarks\n" + "".join(form.format(frame, 6 + (frame > 4)) + "\n" for frame in range(1, 11))
    assert read_phase_rows(write_files(tmp_path, {"07.mp4": None, "labels/label_07.txt": text})) == [
        ["07", "Suturing", 0, 4],
        ["07", "Washing", 4, 10],
    ]


def test_integral_floats_are_phase_ids_unless_section_numbers(tmp_path):
    write_files(tmp_path, {"a.mp4": None, "a.csv": format_csv([("0.0", 0, 4), ("2.0", 4, 9)])})
    assert Cohort.open(tmp_path, phases=["A", "B", "C"]).phases.phase.tolist() == ["A", "C"]
    assert Cohort.open(write_files(tmp_path, {"a.csv": format_csv([("1.0", 0, 4), ("1.1", 4, 9)])})).phase_names == [
        "1.0",
        "1.1",
    ]


@pytest.mark.parametrize("cell", ["#N/A", "#DIV/0!", "NaN"])
def test_formula_error_cell_is_rejected_as_a_phase(surgnb, tmp_path, cell):
    write_files(tmp_path, {"a.mp4": None, "a.csv": format_csv([("Open", 0, 4), (cell, 4, 9)])})
    assert surgnb("check", tmp_path).refused("row 3", cell)


def test_out_of_body_label_of_any_annotator_hides_the_interval(tmp_path):
    files = {
        "a_anna.csv": format_csv(),
        "a_ben.csv": format_csv(),
        "a_cleo.csv": format_csv([*SPANS, ("Out of body", 2, 3)]),
    }
    cohort = Cohort.open(write_files(tmp_path, {"a.mp4": None} | files))
    assert (cohort.phases.to_numpy().tolist(), cohort.ignored.to_numpy().tolist()) == (
        ROWS,
        [["a", "Out of body", 2, 3]],
    )


def test_labels_do_not_match_a_recording_with_a_different_date(tmp_path):
    write_files(tmp_path, {"03/11/capture.mp4": None, "phases.csv": "video,phase,start\n03/12/capture,Open,0"})
    with pytest.raises(InputError, match="03/12/capture is under another date"):
        Cohort.open(tmp_path)


@pytest.mark.parametrize("copy", ["a_anna (1)", "a_anna - Copy", "a_anna copy 2", "a_anna_final", "backup/a_anna"])
def test_duplicate_annotator_file_does_not_count_in_the_majority(copy, tmp_path):
    labels = {"a_anna": format_csv(), copy: format_csv(), "a_ben": format_csv([("Open", 1, 6), ("Cut", 6, 9)])}
    write_files(tmp_path, {"videos/a.npy": None} | {f"labels/{name}.csv": text for name, text in labels.items()})
    with pytest.warns(InputWarning, match="repeats a_anna.csv"):
        assert read_phase_rows(tmp_path, fps=1) == [["a", "Open", 1, 4], ["a", "Cut", 6, 9]]


def test_modified_copy_is_rejected_and_identical_annotators_are_accepted(tmp_path):
    other = format_csv([("Open", 1, 6), ("Cut", 6, 9)])
    with pytest.raises(InputError, match=r"in both .*a\.csv and .*a \(1\)\.csv"):
        read_phase_rows(
            write_files(tmp_path / "copy", {"a.npy": None, "a.csv": format_csv(), "a (1).csv": other}), fps=1
        )
    three = {"a.npy": None, "a_ann.csv": format_csv(), "a_anna.csv": format_csv(), "a_ben.csv": other}
    assert read_phase_rows(write_files(tmp_path / "three", three), fps=1) == ROWS


@pytest.mark.parametrize("truth", [".", "labels"])
def test_predictions_may_use_the_ground_truth_dataset_ids(surgnb, truth, tmp_path):
    labels = "Frame\tPhase\n" + "".join(f"{second:04}\t{1 + 5 * (second > 4)}\n" for second in range(1, 11))
    write_files(tmp_path / "set", {"videos/01.mp4": None, "labels/label_01.txt": labels})
    write_files(tmp_path, {"ids.csv": "video,phase,start,end\n01,1,0,5\n01,6,5,10\n"})
    scores = json.loads(surgnb("phase", "evaluate", tmp_path / "ids.csv", tmp_path / "set" / truth, "--json").out)
    assert scores["accuracy"] == 90 and list(scores["per_phase"]) == ["Preparation", "Suturing"]


@pytest.mark.parametrize("truth", [".", "phases.csv"])
def test_copied_prediction_table_is_scored_with_idle_time(surgnb, truth, tmp_path):
    write_files(tmp_path, {"cohort/videos/a.mp4": None, "copy.csv": "video,phase,start,end,reviewed\na,Cut,3,6,no\n"})
    for idle, accuracy in ("Open", 30), ("Out of body", 100):
        write_files(tmp_path, {"cohort/phases.csv": f"video,phase,start,end\na,{idle},0,3\na,Cut,3,6\na,{idle},6,10\n"})
        outcome = surgnb("phase", "evaluate", tmp_path / "copy.csv", tmp_path / "cohort" / truth, "--json")
        assert outcome.status == 0 and json.loads(outcome.out)["accuracy"] == accuracy, outcome.err


def test_corrected_prediction_table_may_end_before_the_recording(tmp_path):
    write_files(tmp_path, {"a.mp4": None, "phases.csv": "video,phase,start,end,reviewed\na,Cut,1,2,yes\n"})
    with pytest.warns(InputWarning, match="The rest is unlabelled"):
        assert read_phase_rows(tmp_path) == [["a", "Cut", 1, 2]]


def test_label_error_is_reported_without_recordings(tmp_path):
    with pytest.raises(InputError, match="has no phase column"):
        read_phase_rows(write_files(tmp_path, {"phases.csv": "video,start,end\na,0,9\n"}), labels_only=True)
