"""Dates in a table of videos are read correctly, or rejected where ambiguous."""

from datetime import date

import pandas as pd
import pytest

from surgnb.cohort.discovery import metadata
from surgnb.core.errors import InputError


def read_dates(directory, texts):
    videos = [f"v{index}" for index in range(len(texts))]
    pd.DataFrame({"video": videos, "date": texts}).to_csv(directory / "videos.csv", index=False)
    return metadata.read_video_metadata([directory / "videos.csv"], videos).date.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "2026-01-15", "2026/1/15", "2026.01.15", "20260115", "15.1.2026", "15. 1. 2026", "15/01/2026", "01/15/2026",
        "1/15/26", "01.15.2026", "15-Jan-26", "15 January 2026", "15JAN2026", "Jan 15, 2026", "2026-Jan-15",
        "Thursday, January 15th, 2026", "15th of Jan. 2026", "2026年1月15日", "2026-01-15 00:00:00", "1/15/2026 12:00 AM",
    ],
)  # fmt: skip
def test_unambiguous_date_formats(tmp_path, text):
    assert read_dates(tmp_path, [text]) == ["2026-01-15"]


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        (" 2:30 PM", "14:30"), (" 2:30:59\u202fpm", "14:30"), (", 2 p.m.", "14:00"), (" 12:10 AM", "00:10"),
        (" 12:10 PM", "12:10"), (" 14h30", "14:30"), ("T14:30:00.5+01:00", "14:30"), (" 14:30 UTC", "14:30"),
    ],
)  # fmt: skip
def test_time_of_day_formats(tmp_path, suffix, expected):
    assert read_dates(tmp_path, [f"1/15/2026{suffix}"]) == [f"2026-01-15 {expected}"]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["3/4/98", "25/4/98"], "1998-04-03"),
        (["3/4/98", "4/25/98"], "1998-03-04"),
        (["04/02/26", "4/25/26"], "2026-04-02"),
        (["04/02/26", "25/02/2026"], "2026-02-04"),
        (["04/02/26", "15/02/26", "21/03/26"], "2026-02-04"),
        (["02-01-15", "98-01-15"], "2002-01-15"),
        (["3.4.2026", "4.25.2026"], "2026-03-04"),
        (["3.4.2026", "NA", ""], "2026-04-03"),
    ],
)
def test_field_order_is_inferred_from_the_column(tmp_path, texts, expected):
    assert read_dates(tmp_path, texts)[0] == expected


@pytest.mark.parametrize(
    "texts",
    [
        ["26-01-15"],
        ["26-01-15", "26-01-22", "26-02-05"],
        ["26.01.15"],
        ["3/4/98"],
        ["04/02/26"],
        ["03/04/2026", "15.1.2026"],
        ["03/04/2026", "2026/03/25"],
        ["03/04/2026", "25/03/2026", "03/25/2026"],
    ],
)
def test_ambiguous_dates_are_rejected(tmp_path, texts):
    with pytest.raises(InputError, match=r"row 2: .* could have") as caught:
        read_dates(tmp_path, texts)
    assert caught.value.code == "ambiguous_date"


@pytest.mark.parametrize("text", ["31/02/2026", "15/01/202", "2026-01", "2026-01-15 25:00", "46037", "Jan 15 14:30"])
def test_invalid_dates_are_rejected(tmp_path, text):
    with pytest.raises(InputError, match="is not a date"):
        read_dates(tmp_path, [text])


def test_metadata_accepts_heading_aliases_and_missing_values(tmp_path):
    (path := tmp_path / "videos.csv").write_text("Case,Operator,Centre,Date of procedure\na,Ames,N/A,25/4/98\n")
    row = metadata.read_video_metadata([path], ["a"]).loc["a"]
    assert row.to_dict() == {"surgeon": "Ames", "site": "", "date": "1998-04-25"}


def test_future_date_is_rejected(tmp_path):
    future = f"{date.today().year + 35}-03-04"
    with pytest.raises(InputError, match=f"row 3: date '{future}' is in the future") as caught:
        read_dates(tmp_path, [str(date.today()), future])
    assert caught.value.code == "future_date"
    with pytest.raises(InputError, match="is in the future"):
        metadata.normalize_date(future)


def test_single_dotted_date_is_ambiguous_outside_a_column(tmp_path):
    with pytest.raises(InputError, match="2026-03-04 or 2026-04-03"):
        metadata.normalize_date("3.4.2026")
    assert metadata.normalize_date("15.1.2026") == "2026-01-15"
    assert read_dates(tmp_path, ["3.4.2026"]) == ["2026-04-03"]


def test_normalize_date_lists_the_candidates_of_an_ambiguous_date():
    assert metadata.normalize_date(" 25/4/98 ") == "1998-04-25"
    with pytest.raises(InputError, match="2004-02-26 or 2026-02-04 or 2026-04-02"):
        metadata.normalize_date("04/02/26")
