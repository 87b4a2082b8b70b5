"""Simulate the learning curves of `phase report`: false verdicts, interval coverage and power.

python benchmarks/department_statistics.py [--short]

Durations are synthetic, except in the shuffled study, which also uses `cholec80-tools` where it is present.
"""

from itertools import product

import numpy as np
import pandas as pd
from common import DATA, SHORT, show

from surgnb.phase.analytics.durations import build_duration_table, estimate_trends
from surgnb.phase.analytics.operations import read_operations
from surgnb.phase.department import fit_learning_curves

SIZES = (2, 3, 5, 20)


def sample_durations(rng: np.random.Generator, size: int, decrease: float, sigma: float) -> tuple[pd.Series, float]:
    """Return log-normal durations whose median falls linearly from an hour by the fraction `decrease`, and its slope."""
    medians = np.linspace(3600, 3600 * (1 - decrease), size)
    return pd.Series((medians * rng.lognormal(0, sigma, size)).round()), medians[1] - medians[0]


def simulate_shuffles(seconds: pd.DataFrame, surgeon_count: int, trials: int, seed: int = 0) -> dict[str, float]:
    """Return the percentages of reports with a false trend, when the operations in `seconds` are shuffled."""
    rng, verdicts, intervals = np.random.default_rng(seed), [], []
    for _ in range(trials):
        surgeons = rng.integers(surgeon_count, size=len(seconds)).astype(str)
        rows = pd.DataFrame({"surgeon": surgeons, "date": "2026-01-01"}, rng.permutation(seconds.index))
        curves = fit_learning_curves(rows, seconds)
        verdicts.append(any(curve["trend"].low * curve["trend"].high > 0 for curve in curves))
        trends = [trend for curve in curves for trend in curve["trends"].values()]
        intervals.append(any(trend.low * trend.high > 0 for trend in trends))
    return {
        "anyone quicker or slower": 100 * np.mean(verdicts),
        "any phase interval excludes 0": 100 * np.mean(intervals),
    }


def simulate_coverage(surgeon_count: int, size: int, decrease: float, trials: int, seed: int = 0) -> dict[str, float]:
    """Return the percentages of intervals that are printed, and of those that contain the true slope."""
    rng, covered = np.random.default_rng(seed), []
    for _ in range(trials):
        samples = [sample_durations(rng, size, decrease, 0.45) for _ in range(surgeon_count)]
        trends = estimate_trends({index: seconds for index, (seconds, _) in enumerate(samples)}).values()
        covered += [trend.low <= samples[0][1] <= trend.high for trend in trends if not np.isnan(trend.low)]
    return {"printed": 100 * len(covered) / trials / surgeon_count, "coverage": 100 * np.mean(covered or [np.nan])}


def simulate_power(surgeon_count: int, size: int, trials: int, seed: int = 0) -> float:
    """Return the percentage of reports that detect the one surgeon whose median halves, with 25% noise."""
    rng, detected = np.random.default_rng(seed), []
    for _ in range(trials):
        series = {index: sample_durations(rng, size, 0 if index else 0.5, 0.25)[0] for index in range(surgeon_count)}
        detected.append(estimate_trends(series)[0].high < 0)
    return 100 * float(np.mean(detected))


def main() -> None:
    """Print the three tables."""
    trials = 10 if SHORT else 1000
    tables = {"synthetic": pd.DataFrame(np.random.default_rng(0).lognormal(6, 0.6, (100, 3)).round())}
    if (DATA / "cholec80-tools").is_dir():
        operations = read_operations(DATA / "cholec80-tools")
        tables["cholec80-tools"] = build_duration_table(operations.segments, operations.phase_names).seconds.unstack()
    shuffles = [
        {"durations": name, "surgeons": count, **simulate_shuffles(tables[name], count, trials // 2)}
        for name, count in product(tables, SIZES)
    ]
    show(f"Percent of {trials // 2} shuffled reports", pd.DataFrame(shuffles), 1)
    coverage = [
        {
            "surgeons": count,
            "operations": size,
            "decrease": decrease,
            **simulate_coverage(count, size, decrease, trials),
        }
        for count, size, decrease in product((1, *SIZES), SIZES, (0, 0.5))
    ]
    show(f"Percent of intervals, in {trials} reports", pd.DataFrame(coverage), 1)
    power = [
        {"surgeons": count, "operations": size, "detected": simulate_power(count, size, trials)}
        for count, size in product((2, 5, 20), (10, 20, 40))
    ]
    show(f"Percent of {trials} reports that detect a surgeon whose time halves", pd.DataFrame(power), 1)


if __name__ == "__main__":
    main()
