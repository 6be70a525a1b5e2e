"""What one task of a sweep's Slurm array runs."""

import json
import os
import sys
from pathlib import Path

from onefile_rl.sweep import checks, slurm, state
from onefile_rl.sweep.attempts import ELSEWHERE
from onefile_rl.sweep.jobs import IN_USE, Job
from onefile_rl.sweep.workers import Workers
from onefile_rl.user_input import BadInput


def refused(job: Job) -> bool:
    """Check the job on its node. With too little --mem it would be killed only once its replay had filled."""
    try:
        checks.ask(job)
    except BadInput as error:
        with job.file(".log").open("a", encoding="utf-8", errors="backslashreplace") as log:
            print(error, file=log)
        state.write_record(job, state="failed", code=2, last_line=str(error).rpartition("\n")[2][:300])
        return True
    return False


def run_task(job: Job) -> int:
    with Workers(1, gpus=[]) as workers:
        if not slurm.restarted() and refused(job):
            return 1
        outcome = workers.run([job])[job.name]
        if outcome == ELSEWHERE:
            print(f"error: another process holds this run, so it was not done: {job.file('.log')}", file=sys.stderr)
            return IN_USE
        if outcome in ("finished", "failed"):
            return int(outcome == "failed")
        return slurm.after_pause(workers)


if __name__ == "__main__":
    planned = json.loads(Path(sys.argv[1]).read_bytes())[int(os.environ["SLURM_ARRAY_TASK_ID"])]
    sys.exit(run_task(Job(**planned)))
