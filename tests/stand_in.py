"""Keeps the scripts' contract with the runner, starts at once, and learns nothing.

Its score is its rate, times what the `pay()` of its environment's module gives. With --peak, rates nearer that score
more, and each seed adds its own luck.
"""

import argparse
import fcntl
import hashlib
import importlib
import itertools
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

LOCAL = {"exp_name", "log_dir", "device", "threads", "keep_checkpoint", "seed"}

parser = argparse.ArgumentParser(allow_abbrev=False)
for name in ("env-id", "env-kwargs", "exp-name", "steps", "log-dir", "device", "init-from", "resume", "config"):
    parser.add_argument(f"--{name}")
counts = {"seed": 1, "threads": 1, "total-timesteps": 9, "eval-every": 0, "eval-episodes": 100, "eval-seed": 10_000}
for name, default in counts.items():
    parser.add_argument(f"--{name}", type=int, default=default)
for name, default in {"rate": 1.0, "peak": None, "luck": 0.0, "replay-bytes": 2e8}.items():
    parser.add_argument(f"--{name}", type=float, default=default)
parser.add_argument("--precision")
parser.add_argument("--sizes", nargs="+", type=int)
parser.add_argument("--loud", action=argparse.BooleanOptionalAction)
parser.add_argument("--keep-checkpoint", action=argparse.BooleanOptionalAction)
parser.add_argument("--dry-run", action="store_true")
parser.add_argument("--wait-for", help="train until this file exists")
parser.add_argument("--wait-below", type=float, default=float("inf"), help="wait only with a score below this")
parser.add_argument("--save-until", help="when paused, go on saving until this file exists")
parser.add_argument("--print", help="a file to print while training")
if stored := parser.parse_args().config:
    parser.set_defaults(**json.loads(Path(stored).read_text()))
args = parser.parse_args()
with Path("calls").open("a") as calls:
    print("asked" if args.dry_run else "ran", file=calls)


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]


def write(name, values):
    (folder / name).write_text(json.dumps(values))


module_name = (args.env_id or "").rpartition(":")[0]
module = importlib.import_module(module_name) if module_name else None
config = {name: value for name, value in vars(args).items() if name not in ("config", "dry_run")}
if not args.precision:
    del config["precision"]
origin = {"source": digest(module and Path(module.__file__).read_text()), "parent": None}
origin["start"] = digest(Path(args.init_from).read_text()) if args.init_from else ""
origin["settings"] = {name: value for name, value in config.items() if name not in LOCAL}
origin["hash"] = digest(origin)
name = f"{str(args.env_id).replace(':', '-')}__stand_in__{args.seed}__{origin['hash']}"
names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
folders = (Path(args.log_dir or "runs", each).absolute() for each in names)
folder = Path(args.resume) if args.resume else next(each for each in folders if not (each / "result.json").exists())
if args.dry_run:
    needs = {"threads": 4, "parameters": 1000, "replay_bytes": args.replay_bytes}
    print(json.dumps({"folder": str(folder), **needs, **origin}))
    sys.exit(0)

folder.mkdir(parents=True, exist_ok=True)
try:
    lock = (folder / ".lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    sys.exit(73)
stopped = []
signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
score = args.rate if args.peak is None else -abs(args.rate - args.peak)
score = score * getattr(module, "pay", lambda: 1)() + args.luck * random.Random(args.seed).random()
write("config.json", config)
if not (folder / "origin.json").exists():
    write("origin.json", origin | {"id": digest(time.time()), "created": time.time()})
rows = [f"{args.eval_every},0.5,eval/return,{score}\n"] if args.eval_every else []
(folder / "metrics.csv").write_text("".join(["step,seconds,tag,value\n", *rows]))
if args.print:
    print(Path(args.print).read_text(), flush=True)
if args.env_id == "Broken-v0" or args.rate == 13:
    sys.exit("it broke")
if args.env_id == "Killed-v0":
    os.kill(os.getpid(), signal.SIGKILL)
(folder / "started").touch()
while args.wait_for and not Path(args.wait_for).exists() and score < args.wait_below:
    if stopped:
        (folder / "saving").touch()
        while args.save_until and not Path(args.save_until).exists():
            time.sleep(0.02)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        (folder / "checkpoint.pt").write_text(f"{len(stopped)} SIGTERM")
        sys.exit(75)
    time.sleep(0.02)
result = {"format": 1, "script": "stand_in", "env_id": str(args.env_id), "seed": args.seed, "steps": 9, "seconds": 1.0}
result |= {"return_mean": score, "cut_episodes": int(args.env_id == "Endless-v0"), "trained": args.env_id != "Idle-v0"}
result["flags"] = vars(args) | {"gpu": os.environ.get("CUDA_VISIBLE_DEVICES"), "resumed": (folder / "saving").exists()}
write("result.json", result)
print(json.dumps(result | {"folder": str(folder)}))
