"""Final scores, with a mark on those that need a word of warning."""

import statistics

from onefile_rl.runs import Run
from onefile_rl.tables import CUT, UNTRAINED, Marked


def average(runs: list[Run], key: str) -> float | None:
    return statistics.fmean(run.result[key] for run in runs) if all(key in run.result for run in runs) else None


def marked(score: float | None, runs: list[Run]) -> float | None:
    marks = CUT * any(run.cut_episodes for run in runs) + UNTRAINED * any(not run.trained for run in runs)
    return Marked(score, marks) if score is not None and marks else score
