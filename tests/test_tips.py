"""Instrument tip files from annotation tools, trackers and spreadsheets."""

import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from surgnb import Cohort
from surgnb.cohort.discovery.label_files import read_tables_by_video
from surgnb.cohort.formats.registry import read_labels
from surgnb.cohort.labels.tips import interpolate_tips, parse_keypoints
from surgnb.cohort.skill import load_cohort_tips
from surgnb.core.errors import ErrorList, InputError
from surgnb.learn.augmentation import augment_clip
from surgnb.skill.kinematics.measures import compute_kinematics

SAMPLES = Path(os.environ.get("SURGNB_TEST_DATA", Path(__file__).resolve().parents[2] / "shared/data")) / "tips"
real = pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the sample exports")


def read_tip_file(path):
    return parse_keypoints(read_labels(path, "tips"))


@real
def test_cvat_export_keeps_points_and_honors_the_outside_flag():
    keypoints = read_tip_file(SAMPLES / "cvat-video.xml")
    assert keypoints.dropna(subset="x")[["frame", "x", "y"]].to_numpy().tolist() == [
        [10, 21.95, 8],
        [10, 2.55, 15.09],
        [10, 2.23, 3.16],
    ]
    assert (keypoints.track.nunique(), *keypoints[["width", "height"]].iloc[0]) == (3, 25, 20)


@real
@pytest.mark.parametrize(("name", "tracks", "seen"), [("deeplabcut.csv", 3, 8), ("deeplabcut-multi.csv", 6, 13)])
def test_deeplabcut_exports(name, tracks, seen):
    keypoints = read_tip_file(SAMPLES / name).dropna(subset="x")
    assert (keypoints.track.nunique(), len(keypoints), set(keypoints.frame)) == (tracks, seen, {0, 1, 3})
    assert keypoints.query("frame == 3 and tip == 'C'")[["x", "y"]].to_numpy().tolist() == [[26, 27]]


def test_cvat_skeleton_points_have_their_own_names(tmp_path):
    (tmp_path / "a.xml").write_text(
        '<annotations><track id="0" label="forceps"><skeleton frame="4">'
        '<points label="tip" outside="0" points="1,2"/><points label="entry" outside="1" points="3,4"/>'
        "</skeleton></track></annotations>"
    )
    assert read_tip_file(tmp_path / "a.xml").fillna(-1)[["tip", "frame", "x"]].to_numpy().tolist() == [
        ["tip", 4, 1],
        ["entry", 4, -1],
    ]


