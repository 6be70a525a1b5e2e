"""Copy finished runs into benchmark/results, with thinned curves and the command and commit that made them.

python tools/publish.py runs/*__fqf_atari__* [--model]
"""

import argparse
import csv
import json
import runpy
import shlex
import subprocess
from pathlib import Path
from typing import Any

import torch

from onefile_rl.flags import as_flags
from onefile_rl.runs import STARTS, read_curves, read_json, source_id

ROOT = Path(__file__).resolve().parent.parent


def git(*words: str) -> str:
    return subprocess.run(["git", *words], cwd=ROOT, check=True, capture_output=True, text=True).stdout.strip()


def without_paths(value: Any, name: str = "") -> Any:
    """With each of this machine's paths cut to its last part, at any depth. `name` is the value's key."""
    if name == "log_dir":
        return "runs"
    if isinstance(value, dict):
        return {without_paths(key): without_paths(each, key) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(without_paths, value))
    if isinstance(value, str) and (name in STARTS or value.startswith(("/", "~/", "../"))):
        return Path(value).name
    return value


def publish(folder: Path) -> Path:
    script = folder / "script.py"
    blob = git("hash-object", str(script.absolute()))
    commits = git("log", "--reverse", "--format=%h", f"--find-object={blob}").split()
    if not commits:
        raise SystemExit(f"{folder} ran a script that was never committed")

    stored = [folder / f"{name}.json" for name in ("config", "result", "origin", "inputs")]
    files = {path.stem: without_paths(read_json(path)) for path in stored if path.exists()}
    config, result, module = files["config"], files["result"], runpy.run_path(str(script))
    defaults = module["settings"](module["PRESETS"][config["preset"]]) | {"exp_name": result["script"]}
    changes = {name: value for name, value in config.items() if value != defaults[name] or name in ("preset", "seed")}
    command = ["python", f"algos/{result['algorithm']}.py", *as_flags({"preset": config["preset"]} | changes)]
    result |= {"command": shlex.join(command), "commit": commits[0]}
    if "origin" not in files:  # of release 0.1, which only its script identifies
        result["source"] = source_id(script)

    out = ROOT / "benchmark" / "results" / result["algorithm"] / folder.name
    out.mkdir(parents=True, exist_ok=True)
    for name, values in files.items():
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
        (out / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")
    with (out / "metrics.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["step", "seconds", "tag", "value"])
        for tag, points in read_curves(folder / "metrics.csv").items():
            writer.writerows([round(step), f"{seconds:.1f}", tag, f"{value:.5g}"] for step, seconds, value in points)
    return out


def publish_model(path: Path) -> None:
    """Make this the script's trained model, without this machine's paths in its settings."""
    saved = torch.load(path, weights_only=True)
    saved |= {key: without_paths(value) for key, value in saved.items() if key != "weights"}
    torch.save(saved, ROOT / "benchmark" / "results" / saved["algorithm"] / "model.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--model", action="store_true", help="also publish the first run's model")
    options = parser.parse_args()
    for run in options.runs:
        print(publish(run).relative_to(ROOT))
    if options.model:
        publish_model(options.runs[0] / "model.pt")
