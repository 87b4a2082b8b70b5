import shutil
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from numbered_videos import number_of, picture, write
from PIL import Image

from surgnb import Cohort, InputError
from surgnb.cohort.labels.phases import sample_tool_presence
from surgnb.core.names import CHOLEC80_PHASES


def format_frame_labels(names):
    """Return a label file with a row for each of 201 frames, and a new phase every 25."""
    return "Frame\tPhase\n" + "".join(f"{n}\t{names[min(n // 25, len(names) - 1)]}\n" for n in range(201))


def assert_labels_match_frames(cohort, video, last):
    source = cohort.sources[video]
    times = source.get_sample_times(cohort.rate)
    assert cohort.get_phase_indices(video, times).tolist() == [
        min(number_of(frame) // 25, last) for frame in source.read(times)
    ]


def test_cholec80_as_distributed(tmp_path):
    write(tmp_path / "videos/video01.mp4", range(201))
    files = {
        "videos/video01-timestamp.txt": "Frame\tPhase\n00:00:00.00\tPreparation\n",
        "phase_annotations/video01-phase.txt": format_frame_labels(CHOLEC80_PHASES),
        "tool_annotations/video01-tool.txt": "Frame\tGrasper\tHook\n"
        + "".join(f"{25 * k}\t1\t{k % 2}\n" for k in range(8)),
        "README.txt": "About this data set",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    cohort = Cohort.open(tmp_path, splits="cholec80-40-40")
    assert (tuple(cohort.phase_names), cohort.videos.split.tolist()) == (CHOLEC80_PHASES, ["train"])
    assert_labels_match_frames(cohort, "video01", 6)
    np.testing.assert_equal(sample_tool_presence(cohort.tools["video01"], np.arange(9.0))[:, 1], [0, 1] * 4 + [np.nan])


def test_m2cai16_as_distributed(tmp_path):
    write(tmp_path / "workflow_video_01.mp4", range(201))
    (tmp_path / "workflow_video_01.txt").write_text(format_frame_labels(["TrocarPlacement", *CHOLEC80_PHASES]))
    (tmp_path / "workflow_video_01_timestamp.txt").write_text("Time\tPhase\n")
    cohort = Cohort.open(tmp_path)
    assert len(cohort.phase_names) == 8
    assert_labels_match_frames(cohort, "workflow_video_01", 7)


def test_cataract101_as_distributed(tmp_path):
    write(tmp_path / "videos/case_269.mp4", range(150))
    (tmp_path / "videos.csv").write_text("VideoID;Frames;FPS;Surgeon;Experience\n269;150;25;4;2\n")
    (tmp_path / "phases.csv").write_text("Phase;Meaning\n1;Incision\n2;Viscous agent injection\n3;Rhexis\n")
    (tmp_path / "annotations.csv").write_text("VideoID;FrameNo;Phase\n269;20;1\n269;50;3\n269;100;2\n")
    cohort = Cohort.open(tmp_path)
    assert cohort.phase_names == ["Incision", "Viscous agent injection", "Rhexis"]
    assert cohort.get_phase_indices("269", np.arange(6.0)).tolist() == [-1, 0, 2, 2, 1, 1]
    assert cohort.videos.skill.tolist() == ["expert"]


def test_real_cohorts_open(data):
    frames = Cohort.open(data / "cholec80-frames")
    assert (frames.rate, tuple(frames.phase_names), len(frames.tools)) == (Fraction(1, 4), CHOLEC80_PHASES, 5)
    assert frames.get_phase_indices("video03", frames.sources["video03"].get_sample_times(frames.rate))[
        -2:
    ].tolist() == [6, -1]
    cataract = Cohort.open(data / "cataract101", labels_only=True)
    assert (len(cataract.videos), (cataract.videos.skill == "expert").sum(), cataract.phase_names[2]) == (
        101,
        56,
        "Rhexis",
    )


def test_frames_at_one_hertz_with_labels_at_25(tmp_path):
    (tmp_path / "frames/video01").mkdir(parents=True)
    for second in [0, 1, 2, 4, 5, 6, 7]:
        Image.fromarray(picture(25 * second)).save(tmp_path / f"frames/video01/video01_{second + 1:06}.png")
    (tmp_path / "videos.csv").write_text("video,fps,label_fps\nvideo01,1,25\n")
    (tmp_path / "phase_annotations").mkdir()
    (tmp_path / "phase_annotations/video01-phase.txt").write_text(
        format_frame_labels(CHOLEC80_PHASES).removesuffix(f"200\t{CHOLEC80_PHASES[-1]}\n")
    )
    assert Cohort.open(tmp_path).get_phase_indices("video01", np.arange(8.0)).tolist() == [0, 1, 2, -1, 4, 5, 6, 6]

    (tmp_path / "videos.csv").write_text("video,fps\nvideo01,1\n")
    with pytest.raises(InputError, match="Check the frame rate"):
        Cohort.open(tmp_path)


def test_frame_numbers_need_a_constant_rate(tmp_path):
    write(tmp_path / "a.mp4", [*range(50), *range(100, 201)])
    (tmp_path / "a.txt").write_text(format_frame_labels(CHOLEC80_PHASES))
    with pytest.raises(InputError, match="no constant frame rate"):
        Cohort.open(tmp_path)


def test_check_describes_a_cohort_and_lists_every_error(surgnb, feature_cohort):
    directory = feature_cohort(["train"] * 5 + ["test"])
    valid_cohort = surgnb("check", directory)
    assert valid_cohort.status == 0 and all(
        text in valid_cohort.out for text in ("6 videos", "0:03:00 in all", "train (5), test (1)", "Close")
    )

    (directory / "features/v0.npy").unlink()
    np.save(directory / "features/v1.npy", np.full((30, 3), np.nan))
    shutil.copy(directory / "features/v4.npy", directory / "features/v5.npy")
    (directory / "phases.csv").write_text(
        (directory / "phases.csv")
        .read_text()
        .replace("v2,Cut,10", "v2,Cut,5")
        .replace("v3,Close,20,30", "v3,Close,20,300")
    )
    broken_cohort = surgnb("check", directory)
    assert broken_cohort.status == 2 and broken_cohort.err.count("error: ") == 5
    assert all(
        text in broken_cohort.err
        for text in ("v0 has no recording", "NaN", "overlaps", "labels of v3", "the same recording")
    )


def test_video_in_two_splits_is_rejected(surgnb, feature_cohort):
    directory = feature_cohort()
    (directory / "videos.csv").write_text((directory / "videos.csv").read_text() + "V0,1,test\n")
    assert surgnb("check", directory).refused("row 6", "listed twice")


def test_a_splits_file_overrides_the_column(feature_cohort, tmp_path):
    (tmp_path / "splits.csv").write_text("video;split\nv0;test\nv1;train\nv3;Validation\n")
    assert Cohort.open(feature_cohort(), splits=tmp_path / "splits.csv").videos.split.tolist() == [
        "test",
        "train",
        "unused",
        "val",
    ]


@pytest.mark.parametrize(
    "listing", ["id,name\n1,Open\n2,Cut\n3,Close\n", "1\tOpen\n2\tCut\n3\tClose", "Open\nCut\nClose\n"]
)
def test_phase_ids_map_to_names_only_with_a_phase_list(feature_cohort, tmp_path, listing):
    directory = feature_cohort(phases=("3", "1", "2"))
    (tmp_path / "names.txt").write_text(listing)
    assert Cohort.open(directory).phase_names == ["3", "1", "2"]
    assert Cohort.open(directory, phases=tmp_path / "names.txt").phases.phase[:3].tolist() == ["Close", "Open", "Cut"]


def test_check_merges_spellings_of_a_surgeon_and_a_site(surgnb, tmp_path):
    for seed, name in enumerate("ab"):
        np.save(tmp_path / f"{name}.npy", np.random.default_rng(seed).normal(size=(4, 2)))
    (tmp_path / "videos.csv").write_text("video,fps,skill,surgeon,site\na,1,expert,Lee,North\nb,1,novice,lee ,NORTH\n")
    output = surgnb("check", tmp_path).out
    assert "surgeon: Lee (2)" in output and "site: North (2)" in output


def test_check_describes_a_graded_outcome(surgnb, tmp_path):
    for seed, name in enumerate("abc"):
        np.save(tmp_path / f"{name}.npy", np.random.default_rng(seed).random((9, 2)))
    (tmp_path / "videos.csv").write_text("video,fps,grade\na,1,F1\nb,1,ST3\nc,1,boss\n")
    outcome = surgnb("check", tmp_path, "--outcome", "grade", "--levels", "F1,ST3,boss")
    assert outcome.status == 0 and "boss" in outcome.out


def test_numeric_video_name_does_not_match_an_ancestor_directory(tmp_path):
    (tmp_path / "old/format1").mkdir(parents=True)
    np.save(tmp_path / "old/format1/case.npy", np.zeros((9, 2)))
    with pytest.raises(InputError, match="1 has no recording"):
        Cohort.from_tables(pd.DataFrame({"video": ["1"], "fps": 1}), folder=tmp_path)


def test_model_in_a_cohort_named_labels_is_not_reported_as_unused(surgnb, feature_cohort):
    (model := feature_cohort(name="labels") / "model").mkdir()
    (model / "config.json").write_text("{}")
    assert surgnb("check", model.parent).err == ""
