"""Check a GPU in under ten minutes: its tests, a short learning run of each family, and a speed table.

    python tools/check_device.py
    python tools/check_device.py --device cpu --minutes 60      # a rehearsal

It needs no network. If `make wheels` has filled build/wheels, those are installed for this check alone.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTED = "fqf_atari or ppo_atari or ppo_lunarlander or dqn_cartpole or sac_mujoco or mbpo_reacher"
TIMED = ["dqn_cartpole", "qrdqn_atari"]


def run(words: list[str], seconds: float) -> str:
    """Run Python with these arguments, and say how it went. At the limit it is interrupted, and then killed."""
    process = subprocess.Popen([sys.executable, "-u", *words], cwd=ROOT, start_new_session=True)
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)  # so that it prints what it has
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--minutes", type=float, default=9, help="for all stages together")
    parser.add_argument("--only", choices=["tests", "learning", "speed"], help="give one stage all the time")
    options = parser.parse_args()
    deadline, workers = time.monotonic() + 60 * options.minutes, str(min(len(os.sched_getaffinity(0)), 12))
    device = ["--device", options.device]
    with tempfile.TemporaryDirectory() as folder:
        if wheels := sorted(ROOT.glob("build/wheels/*.whl")):
            install = ["install", "-q", "--no-index", "--no-deps", "--target", f"{folder}/site-packages", *wheels]
            subprocess.run([sys.executable, "-m", "pip", *map(str, install)], check=True)
            os.environ["PYTHONPATH"] = f"{folder}/site-packages"
        stages = {
            "tests": ["-m", "pytest", "-q", "--slow", "-n", workers, "tests/test_cuda.py", "-k", TESTED, *device],
            "learning": ["benchmark/sweep.py", "device", "--log-dir", folder, "--workers", workers, "--", *device],
            "speed": ["benchmark/speed.py", *TIMED, *device],
        }
        names, outcomes = [options.only] if options.only else list(stages), {}
        for index, name in enumerate(names):
            start = time.monotonic()
            outcome = run(stages[name], (deadline - start) * (1 if index == len(names) - 1 else 0.5))
            outcomes[name] = outcome, (time.monotonic() - start) / 60
    for name, (outcome, minutes) in outcomes.items():
        print(f"{name}: {outcome}, {minutes:.1f} minutes")
    return any(outcome != "passed" for outcome, _ in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
