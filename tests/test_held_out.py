"""`evaluate` excludes training videos and gaps, and handles the user's edits, for both tasks."""

import json
import shutil

import pandas as pd
import pytest
from numbered_videos import write

HEADER = "video,phase,start,end"


def parse_scores(outcome):
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


@pytest.fixture
def cohort(tmp_path):
    """Return a cohort of labels only: v0 and v1 are train, v2 is val, v3 has no split, and v4 and v5 are test."""
    (directory := tmp_path / "cohort").mkdir()
    splits = enumerate(["train", "train", "val", "", "test", "test"])
    rows = "".join(f"v{index},{split},{['novice', 'expert'][index % 2]}\n" for index, split in splits)
    (directory / "videos.csv").write_text("video,split,skill\n" + rows)
    (directory / "phases.csv").write_text(HEADER + "".join(f"\nv{n},Open,0,10\nv{n},Cut,10,20" for n in range(6)))
    return directory


@pytest.fixture(params=["phase", "skill"])
def evaluate(request, surgnb, cohort, tmp_path):
    """Return a function that scores a table of the videos `indices`, with an optional `trained_on` column and no manifest."""

    def run_evaluate(indices=range(6), trained_on=None, labels_only=False, heading="trained_on", name="copied.csv"):
        table = pd.DataFrame({"video": [f"v{index}" for index in indices]})
        table = table if trained_on is None else table.assign(**{heading: trained_on})
        if request.param == "phase":
            table = table.merge(pd.read_csv(cohort / "phases.csv")).assign(reviewed="no")
        else:
            table = table.assign(score=[0.1 + 0.8 * (index % 2) for index in indices])
        table.to_csv(tmp_path / name, index=False, sep="\t" if name.endswith(".txt") else ",")
        labels = cohort / {"phase": "phases.csv", "skill": "videos.csv"}[request.param]
        return surgnb(request.param, "evaluate", tmp_path / name, labels if labels_only else cohort, "--json")

    return run_evaluate


def test_table_without_manifest_is_scored_on_test_split(evaluate):
    outcome = evaluate()
    assert parse_scores(outcome)["videos"] == 2
    assert "Left out v0, v1, v2, v3: they are not in the cohort's test split" in outcome.err
    assert evaluate(range(3)).refused("v0, v1, v2", "To score them anyway")


def test_label_file_or_trained_on_column_scores_all_splits(evaluate):
    assert parse_scores(evaluate(labels_only=True))["videos"] == parse_scores(evaluate(trained_on="no"))["videos"] == 6


@pytest.mark.parametrize("labels_only", [False, True])
@pytest.mark.parametrize(("heading", "name"), [("trained_on", "copied.csv"), ("Trained on", "copied.txt")])
def test_trained_on_column_excludes_videos(evaluate, labels_only, heading, name):
    outcome = evaluate(
        trained_on=["no", "No", "yes", "no", "no", "TRUE"], labels_only=labels_only, heading=heading, name=name
    )
    assert parse_scores(outcome)["videos"] == 4 and "Left out v2, v5: they trained or validated" in outcome.err


def test_all_true_or_invalid_trained_on_is_rejected(evaluate):
    assert evaluate(trained_on="yes").refused("every video here trained")
    assert evaluate(trained_on="partly").refused("trained_on", "yes or no")


def test_missing_test_split_scores_all_videos_with_warning(evaluate, cohort):
    (cohort / "videos.csv").write_text((cohort / "videos.csv").read_text().replace("test", ""))
    outcome = evaluate()
    assert parse_scores(outcome)["videos"] == 6 and "v0, v1, v2 are training or validation videos" in outcome.err


@pytest.fixture
def results(surgnb, feature_cohort, tmp_path):
    cohort = feature_cohort()
    surgnb("phase", "train", cohort, "--out", tmp_path / "model", "--epochs", 10)
    assert surgnb("phase", "predict", tmp_path / "model", cohort, "--out", tmp_path / "out").status == 0
    return tmp_path / "out", cohort


