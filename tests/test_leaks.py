"""Pages contain no directory name, and no frame that could show a face."""

import re
import shutil

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from numbered_videos import write

from surgnb import PhaseRecognizer, SkillAssessor, read_frames
from surgnb.synthetic.scene import RATED_STEP


@pytest.fixture(scope="module")
def skill_model(operations, tiny_backbone, tmp_path_factory):
    directory = tmp_path_factory.mktemp("skill-model")
    SkillAssessor(backbone=tiny_backbone, epochs=1, width=4).fit(operations).save(directory)
    return directory


@pytest.fixture(params=["phase", "skill", "analyze"])
def command(request, phase_model, skill_model):
    analyze_command = ["analyze", "--phase-model", phase_model, "--skill-model", skill_model, "--step", RATED_STEP]
    return {
        "phase": ["phase", "predict", phase_model],
        "skill": ["skill", "predict", skill_model],
        "analyze": analyze_command,
    }[request.param]


def read_thumbnail_times(page):
    return [
        float(image.find_parent("figure")["data-time"])
        for image in BeautifulSoup(page.read_bytes(), "html.parser").select("figure[data-time] img")
    ]


@pytest.mark.parametrize("options", [[], ["--no-images"]])
def test_pages_contain_no_directory_name(surgnb, command, options, operations, tmp_path):
    patients = [tmp_path / name for name in ("Lovelace", "Turing", "Hopper")]
    for index, directory in enumerate(patients[:2], start=5):
        directory.mkdir()
        shutil.copy(operations / f"videos/case0{index}.mp4", directory / "capture.mp4")
    (patients[0] / "broken.mp4").write_text("not a video")
    assert surgnb(*command, *patients, "--out", tmp_path / "out", *options).status == 2
    pages = [path.read_text(encoding="utf-8") for path in (tmp_path / "out").glob("*.html")]
    texts = pages if options else [BeautifulSoup(page, "html.parser").get_text() for page in pages]
    assert len(pages) == 3 and not re.findall(f"Lovelace|Turing|Hopper|{tmp_path.name}", " ".join(texts))
    assert "broken: cannot be read" in (tmp_path / "out/index.html").read_text(encoding="utf-8")


def test_lowest_attention_frames_are_opt_in(surgnb, phase_model, operations, tmp_path):
    predict = ["phase", "predict", phase_model, operations / "videos/case06.mp4", "--out", tmp_path]
    surgnb(*predict)
    frames = pd.read_csv(tmp_path / "key_frames.csv")
    assert read_thumbnail_times(tmp_path / "case06.html") == frames.time[frames.kind == "highest"].tolist()
    surgnb(*predict, "--lowest-frames")
    assert read_thumbnail_times(tmp_path / "case06.html") == frames.time.tolist()


def make_relabelled_cohort(operations, directory, label):
    """Return a copy of `operations` whose last video is labelled `label`, except for its first five seconds."""
    cohort = shutil.copytree(operations, directory)
    phases = pd.read_csv(cohort / "phases.csv")
    is_last_video = phases.video == "case06"
    rows = pd.DataFrame(
        {
            "video": "case06",
            "phase": ["Exploration", label],
            "start": [0, 5],
            "end": [5, phases.end[is_last_video].max()],
        }
    )
    pd.concat([phases[~is_last_video], rows]).to_csv(cohort / "phases.csv", index=False)
    return cohort


@pytest.mark.parametrize("label", ["Out of body", "unlabelled"])
@pytest.mark.parametrize("source", [".", "videos/case06.mp4"])
def test_ignored_interval_frames_are_hidden(surgnb, command, label, source, operations, tmp_path):
    cohort = make_relabelled_cohort(operations, tmp_path / "cohort", label)
    assert surgnb(*command, cohort / source, "--out", tmp_path / "out").status == 0
    times = read_thumbnail_times(tmp_path / "out/case06.html")
    assert times and max(times) < 5


def test_model_hides_phases_ignored_in_training(surgnb, operations, tiny_backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "surgnb.learn.ood.out_of_body.OutOfBodyDetector.fit", lambda *arguments: None
    )  # so that only labels hide frames
    cohort, options = (
        make_relabelled_cohort(operations, tmp_path / "cohort", "Lens cleaning"),
        ["--backbone", tiny_backbone, "--epochs", 1],
    )
    surgnb("skill", "train", cohort, "--ignore", "lens cleaning", "--width", 4, *options, "--out", tmp_path / "model")
    surgnb("skill", "predict", tmp_path / "model", cohort, "--split", "test", "--video", "--out", tmp_path / "out")
    assert max(read_thumbnail_times(tmp_path / "out/case06.html")) < 5
    red = {
        time: frame[:60, :, 0].max(axis=1).mean()
        for time, frame in read_frames(tmp_path / "out/attention/case06.mp4", rate=1)
    }
    assert min(red[time] for time in range(3)) > 100 and len(red) > 20  # the margin hides two more
    blank = [frame[30:60] for time, frame in read_frames(tmp_path / "out/attention/case06.mp4", rate=1) if time >= 5]
    assert max(frame.max() for frame in blank) < 135  # the heat map over black


def test_figure_3_omits_ignored_intervals(surgnb, operations, tiny_backbone, tmp_path, monkeypatch):
    from surgnb.phase import comparison as tables

    cohort, read = (
        make_relabelled_cohort(operations, tmp_path / "cohort", "Out of body"),
        tables.read_attention_peak_frames,
    )
    pd.read_csv(cohort / "videos.csv").assign(split=["train"] * 4 + ["val", "test"]).to_csv(
        cohort / "videos.csv", index=False
    )
    times = []
    monkeypatch.setattr(
        tables,
        "read_attention_peak_frames",
        lambda *arguments: times.extend(peak_frames := read(*arguments)) or peak_frames,
    )
    options = ["--backbone", tiny_backbone, "--epochs", 1, "--folds", 1, "--models", "opera-6"]
    assert (
        surgnb("phase", "compare", cohort, "--ignore", "Out of body", *options, "--out", tmp_path / "out").status == 0
    )
    assert times and max(times) < 5


def test_gap_is_flagged_as_uncertain_and_hidden(surgnb, phase_model, skill_model, tmp_path):
    path = write(tmp_path / "gap.mp4", [*range(20), *range(100, 120)], fps=2)
    assert surgnb("phase", "predict", phase_model, path, "--out", tmp_path / "out").status == 0
    review, samples = pd.read_csv(tmp_path / "out/review.csv"), pd.read_csv(tmp_path / "out/samples/gap.csv")
    assert "Frames are missing or damaged from 0:00:10 to 0:00:50" in str(review.warning[0])
    assert review.doubtful_seconds[0] >= 40 and samples.time[samples.damaged == "yes"].tolist() == list(range(10, 50))
    assert "Frames are missing" in (tmp_path / "out/gap.html").read_text(encoding="utf-8")
    times = [
        *PhaseRecognizer.load(phase_model).predict(path).key_frames().time,
        *SkillAssessor.load(skill_model).predict(path).times,
    ]
    assert not [time for time in times if 10 <= time < 50]
