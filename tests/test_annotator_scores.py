"""Time on which annotators disagree is scored against each annotator."""

import json

import numpy as np
import pandas as pd
import pytest

from surgnb import Cohort
from surgnb.cohort.splits import join_sites
from surgnb.phase.comparison import compare

HEADER = "video,annotator,phase,start,end\n"
DISPUTED = "a,anna,Open,0,3\na,anna,Cut,3,10\na,ben,Open,0,6\na,ben,Cut,6,10\n"


@pytest.fixture(params=["file", "cohort"])
def evaluate(request, surgnb, tmp_path):
    def run_evaluate(labels, *options):
        (directory := tmp_path / "truth").mkdir(exist_ok=True)
        (directory / "phases.csv").write_text(HEADER + labels)
        (directory / "videos.csv").write_text("video,duration\na,10\n")
        (tmp_path / "predicted.csv").write_text("video,phase,start,end\na,Open,0,5\na,Cut,5,10\n")
        truth = directory if request.param == "cohort" else directory / "phases.csv"
        arguments = tmp_path / "predicted.csv", truth, "--json", "--page", tmp_path / "page.html", *options
        return json.loads(surgnb("phase", "evaluate", *arguments).out)

    return run_evaluate


def test_accuracy_is_the_mean_against_each_annotator(evaluate):
    assert [evaluate(DISPUTED, "--annotator", name)["accuracy"] for name in ("anna", "ben", "majority")] == [
        80,
        90,
        100,
    ]
    result = evaluate(DISPUTED)
    assert result["accuracy"] == 85 and result["per_video"]["a"]["annotators"] == ["anna", "ben"]


def test_a_phase_that_one_annotator_uses_is_scored(evaluate):
    result = evaluate("a,anna,Open,0,5\na,anna,Cut,5,10\na,ben,Open,0,5\na,ben,Cut,5,8\na,ben,Wash,8,10\n")
    assert result["accuracy"] == 90 and result["per_phase"]["Wash"]["recall"] == 0


def test_compare_scores_disputed_time(feature_cohort, tmp_path):
    cohort = feature_cohort()
    first = pd.read_csv(cohort / "phases.csv").assign(annotator="anna")
    second = first.assign(
        annotator="ben", phase=first.phase.mask((first.video == "v3") & (first.phase == "Cut"), "Wash")
    )
    options = {"models": ["frame"], "folds": 1, "epochs": 30, "learning_rate": 0.05}
    single_annotator_accuracy = compare(cohort, tmp_path / "alone", **options).videos.accuracy.item()
    pd.concat([first, second]).to_csv(cohort / "phases.csv", index=False)
    mean_accuracy = compare(cohort, tmp_path / "both", **options).videos.accuracy.item()
    durations = (first.end - first.start)[first.video == "v3"]
    assert single_annotator_accuracy > 95 and mean_accuracy == pytest.approx(
        single_annotator_accuracy - 50 * durations[first.phase == "Cut"].sum() / durations.sum(), abs=3
    )


def test_external_cohort_keeps_each_annotator(feature_cohort):
    source, target = feature_cohort(), feature_cohort(["test"], ("OPEN", "Cut", "Close", "Wash"), name="target")
    labels = pd.read_csv(target / "phases.csv")
    pd.concat([labels.assign(annotator=name) for name in ("anna", "ben")]).to_csv(target / "phases.csv", index=False)
    for path in source.glob("features/*.npy"):
        np.save(path, np.pad(np.load(path), ((0, 0), (0, 1))))
    with pytest.warns(match="has Wash"):
        annotations = join_sites(Cohort.open(source), Cohort.open(target)).annotator_phases
    rows = annotations[(annotations.video == "target/v0") & (annotations.start == 0)]
    assert rows[["annotator", "phase"]].to_numpy().tolist() == [["anna", "Open"], ["ben", "Open"]]
