"""Runs several attempts at once. A signal pauses them, and a second Ctrl-C kills them."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import deque
from typing import Any, Self

from tqdm import tqdm

from onefile_rl.sweep.attempts import ELSEWHERE, Attempt
from onefile_rl.sweep.jobs import Job


def usable_cores() -> int:
    return os.process_cpu_count() or 1


def visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu]
    if not shutil.which("nvidia-smi"):
        return []
    return re.findall(r"(?m)^GPU (\d+):", subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout)


def progress_bar(total: int, unit: str, initial: int = 0) -> Any:
    pause = 0.5 if sys.stderr.isatty() else 60
    return tqdm(total=total, initial=initial, unit=unit, mininterval=pause, miniters=0, smoothing=0)


class Workers:
    def __init__(self, count: int, gpus: list[str]) -> None:
        self.count, self.gpus = count, gpus
        self.running: dict[int, Attempt] = {}  # by slot
        self.signals: list[int] = []
        self.interrupted: list[Job] = []  # those that a signal has paused

    def __enter__(self) -> Self:
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]  # Slurm warns of its time limit with the last.
        numbers += [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []  # unless under nohup
        self.handlers = {each: signal.signal(each, lambda which, _: self.signals.append(which)) for each in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for attempt in self.running.values():  # after an error of the runner's own
            attempt.pause()
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    @property
    def free(self) -> bool:
        return len(self.running) < self.count and not self.signals

    def start(self, job: Job) -> Attempt:
        """An attempt that is over at once takes no slot."""
        slot = next(slot for slot in range(self.count) if slot not in self.running)
        attempt = Attempt(job, self.gpus[slot % len(self.gpus)] if self.gpus else None)
        if not attempt.outcome:
            self.running[slot] = attempt
        return attempt

    def wait(self) -> list[Attempt]:
        """Let a moment pass, and give the attempts that have ended."""
        time.sleep(0.1 if self.running else 0.5)
        for attempt in self.running.values() if self.signals else []:
            attempt.pause()
            if self.signals.count(signal.SIGINT) > 1:
                attempt.kill()
        ended = [self.running.pop(slot) for slot, attempt in list(self.running.items()) if attempt.over()]
        self.interrupted += [attempt.job for attempt in ended if self.signals and attempt.outcome == "paused"]
        return ended

    def show(self, bar: Any, words: str = "") -> None:
        shares = " ".join(f"{attempt.share_done():.0%}" for attempt in self.running.values())
        bar.set_postfix_str("pausing" if self.signals else ", ".join(filter(None, [words, shares])), refresh=False)
        bar.update(0)

    def run(self, jobs: list[Job], patient: bool = False) -> dict[str, str]:
        """Each job's outcome, by name.

        One that another process holds gets one more look at the end, or if `patient`, as many as it takes.
        """
        waiting, outcomes = deque(jobs), dict.fromkeys((job.name for job in jobs), "not started")
        with progress_bar(len(jobs), "run") as bar:
            while self.running or (waiting and self.free):
                ready = waiting and self.free and outcomes[waiting[0].name] != ELSEWHERE
                ended = [] if ready else self.wait()
                if waiting and self.free:
                    started = self.start(waiting.popleft())
                    ended += [started] if started.outcome else []
                for attempt in ended:
                    if attempt.outcome == ELSEWHERE and (patient or outcomes[attempt.job.name] != ELSEWHERE):
                        waiting.append(attempt.job)
                    else:
                        bar.update()
                    outcomes[attempt.job.name] = attempt.outcome
                self.show(bar)
        return outcomes
