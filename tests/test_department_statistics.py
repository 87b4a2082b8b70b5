"""The trends, unusual operations and bars of `phase report`."""

import importlib
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from surgnb.phase.department import write_report


def render_report(directory, seconds, surgeons="Ames"):
    """Return the parsed index page of a cohort whose phases last `seconds`, with an operation a day."""
    (cohort := directory / "cohort").mkdir(exist_ok=True)
    seconds = pd.DataFrame(seconds).rename(index="v{:03}".format).rename_axis(index="video", columns="phase")
    ends = seconds.cumsum(axis=1)
    phases = pd.DataFrame({"start": (ends - seconds).stack(), "end": ends.stack()})
    phases[phases.end > phases.start].to_csv(cohort / "phases.csv")
    details = {"surgeon": surgeons, "date": pd.date_range("2025-01-01", periods=len(seconds))}
    pd.DataFrame(details, seconds.index).to_csv(cohort / "videos.csv")
    write_report(cohort, directory / "report")
    return read_page(directory / "report/index.html")


def read_page(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("department_statistics")


def test_borderline_trend_is_reported_alone_but_not_among_six_surgeons(tmp_path):
    borderline = 3000 + 60 * np.array([8, 9, 5, 7, 2, 6, 1, 4, 0, 3])  # 10 of 45 pairs increase: p = 0.03
    steady = 3000 + 60 * np.array([4, 9, 0, 7, 2, 6, 1, 8, 3, 5])
    assert "Getting quicker" in render_report(tmp_path, {"Cut": borderline}).text
    seconds = {"Cut": np.concatenate([borderline, *[steady] * 5])}
    assert render_report(tmp_path, seconds, np.repeat(list("ABCDEF"), 10)).text.count("No clear trend") == 6


def test_surgeons_with_few_operations_do_not_reduce_power(tmp_path):
    seconds = {"Cut": [*[3000, 3100, 2900, 3200, 2800] * 20, 3600, 3300, 3100, 2700, 2600, 2000]}
    page = render_report(tmp_path, seconds, [*np.repeat(np.arange(20), 5), *["Trainee"] * 6])
    assert page.text.count("Getting quicker") == 1
    assert page.text.count("No clear trend: −50 s (too few operations for an interval)") == 20


@pytest.mark.parametrize("surgeon_count", [3, 8])
def test_trend_false_positive_rate_on_shuffled_durations(simulation, surgeon_count):
    seconds = pd.DataFrame(np.random.default_rng(0).lognormal(7, 0.5, (60, 1)).round())
    assert simulation.simulate_shuffles(seconds, surgeon_count, 100)["anyone quicker or slower"] <= 10


@pytest.mark.parametrize("surgeon_count", [1, 2, 5])
@pytest.mark.parametrize("size", [2, 3, 5, 20, 70])
def test_trend_intervals_cover_or_are_withheld(simulation, surgeon_count, size):
    result = simulation.simulate_coverage(surgeon_count, size, 0.5, 150)
    assert result["printed"] == (0 if size < 5 or (size, surgeon_count) == (5, 5) else 100)
    assert not result["coverage"] < 90


def test_real_trend_is_detected_among_five_surgeons(simulation):
    assert simulation.simulate_power(5, 20, 100) >= 60


def test_unusual_operations_are_ranked_and_include_a_long_variable_phase(tmp_path):
    minutes = {
        "Dissect": [5, 7, 8, 10, 13, 13, 17, 20, 24, 73, 12],
        "Remove": [20] * 11,
        "Bag": [1, 4, 1, 1, 1, 1, 1, 1, 1, 1, 1],
        "Clip": [6, 6, 6, 6, 0, 6, 6, 6, 6, 6, 6],
    }
    cases = render_report(tmp_path, 60 * pd.DataFrame(minutes)).select(".case")
    assert [case.a.text for case in cases] == ["v009", "v004", "v001"]
    assert "Dissect was long: 1:13:00, against a median of 0:13:00." in cases[0].text


@pytest.mark.filterwarnings("ignore::surgnb.core.errors.InputWarning")
def test_longest_real_dissection_is_among_the_first_unusual_operations(data, tmp_path):
    write_report(data / "cholec80-tools", tmp_path / "report")
    cases = read_page(tmp_path / "report/index.html").select(".case")
    assert "CalotTriangleDissection was long: 1:13:" in cases[0].text + cases[1].text and len(cases) <= 12


def test_bar_lengths_are_proportional_to_the_times_beside_them(tmp_path):
    seconds = {"Open": [100, 100, 100, 200, 200, 200], "Cut": [300] * 6, "Repair": [0, 0, 900, 0, 0, 0]}
    lines = render_report(tmp_path, seconds, list("AAABBB")).select("summary.line")[:2]
    widths = [sum(map(float, re.findall(r"width: ([\d.]+)%", str(line)))) for line in lines]
    assert [line.b.text for line in lines] == ["0:06:40", "0:08:20"]
    assert widths == pytest.approx([80, 100], abs=0.05)
