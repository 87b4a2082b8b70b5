"""Simulate the coverage of every 95% interval outside the department report, and the rate of false verdicts.

    python benchmarks/interval_coverage.py [--repeats 1000] [--seed 0] [SCENARIO_PREFIX ...]

Each scenario draws synthetic studies and passes them to the functions that the commands call. Coverage is the percentage
of the intervals given that contain the true value; "-" means that nearly all were withheld. The exit status is 1 if any
coverage is below 90%.
"""

import argparse
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import product

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import special, stats

from surgnb.cohort.labels.ratings import Outcome
from surgnb.learn.statistics import Estimate, compute_delong_interval
from surgnb.phase.comparison import compute_paired_differences
from surgnb.phase.evaluation import Evaluation, compute_score_intervals
from surgnb.phase.metrics import VideoScore
from surgnb.phase.opera_plus.hmm import estimate_accuracy
from surgnb.skill.evaluation.baselines import DURATION_BASELINE, SITE_BASELINE
from surgnb.skill.evaluation.metrics import RATER_ROW, SkillScores, compute_rater_metrics
from surgnb.skill.evaluation.significance import compute_prediction_margin

CLUSTER_COUNTS = 2, 3, 5, 6, 20  # 6 is the smallest count at which no interval is withheld for its size
POPULATION_SIZE = 400_000
MIN_COVERAGE = 90
INTRACLASS_CORRELATION = 0.6
VIDEOS_PER_SURGEON = {"independent": [1], "clustered": [4], "unequal clusters": [12, 1, 2, 5, 1]}
GRADED = Outcome("total", ())

Sampler = Callable[[Generator, int], np.ndarray]
Trial = dict[str, tuple[Estimate, float]]  # each interval of one study, and the value that it should contain
Scenario = Callable[[Generator, np.ndarray], Trial]  # takes the surgeon of each video

ERRORS: dict[str, Sampler] = {  # each has mean 0
    "normal": lambda rng, size: rng.normal(size=size),
    "heavy-tailed": lambda rng, size: rng.standard_t(5, size),
    "skewed": lambda rng, size: rng.lognormal(0, 0.5, size) - np.exp(0.125),
}
ACCURACIES: dict[str, Callable[[np.ndarray], np.ndarray]] = {  # quantile functions
    "typical": partial(special.betaincinv, 7, 1.2),
    "near 100%": partial(special.betaincinv, 10, 0.3),
    "1 in 10 fails": lambda q: np.where(q < 0.1, 0.2 + 4 * q, 0.9 + 0.1 * q),
    "1 in 4 is 0": lambda q: np.where(q < 0.25, 0, 0.8 + 0.2 * q),
}


def sample_correlated(rng: Generator, surgeons: np.ndarray, sample: Sampler = ERRORS["normal"]) -> np.ndarray:
    """Return a value for each video: the sum of a surgeon's effect and the video's own."""
    surgeon_effects = sample(rng, surgeons.max() + 1)[surgeons]
    return INTRACLASS_CORRELATION**0.5 * surgeon_effects + (1 - INTRACLASS_CORRELATION) ** 0.5 * sample(
        rng, len(surgeons)
    )


def create_truth(rng: Generator, surgeons: np.ndarray, values: np.ndarray) -> pd.DataFrame:
    """Return a truth table with `values`, in which each surgeon works at one of two sites."""
    sites = rng.choice(["A", "B"], surgeons.max() + 1)[surgeons]
    return pd.DataFrame({"value": values * 1.0, "rating": np.nan, "surgeon": surgeons.astype(str), "site": sites})


def sample_classes(rng: Generator, surgeons: np.ndarray, auc: float, prevalence: float, flip_rate: float) -> tuple:
    """Return each video's class and probability. A fraction `flip_rate` of surgeons is scored as the other class."""
    count = surgeons.max() + 1
    is_expert = rng.permutation(np.arange(count) < max(1, round(prevalence * count)))[surgeons]
    looks_expert = is_expert ^ (rng.random(count) < flip_rate)[surgeons]
    return is_expert, special.expit(
        2**0.5 * special.ndtri(auc) * (looks_expert - 0.5) + sample_correlated(rng, surgeons)
    )


@cache
def compute_true_class_metrics(*parameters: float) -> dict[str, float]:
    """Return the metrics of a very large population. The two classes have the same error rate."""
    is_expert, scores = sample_classes(np.random.default_rng(0), np.arange(POPULATION_SIZE), *parameters)
    accuracy, auc = np.mean((scores >= 0.5) == is_expert), compute_delong_interval(is_expert, scores).value
    return dict.fromkeys(["accuracy", "sensitivity", "specificity"], accuracy) | {"auc": auc, "within_sites": auc}


