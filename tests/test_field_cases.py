"""Realistic label files from the test data directory. Cases about recordings are in the recording tests."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest

from surgnb import Cohort
from surgnb.cohort.skill import load_cohort_tips

RECORDINGS = {"avi-hole", "frame-copies", "one-sparse-folder"}
READ = [
    "anvil", "autolaparo", "boris-aggregated", "boris-tabular", "cataract1k", "cataracts", "cholect50", "elan", "heichole",
    "ignore-overlay", "label-rate", "labelstudio", "minus-one", "multibypass", "picture-column", "picture-names", "pitvis",
    "sparse-frame-rows", "start-stop-rows", "timecode", "wide-workbook",
]  # fmt: skip
REJECTED = {
    "cvat-tags": "c1.xml",
    "grasp": "train.json",
    "sarrarp": "action_continuous.txt",
    "surgvu": "case_901.csv",
    "via": "phases.csv",
}
TIPS = ["dlc-many-videos", "dlc-own-name"]
NAMES = {  # expected.csv has these datasets' ids
    "autolaparo": {"1": "Preparation", "2": "Dividing Ligament and Peritoneum", "6": "Suturing"},
    "heichole": {"0": "Preparation", "1": "CalotTriangleDissection", "2": "ClippingCutting"},
}


def parse_note_options(case):
    """Return the options of the command in the note of `case`."""
    return shlex.split(re.search(r"`surgnb check cohort(.*?)`", (case / "NOTE.txt").read_text())[1])


def read_expected_segments(case):
    return pd.read_csv(case / "expected.csv", dtype={"video": str, "phase": str})


def assert_segments_equal(actual, expected_table):
    actual = actual.sort_values(["video", "start"])
    assert actual[["video", "phase"]].to_numpy().tolist() == expected_table[["video", "phase"]].to_numpy().tolist()
    np.testing.assert_allclose(actual[["start", "end"]].to_numpy(float), expected_table[["start", "end"]])


def test_every_case_has_a_test(data):
    known_cases = {*RECORDINGS, *READ, *REJECTED, *TIPS, "minus-one-scored", "tips-unread-file"}
    assert {case.name for case in (data / "field-cases").iterdir()} == known_cases


@pytest.mark.parametrize("name", READ)
def test_a_case_gives_its_expected_segments(surgnb, data, name):
    case = data / "field-cases" / name
    options, expected_table = (
        parse_note_options(case),
        read_expected_segments(case).replace({"phase": NAMES.get(name, {})}),
    )
    outcome = surgnb("check", case / "cohort", *options)
    assert outcome.status == 0 and "not used (" not in outcome.err, outcome.err
    keywords = {option.strip("-"): value for option, value in zip(options[::2], options[1::2], strict=True)}
    assert_segments_equal(Cohort.open(case / "cohort", **keywords).phases, expected_table)

    outcome = surgnb("phase", "evaluate", case / "expected.csv", case / "cohort", *options, "--json")
    assert outcome.status == 0 and json.loads(outcome.out)["accuracy"] == 100, outcome.err


@pytest.mark.parametrize("name", REJECTED)
def test_unsupported_format_is_rejected_with_the_file_name(surgnb, data, name):
    case = data / "field-cases" / name
    outcome = surgnb("check", case / "cohort", *parse_note_options(case))
    assert outcome.refused(REJECTED[name], "no phase column", "Cohort.from_tables")


def test_rejected_table_opens_with_named_columns(data):
    case = data / "field-cases/surgvu"
    assert_segments_equal(
        Cohort.open(case / "cohort", columns="phase=groundtruth_taskname").phases, read_expected_segments(case)
    )


@pytest.mark.parametrize("name", TIPS)
def test_a_case_gives_its_expected_tips(data, name):
    cohort = Cohort.open(data / "field-cases" / name / "cohort")
    keypoints, expected_table = (
        pd.concat(load_cohort_tips(cohort), names=["video"]).reset_index("video"),
        read_expected_segments(cohort.folder.parent),
    )
    height, width = next(cohort.sources["r1"].read(np.zeros(1))).shape[:2]
    assert keypoints.video.tolist() == expected_table.video.tolist()
    np.testing.assert_allclose(keypoints[["time", "x", "y"]] * [1, width, height], expected_table[["time", "x", "y"]])


def test_cases_without_expected_segments(surgnb, data):
    assert re.search("not used.*r1.json", surgnb("check", data / "field-cases/tips-unread-file/cohort").err)
    case = data / "field-cases/minus-one-scored"
    scores = json.loads(surgnb("phase", "evaluate", case / "pred", case / "truth", "--json").out)
    assert scores["accuracy"] == pytest.approx(read_expected_segments(case).value[0], abs=0.001)


def test_three_real_annotators(data):
    directory = data / "real-labels/anvil"
    cohort = Cohort.open(directory, labels_only=True)
    assert len(cohort.videos) == 1 and len(cohort.agreement) == 3 and cohort.agreement.share.between(0.8, 0.99).all()
    item = [Cohort.open(directory, labels_only=True, annotator=number).phases for number in "123"]
    assert item[1].iloc[2].tolist()[1:] == ["tunnel", 902, 3189]
    assert cohort.phases.start.tolist() == np.median([entry.start for entry in item], axis=0).tolist()


def test_real_multibypass140(data):
    cohort = Cohort.open(data / "real-labels/multibypass140", labels_only=True)
    assert cohort.phases.iloc[0].tolist() == ["BBP01", "preparation", 13.301, 1371.912]
    assert cohort.phases.groupby("video").size().to_dict() == {"BBP01": 8, "SBP01": 13}
    assert cohort.ignored.start.tolist() == [53.583, 93.024, 268.391, 5044.73]
    assert "s2_trocar_placement" in Cohort.open(cohort.folder, labels_only=True, tier="steps").phase_names


def test_real_cholect50(data):
    phases = Cohort.open(data / "real-labels/cholect50", labels_only=True).phases
    assert phases.iloc[0].tolist() == ["VID75", "preparation", 13, 14] and (phases.end - phases.start).sum() == 120
