"""Video in DICOM files."""

import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pydicom
import pytest
from numbered_videos import number_of, write
from pydicom import uid

from surgnb import Cohort
from surgnb.core.errors import InputError
from surgnb.video.sources import open_source, read_frames

PATIENT_NAME = "Synthetic^Patient"


def write_dicom(path, payload, transfer_syntax=uid.MPEG4HP41, fragment_count=1, frame_time=40):
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.VideoEndoscopicImageStorage, "2.25.1"
    dataset.PatientName, dataset.FrameTime = PATIENT_NAME, frame_time
    dataset.PixelData = pydicom.encaps.encapsulate([payload], fragment_count, has_bot=fragment_count > 1)
    dataset.DataSetTrailingPadding = bytes(6)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def encode_video(directory, suffix=".mp4", **options):
    path = write(directory / f"payload{suffix}", range(100), **options)
    payload = path.read_bytes()
    path.unlink()
    return payload


@pytest.mark.parametrize("fragment_count", [1, 7])
@pytest.mark.parametrize(
    ("transfer_syntax", "suffix", "options"),
    [
        (uid.MPEG4HP41F, ".mp4", {}),
        (uid.MPEG4HP41F, ".mp4", {"muxer": {"movflags": "frag_keyframe+empty_moov"}}),
        (uid.MPEG4HP422DF, ".ts", {}),
        (uid.MPEG4HP41F, ".h264", {"options": {"g": "30"}}),
        (uid.MPEG2MPMLF, ".mpg", {"codec": "mpeg2video"}),
        (uid.MPEG2MPHLF, ".m2v", {"codec": "mpeg2video", "options": {"bf": "2"}}),
        (uid.HEVCMP51, ".mp4", {"codec": "libx265", "options": {"x265-params": "log-level=none"}}),
    ],
)
def test_dicom_video_is_read(transfer_syntax, suffix, options, fragment_count, tmp_path):
    payload = encode_video(tmp_path, suffix, **options)
    path = write_dicom(tmp_path / "case.dcm", payload, transfer_syntax, fragment_count)
    assert open_source(path).timeline_summary == (4, 25, 25)
    assert [number_of(frame) for _, frame in read_frames(path)] == [0, 25, 50, 75]
    assert [number_of(frame) for _, frame in read_frames(path, 25)] == list(range(100))


def test_pixel_data_is_not_loaded_into_memory(tmp_path):
    free_box = (20_000_000).to_bytes(4) + b"free" + bytes(20_000_000 - 8)
    path = write_dicom(tmp_path / "case.dcm", encode_video(tmp_path) + free_box)
    tracemalloc.start()
    try:
        assert len(list(read_frames(path))) == 4
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_archive_with_stills_and_files_without_suffix(surgnb, tmp_path):
    payload = encode_video(tmp_path)
    for name in "a.DCM", "IM0001", "1.2.840.77":
        write_dicom(tmp_path / "videos" / name, payload)
    for name in "still.dcm", "IM0002":
        write_dicom(tmp_path / "videos" / name, b"not a video!", uid.JPEGBaseline8Bit)
    (tmp_path / "videos" / "README").write_text("notes")
    (tmp_path / "phases.csv").write_text("video,phase,start,end\na,Cut,0,4\nIM0001,Cut,0,4\n1.2.840.77,Cut,0,4\n")
    outcome = surgnb("check", tmp_path, "--parts", "none")
    assert outcome.status == 0 and "still.dcm" in outcome.err and "DICOM" in outcome.err
    assert set(Cohort.open(tmp_path, parts="none").sources) == {"a", "IM0001", "1.2.840.77"}


def test_non_video_dicom_is_named_as_such(surgnb, tmp_path):
    path = write_dicom(tmp_path / "videos" / "still.dcm", b"not a video!", uid.JPEGBaseline8Bit)
    with pytest.raises(InputError, match=r"is a DICOM file with no .* video: its transfer syntax is JPEG Baseline"):
        read_frames(path)
    outcome = surgnb("check", tmp_path)
    assert outcome.status == 2 and "DICOM files that contain no" in outcome.err


def test_truncated_dicom_is_an_input_error_without_metadata(tmp_path):
    path = write_dicom(tmp_path / "case.dcm", encode_video(tmp_path, ".m2v", codec="mpeg2video"), uid.MPEG2MPML)
    content = path.read_bytes()
    for size in [*range(132, 420, 7), len(content) // 2, len(content) - 40]:
        path.write_bytes(content[:size])
        with pytest.raises(InputError) as raised:
            read_frames(path)
        assert PATIENT_NAME not in str(raised.value)
    assert raised.value.code == "damaged_recording"


def test_clips_of_dicom_contain_no_patient_metadata(surgnb, tmp_path):
    write_dicom(tmp_path / "cohort" / "videos" / "a.dcm", encode_video(tmp_path))
    (tmp_path / "cohort" / "phases.csv").write_text("video,phase,start,end\na,Open,0,1\na,Cut,1,3\na,Close,3,4\n")
    outcome = surgnb("phase", "clips", tmp_path / "cohort", "--out", tmp_path / "clips", "--phase", "Cut")
    assert outcome.status == 0, outcome.err
    (clip,) = (tmp_path / "clips").glob("*.mp4")
    assert [number_of(frame) for _, frame in read_frames(clip)] == [25, 50]
    assert not any(PATIENT_NAME.encode() in path.read_bytes() for path in (tmp_path / "clips").iterdir())


def test_dicom_user_file(data, tmp_path):
    directory = data / "user-files" / "dicom"
    cohort = Cohort.open(shutil.copytree(directory / "cohort", tmp_path / "cohort"))
    source = cohort.sources["endo1"]
    assert source.timeline_summary.duration == pd.read_csv(directory / "expected.csv").end.max()
    assert np.stack(list(source.read(source.get_sample_times()))).shape == (12, 48, 64, 3)
