"""Skill scores exclude out-of-body samples, in training and in scoring. All recordings are synthetic."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from surgnb import Cohort, InputError, SkillAssessor, read_frames
from surgnb.skill.comparison import compare_skill

BLACK = np.zeros((72, 96, 3), np.uint8)


@pytest.fixture(scope="module")
def frames(operations):
    return {
        path.stem: [frame for _, frame in read_frames(path, rate=1)] for path in sorted(operations.glob("videos/*"))
    }


@pytest.fixture(scope="module")
def settings(tiny_backbone):
    return {"backbone": tiny_backbone, "epochs": 3, "width": 4, "learning_rate": 0.02}


def write_frames(directory, frames):
    directory.mkdir(parents=True)
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / f"{index}.png")
    return directory


def write_cohort(directory, frames):
    for name, video_frames in frames.items():
        write_frames(directory / "frames" / name, video_frames)
    table = {"video": list(frames), "skill": ["expert", "novice"] * 3, "split": ["train"] * 4 + ["val"] * 2}
    pd.DataFrame(table).assign(fps=1, surgeon=list(frames)).to_csv(directory / "videos.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def assessor(frames, settings, tmp_path_factory):
    return SkillAssessor("baseline", **settings).fit(write_cohort(tmp_path_factory.mktemp("clean"), frames))


@pytest.mark.parametrize("black_count", [6, 60])
def test_detected_samples_do_not_change_the_score(assessor, frames, tmp_path, black_count):
    clean = frames["case01"]
    before = assessor.predict(write_frames(tmp_path / "clean", clean), fps=1)
    after = assessor.predict(write_frames(tmp_path / "long", clean[:20] + [BLACK] * black_count + clean[20:]), fps=1)
    assert after.score == pytest.approx(before.score, abs=1e-6)
    added = slice(20, 20 + black_count)
    assert after.outside[added].all() and after.hidden[added].all() and not after.attention[added].any()
    assert len(after.times) == len(after.spatial) == len(after.influence) == len(clean) + black_count


def test_labelled_samples_do_not_change_the_score(assessor, frames, tmp_path):
    videos = frames | {"case01": frames["case01"][:20] + frames["case02"][:8] + frames["case01"][20:]}
    cohort = write_cohort(tmp_path / "cohort", videos)
    (cohort / "phases.csv").write_text("video,phase,start,end\ncase01,Out of body,20,28\n")
    expected = assessor.predict(write_frames(tmp_path / "clean", frames["case01"]), fps=1).score
    assert assessor.predict(cohort / "frames/case01", fps=1).score == pytest.approx(expected, abs=1e-6)
    assessor.predict_batch(cohort, tmp_path / "out", images=False)
    scores = pd.read_csv(tmp_path / "out/scores.csv", index_col="video").score
    assert scores["case01"] == pytest.approx(expected, abs=1e-4)


def test_recording_from_another_camera_keeps_its_samples(assessor, frames, tmp_path):
    shifted = [255 - frame for frame in frames["case01"]]
    prediction = assessor.predict(write_frames(tmp_path / "other", shifted + [BLACK] * 50), fps=1)
    assert prediction.outside[: len(shifted)].mean() < 0.2 and prediction.outside[len(shifted) :].all()


def test_constant_recording_has_no_score(assessor, tmp_path):
    with pytest.raises(InputError, match="every sample is outside the body"):
        assessor.predict(write_frames(tmp_path / "black", [BLACK] * 20), fps=1)


def test_detected_samples_do_not_change_training(frames, settings, tmp_path):
    weights = []
    for name, fill_frame in {"black": BLACK, "blue": BLACK + np.uint8([0, 0, 20])}.items():
        cohort = write_cohort(
            tmp_path / name, {video: [fill_frame] * 5 + video_frames for video, video_frames in frames.items()}
        )
        weights.append(SkillAssessor(**settings).fit(cohort).model.network.first.head.weight.detach().numpy())
    np.testing.assert_allclose(*weights, atol=1e-6)


def write_feature_cohort(directory, fill):
    directory.mkdir()
    rng, names = np.random.default_rng(0), [f"v{index}" for index in range(8)]
    for index, name in enumerate(names):
        features = index % 2 + rng.normal(size=(12, 2))
        features[4:8] = fill
        np.save(directory / f"{name}.npy", features)
    videos = pd.DataFrame({"video": names, "skill": ["novice", "expert"] * 4, "surgeon": names, "fps": 1})
    return Cohort.from_tables(videos, videos[["video"]].assign(phase="Out of body", start=4, end=8), folder=directory)


def test_labelled_samples_do_not_change_held_out_scores(tmp_path):
    cohorts = {fill: write_feature_cohort(tmp_path / f"cohort{fill}", fill) for fill in (0, 9)}
    results = [
        compare_skill(cohort, tmp_path / f"out{fill}", folds=2, width=4, epochs=2) for fill, cohort in cohorts.items()
    ]
    np.testing.assert_allclose(*(result.scores.scores["whole-video"] for result in results))


def test_motion_ignores_tips_in_labelled_time(tmp_path):
    videos = pd.DataFrame(
        {"video": [*"abcd"], "skill": ["novice", "expert"] * 2, "duration": 20, "width": 100, "height": 100}
    )
    rows = [(name, time, 10 + time * step, 50) for step, name in enumerate("abcd", 1) for time in range(20)]
    tips = pd.DataFrame(rows, columns=["video", "time", "x", "y"]).assign(tip="hook")
    tips.loc[(tips.video == "a") & tips.time.isin([6, 8]), "x"] = 95
    for name, table in {"videos": videos, "tips": tips}.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    (tmp_path / "phases.csv").write_text("video,phase,start,end\na,Out of body,5,10\n")
    cohort = Cohort.open(tmp_path, labels_only=True)
    measures = SkillAssessor("motion").fit(cohort).predict(tmp_path / "a").measures.set_index("measure")
    assert measures.value[["duration", "speed", "path length"]].tolist() == pytest.approx([15, 0.01, 0.13])
    assert "crosses the screen" in measures.meaning["speed"] and measures.unit["speed"] == "screen widths per second"
