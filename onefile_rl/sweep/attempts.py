"""Starts a job's process, follows it through the run's files, and records how it ended."""

import contextlib
import ctypes
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock

from onefile_rl.runs import latest_step, read_inputs, read_json
from onefile_rl.sweep import inputs, state
from onefile_rl.sweep.jobs import IN_USE, PAUSED, Job

ELSEWHERE = "running elsewhere"


class Attempt:
    """One go at a job. `outcome` is set once it is over, which is at once if the job is finished or held."""

    def __init__(self, job: Job, gpu: str | None = None) -> None:
        self.job, self.outcome, self.asked_to_stop = job, "", False
        self.folder: Path | None = None
        self.lock = filelock.FileLock(job.file(".lock"), timeout=0)
        try:
            self.lock.acquire()
        except filelock.Timeout:
            self.outcome = ELSEWHERE
            return
        state.settle(job)  # of a runner that was killed
        self.folder = state.standing(job, {}).folder
        if self.folder:
            self.close("finished")
        else:
            self.start(gpu)

    def start(self, gpu: str | None) -> None:
        job, environment = self.job, self.job.environment(watched=True)
        set_aside_if_stale(job)
        local = {flag: job.value(flag) for flag in ("device", "threads")}
        state.write_record(job, state="running", began=time.time(), **local)
        with job.file(".log").open("a", encoding="utf-8", errors="backslashreplace") as log:
            print(f"\n$ {shlex.join(job.command())}", file=log, flush=True)
            self.log_start = log.tell()
            self.process = subprocess.Popen(
                job.command(),
                env=environment if gpu is None else environment | {"CUDA_VISIBLE_DEVICES": gpu},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=pause_if_orphaned if sys.platform == "linux" else None,
            )

    def pause(self) -> None:
        if not self.outcome and not self.asked_to_stop:  # Only once: a second SIGTERM would end a run that is saving.
            self.asked_to_stop = True
            self.process.terminate()

    def kill(self) -> None:
        if not self.outcome:
            self.asked_to_stop = True
            self.process.kill()

    def over(self) -> bool:
        if not self.outcome:
            self.folder = self.folder or inputs.run_folder(self.job.file(".trail"))
            if (code := self.process.poll()) is not None:
                self.end(code)
        return bool(self.outcome)

    def share_done(self) -> float:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if self.folder:
                return min(1, latest_step(self.folder) / read_json(self.folder / "config.json")["total_timesteps"])
        return 0

    def end(self, code: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # whatever it left behind
        self.folder, cause = state.settle(self.job), ""
        if self.folder and (self.folder / "result.json").exists():
            outcome = "finished"
        elif code == IN_USE:
            outcome = ELSEWHERE
        elif code == PAUSED or code == -signal.SIGTERM or (self.asked_to_stop and code < 0):
            outcome = "paused"
        else:
            outcome, cause = "failed", self.cause(code)
        state.write_record(self.job, state=outcome, code=code, last_line=cause)
        self.close(outcome)

    def close(self, outcome: str) -> None:
        self.outcome = outcome
        self.lock.release()

    def cause(self, code: int) -> str:
        """For a person to read."""
        if code < 0:  # The last line would only be the progress bar.
            return f"killed by signal {-code}" + ", as when memory runs out" * (code == -signal.SIGKILL)
        if code == 0:
            return "the script ended without training a run to its result.json"
        with self.job.file(".log").open("rb") as log:
            log.seek(max(self.log_start, log.seek(0, os.SEEK_END) - 10_000))
            lines = log.read().decode(errors="replace").strip().splitlines()
        return lines[-1][:300] if lines else ""


def pause_if_orphaned() -> None:
    ctypes.CDLL(None).prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG


def set_aside_if_stale(job: Job) -> None:
    """Rename an unfinished run whose data files have changed, or the script would go on with it on the new data."""
    folder = state.folder_of(job, state.read_record(job))
    if not folder or not folder.is_dir() or (folder / "result.json").exists() or "resume" in job.given:
        return
    # A changed module gives the run another folder as it is.
    if changes := [name for name in inputs.changed(read_inputs(folder), {}) if not name.endswith(".py")]:
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(folder / ".lock", timeout=0):
            aside = folder.rename(folder.with_name(f"stale-{time.time_ns() // 10**6}-{folder.name}"))
            print(f"{changes[0]} has changed, so a paused run starts anew. It is kept as {aside}", file=sys.stderr)
