"""End-to-end tests of the `surgnb skill` commands."""

import json
import os
from pathlib import Path

import pandas as pd
import pytest

from surgnb.cli.main import main
from surgnb.learn.backbones import SMALL_BACKBONE
from surgnb.synthetic.cohort import write_cohort

CLIP_DIRECTORY = (
    Path(os.environ.get("SURGNB_TEST_DATA", Path(__file__).resolve().parents[2] / "shared/data")) / "cholec80-clips"
)
SMALL_MODEL_OPTIONS = ["--backbone", SMALL_BACKBONE, "--size", 64, "--width", 4, "--epochs", 1, "--rate", 2]
RATING_RULE_OPTIONS = ["--rating-items", "commencement", "--rating-threshold", 4.5]


def run_skill_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(["skill", *map(str, arguments)])
    return exit_info.value.code


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("commands")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURGNB_CACHE", str(root / "cache"))
        write_cohort(root / "cohort", 8, length=15, size=(64, 48), cut=True, ratings=True)
        assert (
            run_skill_command(
                "train",
                root / "cohort",
                "--out",
                root / "model",
                "--tips",
                "left",
                *SMALL_MODEL_OPTIONS,
                *RATING_RULE_OPTIONS,
            )
            == 0
        )
        yield root


def test_evaluate_excludes_training_videos(root, tmp_path, capsys):
    assert run_skill_command("predict", root / "model", root / "cohort", "--out", tmp_path) == 0
    assert list(pd.read_csv(tmp_path / "scores.csv")) == ["video", "score", "skill", "trained_on"]
    page = (tmp_path / "case08.html").read_text()
    assert all(text in page for text in ("<img", "<video", "duration only", "4.5 on commencement", "judge a surgeon"))
    for truth in root / "cohort", root / "cohort/ratings.csv":
        capsys.readouterr()
        assert run_skill_command("evaluate", tmp_path, truth, "--json", "--page", tmp_path / "scores.html") == 0
        output = capsys.readouterr()
        result = json.loads(output.out, parse_constant=pytest.fail)
        assert (result["videos"], result["experts"], list(result["baselines"])) == (2, 1, ["duration only", "majority"])
        assert all(list(result[name]) == ["value", "low", "high"] for name in ("accuracy", "sensitivity", "auc"))
        assert "case01, case02, case03, case04, case05, case06" in output.err


def test_no_images_omits_frames(root, tmp_path):
    assert (
        run_skill_command(
            "predict", root / "model", root / "cohort", "--split", "test", "--no-images", "--out", tmp_path
        )
        == 0
    )
    page = (tmp_path / "case08.html").read_text()
    assert "<polygon" in page and "<img" not in page and "<video" not in page


@pytest.mark.skipif(not CLIP_DIRECTORY.is_dir(), reason="needs the real clips")
def test_predict_continues_after_file_without_video_stream(root, tmp_path, capsys):
    assert (
        run_skill_command(
            "predict",
            root / "model",
            CLIP_DIRECTORY / "no-video-stream.mp4",
            CLIP_DIRECTORY / "clip1.mp4",
            "--out",
            tmp_path,
        )
        == 2
    )
    assert "no-video-stream.mp4" in capsys.readouterr().err
    assert pd.read_csv(tmp_path / "scores.csv").score.between(0, 1).tolist() == [True]


def test_compare_reports_rater_agreement_and_significance(root, tmp_path, capsys):
    assert (
        run_skill_command(
            "compare",
            root / "cohort",
            "--out",
            tmp_path,
            "--models",
            "no-attention",
            "--folds",
            3,
            *SMALL_MODEL_OPTIONS,
        )
        == 0
    )
    output = capsys.readouterr().out
    assert all(text in output for text in ("Krippendorff", "Table 4-IV", "Spearman", "does not clearly beat"))
    assert pd.read_csv(tmp_path / "table-4-IV.csv").model.tolist() == ["no-attention", "duration only", "majority"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train cohort --out model", "already contains a model"),
        ("train cohort --out new --model best", "no skill model called 'best'"),
        ("train cohort --out new --tips needle", "no tip called needle"),
        ("train cohort --out new --rate 30", "too few to sample at 30 Hz"),
        ("train cohort --out new --clip 0", "clip must be at least 1"),
        ("compare cohort --out new --folds 5", "3 surgeons"),
        ("compare cohort --out cohort --folds 2", "is a cohort"),
        ("evaluate nothing.csv cohort", "nothing.csv"),
    ],
)
def test_invalid_input_exits_with_status_2_and_message(arguments, message, root, capsys, monkeypatch):
    monkeypatch.chdir(root)
    assert run_skill_command(*arguments.split()) == 2
    assert message in capsys.readouterr().err
