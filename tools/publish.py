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

import torch

from onefile_rl.flags import as_flags
from onefile_rl.runs import STARTS, read_curves, read_json, read_origin, source_id

ROOT = Path(__file__).resolve().parent.parent


def git(*words: str) -> str:
    return subprocess.run(["git", *words], cwd=ROOT, check=True, capture_output=True, text=True).stdout.strip()


def publish(folder: Path) -> Path:
    config, result, script = read_json(folder / "config.json"), read_json(folder / "result.json"), folder / "script.py"
    blob = git("hash-object", str(script.absolute()))
    commits = git("log", "--reverse", "--format=%h", f"--find-object={blob}").split()
    if not commits:
        raise SystemExit(f"{folder} ran a script that was never committed")

    module, config["log_dir"] = runpy.run_path(str(script)), "runs"
    config |= {name: Path(config[name]).name for name in STARTS if config.get(name)}  # no paths of this machine
    defaults = module["settings"](module["PRESETS"][config["preset"]]) | {"exp_name": result["script"]}
    changes = {name: value for name, value in config.items() if value != defaults[name] or name in ("preset", "seed")}
    command = ["python", f"algos/{result['algorithm']}.py", *as_flags({"preset": config["preset"]} | changes)]
    origin = read_origin(folder)
    result |= {"command": shlex.join(command), "commit": commits[0], "source": source_id(script)} | origin

    out = ROOT / "benchmark" / "results" / result["algorithm"] / folder.name
    out.mkdir(parents=True, exist_ok=True)
    files = {"config.json": config, "result.json": result} | ({"origin.json": origin} if origin else {})
    for name, values in files.items():
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
        (out / name).write_text(f"{{\n{lines}\n}}\n")
    with (out / "metrics.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["step", "seconds", "tag", "value"])
        for tag, points in read_curves(folder / "metrics.csv").items():
            writer.writerows([round(step), f"{seconds:.1f}", tag, f"{value:.5g}"] for step, seconds, value in points)
    return out


def publish_model(path: Path) -> None:
    """Make this the script's trained model, without this machine's paths in its settings."""
    saved = torch.load(path, weights_only=True)
    saved["settings"] |= {name: Path(saved["settings"][name]).name for name in STARTS if saved["settings"].get(name)}
    saved["settings"]["log_dir"] = "runs"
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
