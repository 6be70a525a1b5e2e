"""Runs a study's trials as processes, and prunes them by the evaluations in their curves."""

import contextlib
import csv
import math
import shlex
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState
from tqdm import tqdm

from onefile_rl.flags import as_flags
from onefile_rl.runs import latest_step, read_inputs, read_json
from onefile_rl.sweep import state
from onefile_rl.sweep.attempts import Attempt
from onefile_rl.sweep.workers import Workers, progress_bar
from onefile_rl.tables import shown
from onefile_rl.tune.plan import METRICS
from onefile_rl.tune.space import Settings
from onefile_rl.tune.study import Study, outcome

MAX_FAILURES = 3  # in a study where no trial has finished


@dataclass
class Running:
    trial: optuna.Trial
    settings: Settings
    reported: int = 0  # the step of the latest evaluation that the pruner has seen
    pruned: bool = False


def evaluations(folder: Path, metric: str) -> list[tuple[int, float]]:
    """Steps and scores, from a file that is still being written."""
    tag = f",eval/{metric},"
    *lines, _ = (folder / "metrics.csv").read_text(encoding="utf-8").split("\n")
    return [(int(step), float(score)) for step, _, _, score in csv.reader(line for line in lines if tag in line)]


class Search:
    def __init__(self, study: Study, workers: Workers) -> None:
        self.study, self.plan, self.workers = study, study.plan, workers
        self.running: dict[Attempt, Running] = {}
        self.failures = 0

    def run(self) -> None:
        """Until every trial has ended, those of other processes too; or a signal comes; or nothing but failures do."""
        with progress_bar(self.plan.trials, "trial", self.counts().total()) as bar:
            while self.running or self.wanted():
                while self.workers.free and self.wanted() and self.start():
                    pass
                for attempt in self.workers.wait():
                    self.end(attempt)
                for attempt, running in self.running.items():
                    self.prune_if_poor(attempt, running)
                self.show(bar)

    def counts(self) -> Counter[str]:
        return Counter(outcome(trial) for trial in self.study.trials() if trial.state.is_finished())

    def wanted(self) -> bool:
        counts = self.counts()
        if self.workers.signals or (self.failures >= MAX_FAILURES and not counts["finished"]):
            return False
        return counts.total() < self.plan.trials or bool(self.study.trials(TrialState.RUNNING))

    def start(self) -> bool:
        """Go on with a trial that no process holds, or else begin one. False if there is neither."""
        ours = {running.trial.number for running in self.running.values()}
        with self.study.lock:
            others = [trial.number for trial in self.study.trials(TrialState.RUNNING) if trial.number not in ours]
            if any(map(self.take_up, others)):
                return True
            number = self.study.new_trial()
            return number is not None and self.take_up(number)

    def take_up(self, number: int) -> bool:
        trial, settings = self.study.take_up(number)
        attempt = self.workers.start(self.plan.trial_job(number, settings))
        if attempt.outcome not in ("", "finished"):
            return False
        self.running[attempt] = Running(trial, settings)
        if attempt.outcome:  # It finished just before its process was killed.
            self.end(attempt)
        return True

    def report(self, attempt: Attempt, running: Running) -> bool:
        """Tell the pruner of new evaluations, at steps that all trials share. False if there was none."""
        every, before = self.plan.eval_every, running.reported
        total = (self.plan.base | running.settings)["total-timesteps"]
        with contextlib.suppress(OSError, ValueError):
            if every and attempt.folder and latest_step(attempt.folder) >= before + every:
                for step, score in evaluations(attempt.folder, self.plan.metric):
                    if running.reported + every <= step < total:
                        running.reported = step // every * every
                        with warnings.catch_warnings(action="ignore"):  # of a step told before a pause
                            running.trial.report(score, running.reported)
        return running.reported > before

    def prune_if_poor(self, attempt: Attempt, running: Running) -> None:
        if self.plan.prune and not running.pruned and self.report(attempt, running) and running.trial.should_prune():
            running.pruned = True
            self.tell(running, f"pruned at step {running.reported:,}")
            attempt.kill()

    def end(self, attempt: Attempt) -> None:
        """A trial that has paused stays in the study as running."""
        running = self.running.pop(attempt)
        if running.pruned:
            if attempt.folder:
                (attempt.folder / "checkpoint.pt").unlink(missing_ok=True)
        elif attempt.outcome == "failed":
            self.fail(attempt, running, state.read_record(attempt.job)["last_line"])
        elif attempt.outcome == "finished" and attempt.folder:
            result, files = read_json(attempt.folder / "result.json"), read_inputs(attempt.folder)
            self.study.require_current(files)
            score = result.get(METRICS[self.plan.metric])
            if not result.get("trained", True):
                self.fail(attempt, running, "its weights never changed: raise --total-timesteps")
            elif score is None or not math.isfinite(score):
                self.fail(attempt, running, f"its result has no finite {self.plan.metric}")
            else:
                self.tell(running, f"scored {shown(float(score))}", score, attempt, inputs=files)

    def fail(self, attempt: Attempt, running: Running, cause: str) -> None:
        """To Optuna it is pruned, so that the sampler keeps away from it. It would forget a failed trial."""
        self.failures += 1
        self.tell(running, f"failed: {cause} (see {attempt.job.file('.log')})", cause=cause)

    def tell(
        self, running: Running, news: str, score: float | None = None, attempt: Attempt | None = None, **notes: Any
    ) -> None:
        with self.study.lock, contextlib.suppress(optuna.exceptions.UpdateFinishedTrialError):  # by another process
            if attempt:
                self.report(attempt, running)
            for key, value in notes.items():
                running.trial.set_user_attr(key, value)
            ending = TrialState.PRUNED if score is None else TrialState.COMPLETE
            self.study.optuna.tell(running.trial, score, ending, skip_if_finished=True)
        tqdm.write(f"trial {running.trial.number} {news}\n    {shlex.join(as_flags(running.settings))}", sys.stderr)

    def show(self, bar: Any) -> None:
        counts = self.counts()
        bar.update(counts.total() - bar.n)
        words = [f"best {shown(trial.values[0])}" for trial in self.study.finished()[:1]]
        words += [f"{counts[kind]} {kind}" for kind in ("pruned", "failed") if counts[kind]]
        self.workers.show(bar, ", ".join(words))