def simulate_classifier(parameters: tuple[float, ...], rng: Generator, surgeons: np.ndarray) -> Trial:
    is_expert, scores = sample_classes(rng, surgeons, *parameters)
    table = pd.DataFrame({"model": scores, SITE_BASELINE: 0.5})
    estimates = SkillScores(create_truth(rng, surgeons, is_expert), table).compute_metrics("model")
    return {
        f"skill {name}": (estimates[name], value) for name, value in compute_true_class_metrics(*parameters).items()
    }


def sample_graded(rng: Generator, surgeons: np.ndarray, errors: str, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each video's true value and score."""
    values = sample_correlated(rng, surgeons)
    return values, values + scale * sample_correlated(rng, surgeons, ERRORS[errors])


@cache
def compute_true_graded_metrics(errors: str, scale: float) -> dict[str, float]:
    values, scores = sample_graded(np.random.default_rng(0), np.arange(POPULATION_SIZE), errors, scale)
    return {
        "mae": np.abs(scores - values).mean(),
        "rmse": np.mean((scores - values) ** 2) ** 0.5,
        "spearman": stats.spearmanr(values, scores)[0],
        "in_order_within_sites": (1 + stats.kendalltau(values, scores)[0]) / 2,
    }


def simulate_graded(errors: str, scale: float, rng: Generator, surgeons: np.ndarray) -> Trial:
    values, scores = sample_graded(rng, surgeons, errors, scale)
    truth, true_metrics = create_truth(rng, surgeons, values), compute_true_graded_metrics(errors, scale)
    estimates = SkillScores(truth, pd.DataFrame({"model": scores, SITE_BASELINE: 0}), outcome=GRADED).compute_metrics(
        "model"
    )
    margin = compute_prediction_margin(pd.Series(scores - values), truth.surgeon) or np.nan
    new_error = scale * sample_correlated(rng, np.arange(1), ERRORS[errors])[0]
    trial = {f"skill {name}": (estimates[name], value) for name, value in true_metrics.items()}
    return trial | {"skill prediction": (Estimate(0, -margin, margin), new_error)}


def simulate_raters(rng: Generator, surgeons: np.ndarray) -> Trial:
    values = 2 * sample_correlated(rng, surgeons)
    first, second = (values + sample_correlated(rng, surgeons) for _ in range(2))
    opinions = pd.DataFrame({"score": [*first, *second], "value": [*second, *first]}, [*range(len(values))] * 2)
    scores = SkillScores(create_truth(rng, surgeons, values), pd.DataFrame(), outcome=GRADED, raters=opinions)
    true_metrics = {"mae": 2 / np.pi**0.5, "rmse": 2**0.5, "spearman": 6 / np.pi * np.arcsin(0.8 / 2)}
    estimates = compute_rater_metrics(scores)[RATER_ROW]
    return {f"rater {name}": (estimates[name], value) for name, value in true_metrics.items()}


def simulate_verdict(graded: bool, rng: Generator, surgeons: np.ndarray) -> Trial:
    """Score a model that is exactly as good as its baseline. A verdict that it is better counts as a miss."""
    values = sample_correlated(rng, surgeons) if graded else surgeons % 2 * 2.0
    table = pd.DataFrame({name: values + sample_correlated(rng, surgeons) for name in ("model", DURATION_BASELINE)})
    truth = create_truth(rng, surgeons, values if graded else values / 2)
    scores = SkillScores(truth, table, outcome=GRADED) if graded else SkillScores(truth, table)
    return {"no false verdict": (Estimate(0, 0, 0.5), float("model beats" in scores.describe_significance("model")))}


def simulate_phase_scores(distribution: str, rng: Generator, surgeons: np.ndarray) -> Trial:
    get_quantiles = ACCURACIES[distribution]
    accuracies = 100 * get_quantiles(special.ndtr(sample_correlated(rng, surgeons)))
    scores = {
        str(index): VideoScore({"accuracy": value}, pd.DataFrame({"jaccard": [value]}))
        for index, value in enumerate(accuracies)
    }
    result = Evaluation(
        "strict",
        ["phase"],
        scores,
        {},
        np.zeros(0),
        None,
        {},
        {},
        surgeons=dict(zip(scores, map(str, surgeons), strict=True)),
    )
    true_mean = 100 * get_quantiles(np.linspace(0, 1, 1001)[:-1] + 0.0005).mean()
    trial = {"phase accuracy and Jaccard": (compute_score_intervals(result)["accuracy"], true_mean)}
    # The expected accuracy is for one more operation by the same surgeons.
    *held_out, new = get_quantiles(special.ndtr(sample_correlated(rng, np.append(surgeons, rng.choice(surgeons)))))
    if len(surgeons) == surgeons.max() + 1:
        new = get_quantiles(rng.random(1))[0]  # these videos are independent
    expected = estimate_accuracy(held_out)
    limits = np.array([expected["low"], expected["high"]], float)
    return trial | {"phase expected accuracy": (Estimate(expected["accuracy"], *limits), 100 * new)}


def simulate_difference(errors: str, seed_count: int, seed_sd: float, rng: Generator, surgeons: np.ndarray) -> Trial:
    """Compare two models with the same mean accuracy, whose difference varies by video, by seed and by both."""
    noise = 0.5 * rng.normal(size=(seed_count, len(surgeons)))
    gaps = sample_correlated(rng, surgeons, ERRORS[errors]) + seed_sd * rng.normal(size=(seed_count, 1)) + noise
    index = pd.MultiIndex.from_product(
        [["a", "b"], range(seed_count), range(len(surgeons))], names=["model", "seed", "video"]
    )
    by_video = pd.DataFrame({"accuracy": np.append(gaps, 0 * gaps), "jaccard": 0}, index).reset_index()
    row = compute_paired_differences(by_video, [("a", "b")], pd.Series(surgeons.astype(str))).iloc[0]
    return {"phase difference": (Estimate(row.difference, row.low, row.high), 0)}


SCENARIOS: dict[str, Scenario] = {
    "classes: chance": partial(simulate_classifier, (0.5, 0.5, 0)),
    "classes: AUC 0.8": partial(simulate_classifier, (0.8, 0.5, 0)),
    "classes: AUC 0.99": partial(simulate_classifier, (0.99, 0.5, 0)),
    "classes: AUC 0.9, 1 in 5 expert": partial(simulate_classifier, (0.9, 0.2, 0)),
    "classes: perfect but for 1 surgeon in 10": partial(simulate_classifier, (1 - 1e-9, 0.5, 0.1)),
    **{f"graded: {errors} errors": partial(simulate_graded, errors, 1) for errors in ERRORS},
    "graded: near-perfect": partial(simulate_graded, "normal", 0.2),
    "raters: two": simulate_raters,
    "verdict: classes": partial(simulate_verdict, False),
    "verdict: graded": partial(simulate_verdict, True),
    **{f"phase: {name}": partial(simulate_phase_scores, name) for name in ACCURACIES},
    "difference: 2 seeds that dominate": partial(simulate_difference, "normal", 2, 2),
    "difference: 3 seeds": partial(simulate_difference, "heavy-tailed", 3, 0.3),
    "difference: 5 seeds, skewed": partial(simulate_difference, "skewed", 5, 0),
}


def measure_coverage(
    scenarios: Iterable[str], repeats: int, seed: int = 0, cluster_counts: Iterable[int] = CLUSTER_COUNTS,
    layouts: Iterable[str] = VIDEOS_PER_SURGEON,
) -> pd.DataFrame:  # fmt: skip
    """Return the percentage of intervals `given`, their `coverage` and median `width`, by interval, scenario, layout and count."""
    rows = []
    for scenario, layout, count in product(scenarios, layouts, cluster_counts):
        rng = np.random.default_rng([seed, count, *f"{scenario} {layout}".encode()])
        surgeons = np.repeat(np.arange(count), np.resize(VIDEOS_PER_SURGEON[layout], count))
        trials = [SCENARIOS[scenario](rng, surgeons) for _ in range(repeats)]
        for interval in trials[0]:
            _, low, high, truth = np.array([[*trial[interval][0], trial[interval][1]] for trial in trials], float).T
            is_given = ~np.isnan(low)
            is_covered = ((low <= truth) & (truth <= high) & (low < high))[is_given]
            results = (
                (100 * is_covered.mean(), np.median((high - low)[is_given]))
                if is_given.mean() >= 0.1
                else (np.nan, np.nan)
            )
            rows.append((interval, scenario, layout, count, 100 * is_given.mean(), *results))
    return pd.DataFrame(rows, columns=["interval", "scenario", "layout", "count", "given", "coverage", "width"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefixes", nargs="*", default=[""], help="run only the scenarios whose names start so")
    parser.add_argument("--repeats", type=int, default=1000, help="studies for each scenario, layout and count")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    scenarios = [name for name in SCENARIOS if name.startswith(tuple(arguments.prefixes))]
    results = measure_coverage(scenarios, arguments.repeats, arguments.seed)
    coverage = results.set_index(["interval", "scenario", "layout", "count"]).coverage.unstack()
    summary = coverage.groupby("interval").min()
    summary["given at 20"] = results[results["count"] == 20].groupby("interval").given.min()
    for title, table in {"Coverage (%) by number of surgeons": coverage, "The minimum over scenarios": summary}.items():
        print(f"{title}\n{table.to_string(float_format='%.1f', na_rep='-')}\n")
    sys.exit(int(results.coverage.min() < MIN_COVERAGE))


if __name__ == "__main__":
    main()
