"""Keeps the scripts' contract with the sweep, starts at once, and learns nothing. Its score is its rate."""

import argparse
import hashlib
import importlib
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import filelock

parser = argparse.ArgumentParser(allow_abbrev=False)
for name in ("env-id", "env-kwargs", "exp-name", "steps", "log-dir", "device", "init-from", "resume", "precision"):
    parser.add_argument(f"--{name}")
for name, kind in (("seed", int), ("threads", int), ("rate", float)):
    parser.add_argument(f"--{name}", type=kind, default=1)
parser.add_argument("--sizes", nargs="+")
parser.add_argument("--loud", action=argparse.BooleanOptionalAction)
parser.add_argument("--keep-checkpoint", action="store_true")
parser.add_argument("--dry-run", action="store_true")
parser.add_argument("--replay-bytes", type=float, default=2e9)
parser.add_argument("--wait-for", help="train until this file exists")
parser.add_argument("--save-until", help="when paused, go on saving until this file exists")
parser.add_argument("--print", help="a file to print while training")
args = parser.parse_args()
with Path("calls").open("a") as calls:
    print("asked" if args.dry_run else "ran", file=calls)


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]


module = (args.env_id or "").rpartition(":")[0]
modules = [Path(importlib.import_module(module).__file__)] if module else []
origin = {"source": digest(*(path.read_text() for path in modules))}
origin["start"] = digest(Path(args.init_from).read_text()) if args.init_from else ""
name = f"{str(args.env_id).replace(':', '-')}__stand_in__{args.seed}__{digest(args.rate, origin)}"
folder = Path(args.resume) if args.resume else Path(args.log_dir) / name
if args.dry_run:
    needs = {"threads": 4, "parameters": 1000, "replay_bytes": args.replay_bytes}
    print(json.dumps({"folder": str(folder), **needs, **origin}))
    sys.exit(0)

folder.mkdir(parents=True, exist_ok=True)
try:
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    lock.acquire()
except filelock.Timeout:
    sys.exit(73)
print(f"cpu, 1 threads, 1,000 parameters, 2.00 GB of replay: {folder}", file=sys.stderr)
for path in modules:
    shutil.copy(path, folder)
config = {"exp_name": args.exp_name, "rate": args.rate} | ({"precision": args.precision} if args.precision else {})
(folder / "config.json").write_text(json.dumps(config))
(folder / "origin.json").write_text(json.dumps(origin | {"parent": None}))
(folder / "metrics.csv").write_text("step,seconds,tag,value\n")
if args.print:
    print(Path(args.print).read_text(), flush=True)
if args.env_id == "Broken-v0":
    sys.exit("it broke")
if args.env_id == "Killed-v0":
    os.kill(os.getpid(), signal.SIGKILL)
stopped = []
signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
(folder / "started").touch()
while args.wait_for and not Path(args.wait_for).exists():
    if stopped:
        (folder / "saving").touch()
        while args.save_until and not Path(args.save_until).exists():
            time.sleep(0.02)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        (folder / "checkpoint.pt").write_text(f"{len(stopped)} SIGTERM")
        print("paused at step 5", file=sys.stderr)
        sys.exit(75)
    time.sleep(0.02)
result = {"format": 1, "script": "stand_in", "env_id": str(args.env_id), "steps": 5, "seconds": 1.0}
result |= {"return_mean": args.rate, "cut_episodes": int(args.env_id == "Endless-v0")}
result |= {"flags": vars(args) | {"gpu": os.environ.get("CUDA_VISIBLE_DEVICES")}, "seed": args.seed}
(folder / "result.json").write_text(json.dumps(result))
