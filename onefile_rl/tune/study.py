"""The Optuna study, in one file that any number of processes share."""

import json
from typing import Any

import filelock
import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from onefile_rl.sweep import inputs
from onefile_rl.tune import space
from onefile_rl.tune.plan import FIRST_CUT, Plan
from onefile_rl.user_input import BadInput

NAME = "onefile-rl"


def outcome(trial: FrozenTrial) -> str:
    if not trial.state.is_finished():
        return "running"
    return "finished" if trial.state == TrialState.COMPLETE else "failed" if "cause" in trial.user_attrs else "pruned"


class Study:
    """Hold `lock` to start a trial or to end one, so that no two processes take the same."""

    def __init__(self, plan: Plan) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        plan.folder.mkdir(parents=True, exist_ok=True)
        self.plan, self.lock = plan, filelock.FileLock(plan.folder / ".study.lock")
        # Optuna's own lock outlives a process that is killed, and the next would wait for ever.
        journal = JournalFileBackend(str(plan.folder / "study.log"), self.lock)  # type: ignore[arg-type]
        self.storage = JournalStorage(journal)
        subject = {"script, environment or flags": plan.untuned.name, "--metric": plan.metric}
        subject["search space"] = json.dumps(plan.space, sort_keys=True, default=str)
        with self.lock:
            self.optuna = self.load()
            other = [key for key, value in subject.items() if self.optuna.user_attrs.get(key, value) != value]
            if other and self.finished():
                raise BadInput(f"{plan.folder} holds a study with another {other[0]}: give a new --log-dir")
            if self.trials() and (other or all(outcome(trial) == "failed" for trial in self.trials())):
                optuna.delete_study(study_name=NAME, storage=self.storage)  # It has no score to lose.
                self.optuna = self.load()
            for key, value in subject.items():
                self.optuna.set_user_attr(key, value)
        self.require_current({})

    def load(self) -> optuna.Study:
        warm_up = int(FIRST_CUT * self.plan.base["total-timesteps"])
        pruner = optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=warm_up)
        options: dict[str, Any] = {"study_name": NAME, "direction": "maximize", "load_if_exists": True}
        return optuna.create_study(storage=self.storage, pruner=pruner, **options)

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.optuna.get_trials(deepcopy=False, states=states or None)

    def finished(self) -> list[FrozenTrial]:
        """The trials that ran to their end, best first."""
        return sorted(self.trials(TrialState.COMPLETE), key=lambda trial: -trial.values[0])

    def settings(self, trial: FrozenTrial) -> space.Settings:
        return space.as_settings(self.plan.space, trial.params)

    def require_current(self, latest: dict[str, str]) -> None:
        """Scores from before and after a change to a module or a data file cannot be ranked together."""
        known: dict[str, str] = {}
        for files in [latest, *(trial.user_attrs["inputs"] for trial in self.finished())]:
            for name in inputs.changed(files, known):
                advice = "undo that, or give a new --log-dir"
                raise BadInput(f"{name} has changed since trials in {self.plan.folder} read it: {advice}")

    def new_trial(self) -> int | None:
        """Its number, if the study wants another. The first has the untuned settings."""
        count = len(self.trials(TrialState.RUNNING, TrialState.COMPLETE, TrialState.PRUNED))
        if count >= self.plan.trials:
            return None
        if not self.trials():
            self.optuna.enqueue_trial(space.nearest_point(self.plan.space, self.plan.base))
        return self.optuna.ask().number

    def take_up(self, number: int) -> tuple[optuna.Trial, space.Settings]:
        """A running trial, which a process that is gone may have begun, and its settings."""
        random_trials = min(max(self.plan.trials // 3, 4), 10)
        seed = (self.plan.seed * 1_000_003 + number) % 2**32
        self.optuna.sampler = optuna.samplers.TPESampler(n_startup_trials=random_trials, seed=seed)
        study_id = self.storage.get_study_id_from_name(NAME)
        trial = optuna.Trial(self.optuna, self.storage.get_trial_id_from_study_id_trial_number(study_id, number))
        for name, entry in self.plan.space.items():
            space.suggest(trial, name, entry)
        return trial, space.as_settings(self.plan.space, trial.params)
