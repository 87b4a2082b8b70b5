import json
import shutil

import pytest

from surgnb.phase.evaluation import evaluate

METRIC_NAMES = [
    "accuracy",
    "accuracy_sd",
    "precision",
    "recall",
    "jaccard",
    "f1",
    "f1_of_means",
    "edit",
    "f1_at_10",
    "f1_at_25",
    "f1_at_50",
]
EXPECTED_SCORES = {
    "strict": [85.9588, 11.4362, 83.8002, 83.1575, 70.9943, 81.1017, 83.4776, 16.9298, 27.2850, 26.3336, 21.5738],
    "relaxed-legacy": [87.0017, 11.6562, 87.4756, 86.7106, 75.3192],
}


@pytest.mark.parametrize("protocol", EXPECTED_SCORES)
def test_tmrnet_scores_match_the_reference_scripts(surgnb, data, protocol):
    directories = (data / "tmrnet-predictions" / name for name in ("predicted", "truth"))
    scores = json.loads(
        surgnb(
            "phase", "evaluate", *directories, "--fps", 25, "--phases", "cholec80", "--protocol", protocol, "--json"
        ).out
    )
    assert [scores[name] for name in METRIC_NAMES[: len(EXPECTED_SCORES[protocol])]] == pytest.approx(
        EXPECTED_SCORES[protocol], abs=1e-3
    )
    assert (scores["protocol"], scores["videos"], len(scores["per_phase"]), len(scores["per_video"])) == (
        protocol,
        20,
        7,
        20,
    )


@pytest.fixture
def write_files(tmp_path):
    """Write per-frame labels at 25 fps with a transition at 30 s, and return a function that writes predicted ids at 5 fps."""
    for directory in "truth", "predicted":
        (tmp_path / directory).mkdir()
    rows = "".join(f"{n}\t{'Preparation' if n < 750 else 'CalotTriangleDissection'}\n" for n in range(1501))
    (tmp_path / "truth/video41-phase.txt").write_text("Frame\tPhase\n" + rows)

    def write_prediction(transition_time=35, seconds=range(60)):
        (tmp_path / "predicted/41_pred.txt").write_text(
            "".join(f"{5 * k}\t{int(k >= transition_time)}\n" for k in seconds)
        )
        return tmp_path / "predicted", tmp_path / "truth"

    return write_prediction


RATE_OPTIONS = ["--fps", 25, "--predicted-fps", 5, "--phases", "cholec80"]


@pytest.mark.parametrize(("transition_time", "expected"), [(25, [91.67, 100, 91.67]), (35, [91.67, 100, 100])])
def test_accuracy_under_each_protocol(write_files, transition_time, expected):
    options = {"fps": 25, "predicted_fps": 5, "phases": "cholec80"}
    with pytest.warns(match="Paired|trimmed"):
        accuracies = [
            evaluate(*write_files(transition_time), name, **options).summary["accuracy"]
            for name in ("strict", "relaxed", "relaxed-legacy")
        ]
    assert accuracies == pytest.approx(expected, abs=0.01)


def test_matches_and_unmatched_videos_are_reported(surgnb, write_files):
    predicted, truth = write_files()
    shutil.copy(predicted / "41_pred.txt", predicted / "42_pred.txt")
    shutil.copy(truth / "video41-phase.txt", truth / "video43-phase.txt")
    outcome = surgnb("phase", "evaluate", predicted, truth, *RATE_OPTIONS, "--page", truth.parent / "scores.html")
    assert "Left out video43: there is no prediction" in outcome.err
    assert "Paired 41_pred with video41" in outcome.err and "Left out 42_pred" in outcome.err and "91.67" in outcome.out
    assert (truth.parent / "scores.html").read_text(encoding="utf-8").count("<img") == 4


def test_misaligned_inputs_are_rejected(surgnb, write_files):
    def run_evaluate(paths, *options):
        return surgnb("phase", "evaluate", *paths, *options)

    assert run_evaluate(write_files()).refused("counts in frames", "--fps")
    assert run_evaluate(write_files(), "--fps", 25, "--phases", "cholec80").refused("0:01:00", "0:00:12")
    assert run_evaluate(write_files(), "--fps", 25, "--predicted-fps", 1, "--phases", "cholec80").refused(
        "0:01:00", "0:05:00"
    )
    assert run_evaluate(write_files(), *RATE_OPTIONS[:4]).refused("--phases")
    assert run_evaluate(write_files(seconds=range(50)), *RATE_OPTIONS).refused("0:00:50")
    assert run_evaluate(write_files(seconds=[*range(20), *range(30, 60)]), *RATE_OPTIONS).refused(
        "leaves out 0:00:10", "from 0:00:20"
    )
    assert run_evaluate(write_files(), *RATE_OPTIONS, "--protocol", "lax").refused("strict, relaxed, relaxed-legacy")


def test_off_by_one_phase_ids_are_rejected(surgnb, tmp_path):
    for name, first in ("truth", 0), ("predicted", 1):
        (tmp_path / f"{name}.csv").write_text(f"phase,start,end\n{first},0,10\n{first + 1},10,20\n")
    assert surgnb("phase", "evaluate", tmp_path / "predicted.csv", tmp_path / "truth.csv").refused("from 0", "from 1")


def test_segment_predictions_are_scored_against_segment_labels(tmp_path):
    (tmp_path / "truth.csv").write_text("video,phase,start,end\na,Open,0,10\na,Outside,10,20\na,Cut,30,40\n")
    (tmp_path / "predicted.csv").write_text(
        "video,phase,start,end,reviewed\na,open,0,5,no\na,Outside,5,8,no\na,Other,8,30,no\na,Cut,30,40,no\n"
    )
    result = evaluate(tmp_path / "predicted.csv", tmp_path / "truth.csv", ignore=["outside"])
    assert result.summary["accuracy"] == 75 and result.per_phase.recall[["Open", "Cut"]].tolist() == [50, 100]


@pytest.mark.parametrize(
    ("first_phase", "second_phase"), [("1", "-1"), ("Step 11", "Step 1-1"), ("1.1", "11"), ("Clip", "Clip+")]
)
def test_phases_with_similar_names_are_scored_separately(surgnb, tmp_path, first_phase, second_phase):
    for name, order in ("truth", [first_phase, second_phase, "2"]), ("predicted", [second_phase, first_phase, "2"]):
        (tmp_path / f"{name}.csv").write_text("time,step\n" + "".join(f"{k},{order[k // 4]}\n" for k in range(12)))
    outcome = surgnb("phase", "evaluate", tmp_path / "predicted.csv", tmp_path / "truth.csv", "--json")
    assert json.loads(outcome.out)["accuracy"] == pytest.approx(100 / 3)


@pytest.mark.parametrize("truth", ["cohort", "cohort/phases.csv"])
def test_ignored_phase_may_overlap_other_phases(surgnb, tmp_path, truth):
    (tmp_path / "cohort").mkdir()
    (tmp_path / "cohort/videos.csv").write_text("video\na\n")
    (tmp_path / "cohort/phases.csv").write_text("video,phase,start,end\na,Open,0,10\na,Out,4,8\na,Cut,10,20\n")
    (tmp_path / "predicted.csv").write_text("video,phase,start,end\na,Open,0,4\na,Cut,4,20\n")
    outcome = surgnb("phase", "evaluate", tmp_path / "predicted.csv", tmp_path / truth, "--ignore", "Out", "--json")
    assert json.loads(outcome.out)["accuracy"] == 100 * 14 / 16