def test_deeplabcut_saved_again_by_a_spreadsheet(tmp_path):
    text = "scorer;me;me\r\nbodyparts;tip;tip\r\ncoords;x;y\r\nlabeled-data\\case7\\img012.png;10,5;20\r\n;;\r\n"
    (tmp_path / "a.csv").write_text(text, encoding="utf-16")
    assert read_tip_file(tmp_path / "a.csv")[["frame", "x", "y"]].to_numpy().tolist() == [[12, 10.5, 20]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xml", "<annotations><track", "not a CVAT export"),
        ("a.xml", '<annotations><image id="0"><points points="1,2"/></image></annotations>', "CVAT for video"),
        ("a.xml", '<annotations><track label="a"><points frame="0" points="1"/></track></annotations>', "not a CVAT"),
        ("a.csv", "scorer,me\nbodyparts,tip\ncoords,x\n0,1\n", "not a complete DeepLabCut"),
        ("a.csv", "scorer,me,me\nbodyparts,tip,tip\ncoords,x,y\nfirst.png,1,2\n", "row 4.*no frame number"),
        ("a.csv", "time,tip,x,y\n0,a,1,\n", "row 2.*an incomplete position"),
        ("a.csv", "time,tip,x,y\n0,a,1,1\n0,a,5,5\n", "row 3.*two positions"),
        ("a.csv", "time,tip,x,y\n,a,1,1\n", "row 2: time"),
        ("a.csv", "", "no x column"),
    ],
)
def test_invalid_tip_files_are_rejected(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_tip_file(tmp_path / name)


def test_a_table_of_many_videos_must_name_them(tmp_path):
    (tmp_path / "tips.csv").write_text("video,time,tip,x,y\na,0,t,1,1\n,1,t,1,1\n")
    assert read_tables_by_video([tmp_path / "tips.csv"], "tips", errors := ErrorList()) == {}
    assert "row 3: video" in str(errors[0])


def test_interpolation_keeps_tracks_separate_and_reuses_slots():
    keypoints = pd.DataFrame({"track": [*"aabbcc"], "time": [0, 1, 2, 3, 0, 1], "x": [0, 2, 10, 12, 5, 5], "y": 0})
    positions = interpolate_tips(keypoints, np.array([0.5, 1.5, 2.5]), largest_gap=5)[..., 0]
    np.testing.assert_array_equal(positions, [[1, 5], [np.nan, np.nan], [11, np.nan]])


@pytest.mark.parametrize("size", [(96, 96), (64, 128)])
def test_tips_follow_a_moving_spot_under_every_augmentation(size):
    rng, lost = np.random.default_rng(0), 0
    rows, columns = np.mgrid[: size[0], : size[1]] + 0.5
    for seed in range(150):
        tips = rng.uniform(0.03, 0.97, (4, 1, 2))
        spots = np.stack([np.hypot(columns - x * size[1], rows - y * size[0]) < 3 for x, y in tips[:, 0]])
        frames, moved = augment_clip(np.repeat(255 * spots[..., None].astype(np.uint8), 3, axis=3), tips, seed)
        for frame, (x, y) in zip(frames[..., 0], moved[:, 0], strict=True):
            lost += np.isnan(x)
            assert np.isnan(x) or frame[int(y * size[0]), int(x * size[1])] > 100
    assert 0 < lost < 200


@pytest.fixture
def read_cohort_tips(tmp_path):
    """Return a function that writes a tips file of one 200 x 100 video at 1 fps, and returns its positions."""

    def read(name, text, names=()):
        (tmp_path / "tips").mkdir(exist_ok=True)
        (tmp_path / "videos.csv").write_text("video,skill,duration,width,height,label_fps\nop7,expert,9,200,100,1\n")
        (tmp_path / name).write_text(text)
        keypoints = load_cohort_tips(Cohort.open(tmp_path), names)["op7"].sort_values(["track", "time"])
        return (keypoints[["time", "x", "y"]] * [1, 200, 100]).fillna(-1).round(3).to_numpy().tolist()

    return read


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tips.csv", "video,frame,x,y,confidence\nop7,1,30,40,0.9\nop7,2,0,0,0.45\n"),
        ("tips.csv", "video,frame,x,y,Conf\nop7,1,30,40,91\nop7,2,170,5,3\n"),
        ("tips.csv", "video,frame,x,y,visibility\nop7,1,30,40,2\nop7,2,30,40,0\n"),
        ("tips.csv", "video,frame,x,y\nop7,1,30,40\nop7,2,-1,-1\n"),
        ("tips.csv", "video,frame,x,y\nop7,1,30,40\nop7,2,NA,NA\n"),
        ("tips/study.v002.004_op7.analysis.csv", "track,frame_idx,instance.score,a.x,a.y,a.score\nt,1,1,30,40,.8\nt,2,1,,,\n"),
        ("tips/op7.csv", "time,hook_x,hook_y\n1,30,40\n2,0,0\n"),
        ("tips.csv", "image,xmin,ymin,xmax,ymax,class\nop7_001.png,28,30,32,50,hook\nop7_002.png,,,,,hook\nop7_003.png,,,,,\n"),
        ("tips/op7.csv", "frame,left,top,width,height,score\n1,28,30,4,20,0.9\n2,0,0,0,0,0\n"),
        ("tips/op7.csv", "file,x_center,y_center,w,h\nframe1.jpg,30,40,4,4\nframe2.jpg,,,,\n"),
    ],
)  # fmt: skip
def test_formats_give_a_position_then_nan_when_invisible(read_cohort_tips, name, text):
    assert read_cohort_tips(name, text) == [[1, 30, 40], [2, -1, -1]]


def test_confident_tip_in_the_corner_is_a_position(read_cohort_tips):
    assert read_cohort_tips("tips/op7.csv", "frame,x,y,confidence\n1,0,0,0.9\n2,9,9,0.4\n") == [[1, 0, 0], [2, 9, 9]]


def test_two_boxes_with_one_label_do_not_swap_tracks(read_cohort_tips):
    text = "frame,x1,y1,x2,y2,label\n0,9,9,11,11,a\n0,99,9,101,11,a\n1,97,9,99,11,a\n1,11,9,13,11,a\n"
    assert read_cohort_tips("tips/op7.csv", text) == [[0, 10, 10], [1, 12, 10], [0, 100, 10], [1, 98, 10]]


def test_one_tip_name_as_a_string(read_cohort_tips):
    assert read_cohort_tips("tips/op7.csv", "frame,tip,x,y\n0,Grasper,5,5\n0,Hook,9,9\n", "Grasper") == [[0, 5, 5]]


