"""What one task of a sweep's Slurm array runs."""

import json
import os
import sys
from pathlib import Path

from onefile_rl.sweep.attempts import ELSEWHERE
from onefile_rl.sweep.jobs import IN_USE, Job
from onefile_rl.sweep.slurm import after_pause
from onefile_rl.sweep.workers import Workers


def run_task(job: Job) -> int:
    with Workers(1, gpus=[]) as workers:
        outcome = workers.run([job])[job.name]
        if outcome == ELSEWHERE:
            print(f"error: another process holds this run, so it was not done: {job.file('.log')}", file=sys.stderr)
            return IN_USE
        if outcome in ("finished", "failed"):
            return int(outcome == "failed")
        return after_pause(workers)


if __name__ == "__main__":
    planned = json.loads(Path(sys.argv[1]).read_bytes())[int(os.environ["SLURM_ARRAY_TASK_ID"])]
    sys.exit(run_task(Job(**planned)))
