"""A results directory that release 0.2 (commit 84cda51) wrote must open in every later version. Never regenerate it.

It is the output of `phase predict tests/format1/phase cohort --out results` on three synthetic recordings, run in /tmp/surgnb-fixture.
phases.csv was then corrected: `plain` is reviewed, and `Lovelace-capture` is out of body from 7 to 10 s.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

FIXTURE = Path(__file__).parent / "release_0_2/results"
MODEL = Path(__file__).parent / "format1/phase"


@pytest.fixture
def fixture_root(tmp_path):
    """Return a copy of the fixture whose absolute paths are valid, as on the computer that wrote it."""
    fixture_root = shutil.copytree(FIXTURE, tmp_path / "stored")
    manifest_path = fixture_root / "results/prediction.json"
    manifest_path.write_text(
        manifest_path.read_text().replace("/tmp/surgnb-fixture", fixture_root.resolve().as_posix())
    )
    return fixture_root


def test_evaluate_scores_samples_and_corrections(surgnb, fixture_root):
    def get_accuracies(predictions):
        outcome = surgnb("phase", "evaluate", predictions, fixture_root / "cohort", "--json")
        return {video: scores["accuracy"] for video, scores in json.loads(outcome.out)["per_video"].items()}

    expected = {"plain": 100 * 15 / 19, "Lovelace-capture": 100 * 21 / 26, "op 3/4": 100 * 21 / 33}
    assert get_accuracies(fixture_root / "results") == pytest.approx(expected, abs=0.01)
    assert get_accuracies(fixture_root / "results/phases.csv")["plain"] == 100


def test_report_counts_corrections_and_finds_surgeons(surgnb, fixture_root):
    assert surgnb("phase", "report", fixture_root / "results", "--out", fixture_root / "report").status == 0
    suturing = (
        pd.read_csv(fixture_root / "report/durations.csv").query("phase == 'Suturing'").set_index("date").sort_index()
    )
    assert suturing.surgeon.tolist() == ["Ames", "Baker", "Ames"]
    assert (suturing.seconds.iloc[0], suturing.reviewed.iloc[0]) == (3, "yes")


def test_clips_omit_corrected_out_of_body_interval(surgnb, fixture_root):
    assert (
        surgnb(
            "phase", "clips", fixture_root / "results", "--phase", "Suturing", "--out", fixture_root / "clips"
        ).status
        == 0
    )
    intervals = pd.read_csv(fixture_root / "clips/clips.csv")[["file", "start", "end"]].to_numpy().tolist()
    assert sorted(intervals) == [
        ["capture.mp4", 5, 7],
        ["capture.mp4", 10, 12],
        ["op 3_4.mp4", 9, 14],
        ["plain.mp4", 6, 9],
    ]


def test_second_predict_protects_corrections(surgnb, fixture_root):
    predict, table = (
        ["phase", "predict", MODEL, fixture_root / "cohort", "--out", fixture_root / "results"],
        fixture_root / "results/phases.csv",
    )
    corrected = table.read_bytes()
    assert surgnb(*predict).refused("has been edited") and table.read_bytes() == corrected
    for _ in range(2):
        assert surgnb(*predict, "--force").status == 0
        [samples_path] = (fixture_root / "results/samples").glob("*capture.csv")
        assert pd.read_csv(samples_path).query("outside == 'yes'").time.tolist() == [7, 8, 9]


def test_second_predict_removes_paths(surgnb, fixture_root):
    assert (
        surgnb("phase", "predict", MODEL, fixture_root / "cohort", "--out", fixture_root / "results", "--force").status
        == 0
    )
    for path in (fixture_root / "results").rglob("*.*"):
        text = path.name + path.read_text(encoding="utf-8")
        assert "Lovelace" not in text and fixture_root.name + "/" not in text, path.name


def test_results_moved_with_their_cohort_keep_surgeons(surgnb, tmp_path):
    fixture_root = shutil.copytree(FIXTURE, tmp_path / "moved")
    assert surgnb("phase", "report", fixture_root / "results", "--out", fixture_root / "report").status == 0
    assert set(pd.read_csv(fixture_root / "report/durations.csv").surgeon) == {"Ames", "Baker"}
