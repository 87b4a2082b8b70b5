"""Intervals and tests against published values, and against their definitions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from surgnb.learn.statistics import (
    compute_delong_interval,
    compute_placement_values,
    compute_standard_error,
    compute_wilson_interval,
    run_delong_test,
)

# Every distinct row of Wan's thesis (2022), tables 4-III to 4-VII: successes, trials, estimate, low, high.
THESIS_INTERVALS = [
    (0, 3, 0.0, 0.0, 0.56),
    (1, 3, 0.33, 0.06, 0.79),
    (2, 5, 0.4, 0.12, 0.77),
    (3, 5, 0.6, 0.23, 0.88),
    (5, 5, 1.0, 0.57, 1.0),
    (18, 28, 0.64, 0.46, 0.79),
    (20, 28, 0.71, 0.53, 0.85),
    (22, 28, 0.79, 0.6, 0.9),
    (23, 28, 0.82, 0.64, 0.92),
    (24, 28, 0.86, 0.69, 0.94),
    (27, 28, 0.96, 0.82, 0.99),
    (19, 31, 0.61, 0.44, 0.76),
    (20, 31, 0.65, 0.47, 0.79),
    (22, 31, 0.71, 0.53, 0.84),
    (24, 31, 0.77, 0.6, 0.89),
    (27, 31, 0.87, 0.71, 0.95),
    (28, 31, 0.9, 0.75, 0.97),
    (3, 46, 0.07, 0.02, 0.18),
    (4, 46, 0.09, 0.03, 0.2),
    (16, 46, 0.35, 0.23, 0.49),
    (19, 46, 0.41, 0.28, 0.56),
    (33, 48, 0.69, 0.55, 0.8),
    (34, 48, 0.71, 0.57, 0.82),
    (35, 48, 0.73, 0.59, 0.83),
    (36, 48, 0.75, 0.61, 0.85),
    (38, 48, 0.79, 0.66, 0.88),
    (39, 48, 0.81, 0.68, 0.9),
    (40, 48, 0.83, 0.7, 0.91),
    (7, 51, 0.14, 0.07, 0.26),
    (8, 51, 0.16, 0.08, 0.28),
    (19, 51, 0.37, 0.25, 0.51),
    (21, 51, 0.41, 0.29, 0.55),
    (32, 51, 0.63, 0.49, 0.75),
    (34, 51, 0.67, 0.53, 0.78),
    (37, 51, 0.73, 0.59, 0.83),
    (38, 51, 0.75, 0.61, 0.84),
    (39, 51, 0.76, 0.63, 0.86),
    (40, 51, 0.78, 0.65, 0.88),
    (43, 51, 0.84, 0.72, 0.92),
    (66, 99, 0.67, 0.57, 0.75),
    (72, 99, 0.73, 0.63, 0.81),
    (78, 99, 0.79, 0.7, 0.86),
    (80, 99, 0.81, 0.72, 0.87),
]

# The 43 cases of DeLong, DeLong and Clarke-Pearson (1988).
CASES = """
3.0,5.8,10,0 3.2,6.3,5,1 3.9,6.8,3,1 2.8,4.8,6,0 3.2,5.8,3,1 0.9,4.0,5,0 2.5,5.7,8,0 1.6,5.6,5,1 3.8,5.7,5,1
3.7,6.7,6,1 3.2,5.4,4,1 3.8,6.6,6,1 4.1,6.6,5,1 3.6,5.7,5,1 4.3,7.0,4,1 3.6,6.7,4,0 2.3,4.4,6,1 4.2,7.6,4,0
4.0,6.6,6,0 3.5,5.8,6,1 3.8,6.8,7,1 3.0,4.7,8,0 4.5,7.4,5,1 3.7,7.4,5,1 3.1,6.6,6,1 4.1,8.2,6,1 4.3,7.0,5,1
4.3,6.5,4,1 3.2,5.1,5,1 2.6,4.7,6,1 3.3,6.8,6,0 1.7,4.0,7,0 3.7,6.1,5,1 3.3,6.3,7,1 4.2,7.7,6,1 3.5,6.2,5,1
2.9,5.7,9,0 2.1,4.8,7,1 2.8,6.2,8,0 4.0,7.0,7,1 3.3,5.7,6,1 3.7,6.9,5,1 3.6,6.6,5,1
"""
ALBUMIN, PROTEIN, TOTAL, TRUTH = np.array([case.split(",") for case in CASES.split()], dtype=float).T


@pytest.mark.parametrize("row", THESIS_INTERVALS)
def test_wilson_intervals_match_the_thesis(row):
    assert compute_wilson_interval(*row[:2]) == pytest.approx(row[2:], abs=0.005)


@pytest.mark.parametrize(
    ("scores", "auc", "error", "low", "high", "p"),
    [
        (ALBUMIN, 0.7366, 0.0927, 0.5549, 0.9182, 0.9102),
        (PROTEIN, 0.6478, 0.1000, 0.4518, 0.8439, 0.4561),
        (10 - TOTAL, 0.7258, 0.1028, 0.5243, 0.9273, 1),
    ],
)
def test_delong_matches_the_published_example(scores, auc, error, low, high, p):
    assert compute_delong_interval(TRUTH, scores) == pytest.approx((auc, low, high), abs=5e-5)
    assert compute_standard_error(*compute_placement_values(TRUTH, scores)) == pytest.approx(error, abs=5e-5)
    assert run_delong_test(TRUTH, scores, 10 - TOTAL) == pytest.approx(p, abs=5e-5)


@given(*[st.lists(st.integers(0, 5), min_size=2, max_size=12)] * 2)
def test_placements_count_pairs_with_ties_as_half(positives, negatives):
    truth, scores = [1] * len(positives) + [0] * len(negatives), positives + negatives
    wins = (1 + np.sign(np.subtract.outer(positives, negatives))) / 2
    assert np.concatenate(compute_placement_values(truth, scores)) == pytest.approx(
        [*wins.mean(axis=1), *wins.mean(axis=0)]
    )
    auc = compute_delong_interval(truth, scores)
    assert auc.value == pytest.approx(roc_auc_score(truth, scores))
    assert 0 <= auc.low <= auc.value <= auc.high <= 1


def test_too_few_cases_give_nan():
    assert str(compute_wilson_interval(0, 0)) == str(compute_delong_interval([0, 0], [1, 2])) == "n/a"
    assert str(compute_delong_interval([1, 0, 0], [3, 1, 2])) == "1.00"
    assert np.isnan(run_delong_test([1, 0, 0], [3, 1, 2], [1, 2, 3]))
