"""What a tuning does, as data that Slurm tasks can be handed, and the jobs that follow from it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onefile_rl.flags import as_flags
from onefile_rl.sweep import state
from onefile_rl.sweep.jobs import Job
from onefile_rl.tune.space import Settings, Space

METRICS = {"return": "return_mean", "success_rate": "success_rate"}  # result.json's key, by the curve under eval/
# These come after --seed, so that the seeds which a paper reports had no part in choosing its settings.
FIRST_FINAL_SEED, FIRST_TRIAL_SEED = 100, 1000
SEARCH_EVAL_SEED = 500_000  # after --eval-seed, so that the finals are scored on other episodes
SEARCH_EPISODES = 20  # at most, in a trial's evaluation
FIRST_CUT = 0.35  # the share of its steps after which a trial may be pruned


@dataclass
class Plan:
    untuned: Job  # with the user's flags, the snapshot, the runner's flags, and the tuning's folder as its log_dir
    base: Settings  # what those flags amount to
    space: Space
    metric: str
    trials: int
    finalists: int
    final_seeds: int
    prune: bool
    threads: int

    @property
    def folder(self) -> Path:
        return Path(self.untuned.log_dir)

    @property
    def seed(self) -> int:
        return int(float(self.untuned.given.get("seed", ["1"])[0]))

    @property
    def eval_every(self) -> int:
        """Steps between a trial's evaluations, which decide whether it is pruned."""
        if "eval-every" in self.untuned.given:
            return int(self.base["eval-every"])
        return math.ceil(FIRST_CUT * self.base["total-timesteps"]) if self.prune else 0

    def job(self, stage: str, settings: Settings, seed: int, local: list[str]) -> Job:
        flags = [*self.untuned.settings, *as_flags(settings)]
        job = replace(self.untuned, settings=flags, seed=seed, log_dir=str(self.folder / stage))
        job = job.named(Path(job.snapshot).read_bytes())
        job.local = [*job.local, *local, "--threads", *(state.first_threads(job) or [str(self.threads)])]
        return job

    def trial_job(self, number: int, settings: Settings) -> Job:
        """Each trial has a seed of its own, so that the search cannot fit one seed's luck."""
        given = self.untuned.given
        scoring: dict[str, Any] = {"eval-every": self.eval_every}
        scoring["eval-seed"] = self.base["eval-seed"] + SEARCH_EVAL_SEED
        if "eval-episodes" not in given:
            scoring["eval-episodes"] = min(self.base["eval-episodes"], SEARCH_EPISODES)
        local = [] if "keep-checkpoint" in given else ["--no-keep-checkpoint"]
        settings = settings | scoring | {"exp-name": f"trial-{number}"}
        return self.job("search", settings, self.seed + FIRST_TRIAL_SEED + number, local)

    def final_jobs(self, name: str, settings: Settings) -> list[Job]:
        seeds = [self.seed + FIRST_FINAL_SEED + number for number in range(self.final_seeds)]
        return [self.job("finals", settings | {"exp-name": name}, seed, []) for seed in seeds]