DEEPLABCUT = "scorer,n,n,n\nbodyparts,a,a,a\ncoords,x,y,likelihood\n0,20,30,0.9\n"


class TouchOnLoad:
    """An object that creates a file if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize(("cropping", "expected"), [(True, [0, 120, 37]), (False, [0, 20, 30])])
def test_deeplabcut_crop_is_applied_without_unpickling(read_cohort_tips, tmp_path, protocol, cropping, expected):
    config = {"cropping": False, "other": TouchOnLoad(tmp_path / "unpickled")}
    metadata = {"data": {"config": config, "cropping": cropping, "cropping_parameters": [100, 300, 7, 90]}}
    (tmp_path / "tips").mkdir()
    (tmp_path / "tips/op7DLC_net_meta.pickle").write_bytes(pickle.dumps(metadata, protocol))
    assert read_cohort_tips("tips/op7DLC_net_filtered.csv", DEEPLABCUT) == [expected]
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    "metadata", [b"", b"\x80\x04junk", pickle.dumps({"cropping": True, "cropping_parameters": np.arange(4)})]
)
def test_unreadable_deeplabcut_crop_raises(read_cohort_tips, tmp_path, metadata):
    (tmp_path / "tips").mkdir()
    (tmp_path / "tips/op7DLC_net_meta.pickle").write_bytes(metadata)
    with pytest.raises(InputError, match="cropping parameters cannot be read"):
        read_cohort_tips("tips/op7DLC_net.csv", DEEPLABCUT)


CVAT_POINT = '<annotations><track label="a"><points frame="{}" points="{}"/></track></annotations>'


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", "[" * 100_000, "no known format"),
        ("a.xml", "<a>" * 50_000 + "</a>" * 50_000, "no tracks of points"),
        ("a.xml", CVAT_POINT.format("9" * 400, "1,2"), "frame"),
        ("a.xml", CVAT_POINT.format(0, "inf,2"), "not a number"),
        ("a.csv", "frame,x,y,frame_width,frame_height\n0,5,5,0,0\n", "must be above 0"),
        ("a.csv", "track,frame_idx,a.x,a.y\nt,0,1,2\nTotal,0,1,2\n", "row 3.*summary"),
        ("a.csv", "frame,x,y,w,h\n0,50,50,4,4\n", "corner or the centre"),
        ("a.csv", "frame,x1,y1,x2,y2\n0,50,50,4,4\n", "ends the box before"),
        ("a.csv", "frame,x1,y1,x2,y2\n0,50,50,,60\n", "part of a box"),
        ("a.csv", "track,frame_idx,a.x,a.y\n,first,1,2\n", "row 2.*not a number"),
    ],
    ids=lambda value: value[:30],
)
def test_malformed_file_raises_input_error(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_tip_file(tmp_path / name)


@pytest.mark.parametrize(("ratio", "displayed_width"), [("1", 64), ("3/2", 96)])
def test_path_length_is_measured_on_the_displayed_frame(tmp_path, ratio, displayed_width):
    source = ["-f", "lavfi", "-i", "testsrc=size=64x48:rate=1:duration=3"]
    subprocess.run(["ffmpeg", "-v", "error", *source, "-vf", f"setsar={ratio}", tmp_path / "a.mp4"], check=True)
    (tmp_path / "tips.csv").write_text("video,time,x,y\na,0,8,4\na,1,8,28\na,2,40,28\n")
    measures = compute_kinematics(load_cohort_tips(Cohort.open(tmp_path))["a"], (0, 3), 1, [])
    assert measures["path length"] == pytest.approx(24 / displayed_width + 0.5)


@pytest.mark.parametrize(
    ("case", "width"),
    [("zero-tips", None), ("dlc-crop", None), ("sleap", None), ("tip-boxes", None), ("anamorphic-tips", 128)],
)
def test_user_files_match_expected_positions(data, case, width):
    cohort = Cohort.open(data / "user-files" / case / "cohort")
    [(video, keypoints)] = load_cohort_tips(cohort).items()
    width = width or next(cohort.sources[video].read(np.zeros(1))).shape[1]
    actual = keypoints.assign(x=keypoints.x * width, y=keypoints.y * width / keypoints.aspect)
    actual, expected = (
        table.dropna(subset="x").sort_values(["tip", "time"])
        for table in (actual, pd.read_csv(data / "user-files" / case / "expected.csv"))
    )
    assert actual.tip.tolist() == expected.tip.tolist()
    np.testing.assert_allclose(actual[["time", "x", "y"]], expected[["time", "x", "y"]], atol=2e-3)