def test_copied_tables_score_same_as_results_directory(surgnb, results, tmp_path):
    out, cohort = results
    expected = surgnb("phase", "evaluate", out, cohort, "--json")
    assert "edits" not in expected.err
    copies = shutil.copy(out / "phases.csv", tmp_path), shutil.copytree(out / "samples", tmp_path / "mailed")
    for predicted in out / "phases.csv", out / "samples", *copies:
        actual = parse_scores(surgnb("phase", "evaluate", predicted, cohort, "--json"))
        assert actual["per_video"] == parse_scores(expected)["per_video"] and list(actual["per_video"]) == ["v3"]


def test_edits_are_scored_or_reported_as_unused(surgnb, results):
    out, cohort = results
    before = parse_scores(surgnb("phase", "evaluate", out, cohort, "--json"))
    table = pd.read_csv(out / "phases.csv")
    edited = pd.concat([table[table.video != "v3"], table[table.video == "v3"][:1].assign(phase="cut", end=30)])
    edited.to_csv(out / "phases.csv", index=False, sep=";")
    file_scores = parse_scores(surgnb("phase", "evaluate", out / "phases.csv", cohort, "--json"))
    assert (file_scores["videos"], file_scores["accuracy"]) == (1, pytest.approx(100 / 3))
    directory_outcome = surgnb("phase", "evaluate", out, cohort, "--json")
    assert parse_scores(directory_outcome) == before and "the edits to v3 are not used" in directory_outcome.err

    table.to_csv(out / "phases.csv", index=False, sep=";", encoding="utf-8-sig")  # saved again, and not changed
    assert "edits" not in surgnb("phase", "evaluate", out, cohort).err


@pytest.fixture
def write_cohort_recording(tmp_path):
    """Return a function that writes a cohort of one 60 s recording, whose phase changes at 30 s."""

    def write_recording(frames, name="case.mp4"):
        path = write(tmp_path / "cohort/videos" / name, frames, fps=5, options={"g": "10"})
        (tmp_path / "cohort/phases.csv").write_text(f"{HEADER}\ncase,Open,0,30\ncase,Cut,30,60\n")
        return path

    return write_recording


@pytest.mark.parametrize("rows", ["case,Open,0,50\ncase,Cut,50,60", "case,Open,0,10\ncase,Cut,50,60"])
def test_recording_gap_is_not_scored(rows, surgnb, write_cohort_recording, tmp_path):
    write_cohort_recording([*range(50), *range(250, 300)])
    (tmp_path / "predicted.csv").write_text(f"{HEADER}\n{rows}\n")
    outcome = surgnb("phase", "evaluate", tmp_path / "predicted.csv", tmp_path / "cohort", "--json")
    assert parse_scores(outcome)["accuracy"] == 100


def test_copied_samples_table_keeps_flags(surgnb, write_cohort_recording, tmp_path):
    write_cohort_recording(range(300))
    rows = "".join(f"{k},{'Open' if k < 50 else 'Cut'},{'yes' if 30 <= k < 50 else 'no'},no\n" for k in range(60))
    (tmp_path / "case.csv").write_text("time,phase,damaged,online\n" + rows)
    actual = parse_scores(surgnb("phase", "evaluate", tmp_path / "case.csv", tmp_path / "cohort", "--json"))
    assert (actual["accuracy"], actual["online"]) == (100, False)


def test_only_damaged_recording_is_fully_decoded(surgnb, write_cohort_recording, tmp_path):
    from surgnb.workflow.results.leakage import open_ground_truth

    path = write_cohort_recording(range(300), "case.mkv")
    shutil.copy(path, path.with_stem("sound"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
    (tmp_path / "cohort/phases.csv").write_text(f"{HEADER}\ncase,Open,0,30\ncase,Cut,30,50\nsound,Open,0,60\n")
    with pytest.warns(match="damaged"):
        cohort = open_ground_truth(tmp_path / "cohort", {"case": "case", "sound": "sound"}, {})
    assert {name: source.allow_damage for name, source in cohort.sources.items()} == {"case": True, "sound": False}
    outcome = surgnb("phase", "evaluate", tmp_path / "cohort/phases.csv", tmp_path / "cohort", "--json")
    assert (parse_scores(outcome)["videos"], parse_scores(outcome)["accuracy"]) == (2, 100)
