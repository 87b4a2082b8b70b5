"""Seeded property tests of sampling, label round trips and metrics."""

import tempfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some
from numbered_videos import number_of, write
from sklearn.metrics import jaccard_score, precision_score, recall_score

from surgnb import InputError, read_frames
from surgnb.cohort.discovery.label_files import read_tracks
from surgnb.cohort.formats.registry import read_labels
from surgnb.cohort.labels.phases import merge_adjacent_segments, sample_phase_indices
from surgnb.cohort.tables import parse_numbers
from surgnb.core.errors import ErrorList
from surgnb.core.files import write_table
from surgnb.phase.metrics import compute_edit_score, run_length_encode, score_video

fast = settings(max_examples=30, derandomize=True, deadline=None, database=None)
RATES = some.sampled_from([Fraction(1), Fraction(1, 3), Fraction(2), Fraction(59, 8)])
PAIRS = some.lists(
    some.tuples(some.integers(0, 6), some.integers(0, 6), some.integers(1, 15)), min_size=1, max_size=12
).map(lambda rows: tuple(np.repeat(np.array(rows)[:, role], np.array(rows)[:, 2]) for role in (0, 1)))


@fast
@given(
    some.lists(some.integers(1, 3), min_size=20, max_size=80), some.sampled_from([25, 60, Fraction(30000, 1001)]), RATES
)
def test_a_sample_is_the_latest_frame_at_or_before_its_time(steps, fps, rate):
    shown = [0, *np.cumsum(steps).tolist()]
    with tempfile.TemporaryDirectory() as directory:
        actual = [number_of(frame) for _, frame in read_frames(write(Path(directory) / "a.mp4", shown, fps), rate)]
    assert len(actual) >= shown[-1] / fps * rate
    assert actual == [max(n for n in shown if n / Fraction(fps) <= k / rate) for k in range(len(actual))]


@fast
@given(some.lists(some.integers(-1, 4), min_size=1, max_size=60).filter(lambda codes: max(codes) >= 0), RATES)
def test_labels_round_trip_through_a_file(codes, rate):
    names, codes = ["=1+1", 'a,"b";c', "Разрез", "007", "-"], np.array(codes)
    times = np.arange(len(codes) + 1) / float(rate)
    segments = merge_adjacent_segments(
        np.array(names, object)[codes[codes >= 0]], times[:-1][codes >= 0], times[1:][codes >= 0]
    )
    with tempfile.TemporaryDirectory() as directory:
        write_table(Path(directory) / "a.csv", segments)
        read = read_tracks([Path(directory) / "a.csv"], ErrorList())["a"][0].get_segments()
    assert sample_phase_indices(read, times[:-1], names).tolist() == codes.tolist()


@fast
@given(PAIRS)
def test_strict_scores_match_scikit_learn(pair):
    predicted, truth = pair
    present = np.unique(truth)
    table = score_video(predicted, truth, 7).phases
    options = {"labels": present, "average": None}
    reference = {
        "precision": precision_score(truth, predicted, **options, zero_division=np.nan),
        "recall": recall_score(truth, predicted, **options),
        "jaccard": jaccard_score(truth, predicted, **options),
    }
    pd.testing.assert_frame_equal(table.loc[present, list(reference)], 100 * pd.DataFrame(reference, present))
    assert table.drop(index=present).jaccard.isna().all()


@fast
@given(PAIRS, some.sampled_from(["relaxed", "relaxed-legacy"]))
def test_relaxed_accuracy_is_at_least_strict_and_ground_truth_scores_100(pair, protocol):
    predicted, truth = pair
    assert (
        score_video(predicted, truth, 7, protocol).overall["accuracy"]
        >= score_video(predicted, truth, 7).overall["accuracy"]
    )
    perfect = score_video(truth, truth, 7, protocol).overall
    assert [perfect[name] for name in ("accuracy", "jaccard", "edit", "f1_at_50")] == [100] * 4


@fast
@given(PAIRS)
def test_edit_score_matches_reference_levenshtein_distance(pair):
    first, second = (run_length_encode(labels)[0] for labels in pair)
    cost = np.add.outer(range(len(first) + 1), range(len(second) + 1))
    for i, j in np.ndindex(len(first), len(second)):
        cost[i + 1, j + 1] = min(cost[i, j + 1] + 1, cost[i + 1, j] + 1, cost[i, j] + (first[i] != second[j]))
    assert compute_edit_score(*pair) == pytest.approx(100 * (1 - cost[-1, -1] / max(len(first), len(second))))


CELLS = some.sampled_from(
    ["0", "7", "007", " 12", "+3", "-4", "1.0", "1e3", "1_0", "", " ", "NA", "Cut", "é ", "9" * 25, "True"]
)


@given(
    some.lists(some.lists(CELLS, max_size=3), max_size=5),
    some.sampled_from(",;\t"),
    some.sampled_from(["\n", "\r\n", "\r"]),
    some.booleans(),
)
@settings(fast, max_examples=200)
def test_fast_frame_parser_matches_the_general_parser(tmp_path_factory, rows, delimiter, end, cleaned):
    rows = [[str(number), *row[:1]] for number, row in enumerate(rows)] if cleaned else rows
    path, outcomes = tmp_path_factory.getbasetemp() / "dense.txt", []
    for header in "frame", '"frame"':  # a quote selects the general parser
        path.write_bytes(end.join(["A title", "", *map(delimiter.join, [[header, "phase"], *rows])]).encode())
        try:
            table = read_labels(path, "phases")
            outcomes.append(
                [table.get_text("phase").to_dict(), parse_numbers(table, "frame", whole=True).fillna(-1).to_dict()]
            )
        except InputError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]
