"""Statistics across tasks, after Agarwal et al. 2021, "Deep RL at the Edge of the Statistical Precipice".

Scores are one array of runs for each task. Statistics work on the last axis, so they take a batch of resamples too.
"""

import csv
import re
from collections.abc import Callable, Sequence

import numpy as np

from onefile_rl.scripts import BENCHMARK

Scores = Sequence[np.ndarray]
RESAMPLES = 2000
BOOTSTRAP_SEEDS = 10  # With fewer, the bootstrap interval of one mean covers far less than its 95%.

# Random and human scores, as DeepMind's dqn_zoo lists them.
with (BENCHMARK / "atari_scores.csv").open(encoding="utf-8-sig") as file:
    ATARI = {row["game"].replace("_", ""): (float(row["random"]), float(row["human"])) for row in csv.DictReader(file)}
# The games and weights of Aitchison et al. 2022, "Atari-5".
ATARI_5 = {"BattleZone": 0.3820, "DoubleDunk": 0.0679, "NameThisGame": 0.3108, "Phoenix": 0.1241, "Qbert": 0.0805}


def atari_5(scores: Sequence[float]) -> float:
    """The median human-normalised score of all 57 games, as estimated from those of the five."""
    logarithms = np.log10(1 + 100 * np.maximum(scores, 0))
    return float(10 ** np.dot(list(ATARI_5.values()), logarithms) - 1) / 100


def human_normalised(env_id: str, score: float) -> float | None:
    """0 for random play and 1 for a person's; None if the id is not one of the 57 games."""
    match = re.fullmatch(r"(?:ale_py:)?(?:ALE/)?(\w+?)(?:NoFrameskip)?-v[045]", env_id)
    if not match or match[1].lower() not in ATARI:
        return None
    random, human = ATARI[match[1].lower()]
    return (score - random) / (human - random)


def iqm(scores: Scores) -> np.ndarray:
    """The mean of the middle half of all runs. Tasks weigh the same, however many seeds each has."""
    runs = np.concatenate(scores, axis=-1)
    order = runs.argsort()
    shares = np.concatenate([np.full(task.shape[-1], 1 / task.shape[-1] / len(scores)) for task in scores])[order]
    cut = runs.shape[-1] // 4 / runs.shape[-1]  # whole runs, as in scipy's trim_mean
    kept = np.diff(shares.cumsum(axis=-1).clip(cut, 1 - cut), prepend=cut)
    return np.average(np.take_along_axis(runs, order, axis=-1), weights=kept, axis=-1)


def mean(scores: Scores) -> np.ndarray:
    return np.mean([task.mean(axis=-1) for task in scores], axis=0)


def median(scores: Scores) -> np.ndarray:
    return np.median([task.mean(axis=-1) for task in scores], axis=0)


def profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """The share of runs above each threshold, with tasks weighing the same."""
    return np.mean([(task[..., None] > thresholds).mean(axis=-2) for task in scores], axis=0)


def improvement(first: Scores, second: Scores) -> np.ndarray:
    """The chance that a run of the first beats one of the second on a random task. A tie counts half."""
    signs = [np.sign(x[..., :, None] - y[..., None, :]).mean(axis=(-2, -1)) for x, y in zip(first, second, strict=True)]
    return (1 + np.mean(signs, axis=0)) / 2


def interval(statistic: Callable[..., np.ndarray], *methods: Scores) -> np.ndarray:
    """The statistic and its 95% percentile bootstrap interval, with runs resampled within each task.

    The interval is NaN if a task has one run, since nothing then shows how its score varies.
    """
    if any(len(task) == 1 for scores in methods for task in scores):
        estimate = statistic(*methods)
        return np.array([estimate, estimate * np.nan, estimate * np.nan])
    rng = np.random.default_rng(0)
    resampled = [[rng.choice(task, (RESAMPLES, len(task))) for task in scores] for scores in methods]
    return np.array([statistic(*methods), *np.percentile(statistic(*resampled), [2.5, 97.5], axis=0)])


def band(curves: list[np.ndarray], points: int = 100, bootstrap: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """For curves of (x, y) rows: a grid over the span that all cover, and on it their mean and a band.

    The band is their range, or with `bootstrap` the mean's 95% interval.
    """
    start, end = max(curve[0, 0] for curve in curves), min(curve[-1, 0] for curve in curves)
    grid = np.linspace(start, end, points if start < end else int(start == end))
    values = np.array([np.interp(grid, *curve.T) for curve in curves])
    if not bootstrap:
        return grid, np.array([values.mean(axis=0), values.min(axis=0), values.max(axis=0)])
    weights = np.random.default_rng(0).multinomial(len(values), [1 / len(values)] * len(values), RESAMPLES)
    return grid, np.array([values.mean(axis=0), *np.percentile(weights @ values / len(values), [2.5, 97.5], axis=0)])


def smoothed(curve: np.ndarray, window: int) -> np.ndarray:
    """Rows whose last column is a centred moving average. The window narrows at the ends, so that they do not bend."""
    if window == 1:
        return curve
    index = np.arange(len(curve))
    half = np.minimum(np.minimum(index, index[::-1]), min(window // 2, len(curve)))
    sums = np.concatenate([[0], curve[:, -1].cumsum()])
    return np.column_stack([curve[:, :-1], (sums[index + half + 1] - sums[index - half]) / (2 * half + 1)])
