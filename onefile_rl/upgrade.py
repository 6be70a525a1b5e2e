"""Convert the checkpoints of an earlier release, so that today's scripts go on from them with --resume.

Each original stays beside the new file, as checkpoint.format1.pt or final.format1.pt. Models, configs and results
need no upgrade. Nothing in a run's folder is run or imported.
"""

import argparse
import os
import random
import re
import zipfile
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch

from onefile_rl.files import replacing
from onefile_rl.runs import RUN_NAME, read_origin, short_id
from onefile_rl.user_input import BadInput, exit_code

STATE_FILES = ("checkpoint.pt", "final.pt")
MODEL_KEYS = ("algorithm", "settings", "steps", "spaces", "weights")
HOLD_ARGS = ("replay", "real", "imagined", "plateau")  # objects in format 1, and their `vars` in format 2
Tagged = tuple[Any, ...]  # a kind and its data, as `snapshot` in the scripts gives them


def as_data(item: Any) -> Tagged:
    """What format 1 stored as plain data, or marked with `__new__`."""
    if isinstance(item, torch.Tensor):
        return "tensor", item, True
    if isinstance(item, np.ndarray):
        return "array", item.dtype.str, item.shape, [torch.from_numpy(item.ravel())]
    if isinstance(item, dict) and "__new__" in item:
        kind, values = item["__new__"], item["values"]
        if kind == "deque":
            return as_data(deque(values, item["maxlen"]))
        return as_data(values.numpy()) if kind == "array" else ("tensor", values, kind == "cpu")
    if isinstance(item, dict):
        return "dict", {name: as_data(part) for name, part in item.items()}
    if isinstance(item, list | tuple | deque):
        return type(item).__name__, [as_data(part) for part in item], getattr(item, "maxlen", None)
    return "plain", item


def as_state(item: Any) -> Tagged:
    """Format 1 did not say what each part of `checkpointed` was, but its form shows that."""
    if isinstance(item, list) and item and all(part is None or getattr(part, "ndim", 0) == 1 for part in item):
        return "array", None, None, item  # flat blocks; the script's own array has the dtype and the shape
    if isinstance(item, list | tuple):
        return type(item).__name__, [as_state(part) for part in item], None
    if not isinstance(item, dict) or "__new__" in item:
        return as_data(item)
    if "bit_generator" in item:
        return "generator", as_data(item)
    if "param_groups" in item or (item and all(map(torch.is_tensor, item.values()))):
        return "object", as_data(item)
    return "dict", {name: as_state(part) for name, part in item.items()}


def environments(old: dict[str, Any]) -> Tagged:
    new = {"observations": old["observations"].numpy()}
    if "seeds" in old:  # Atari's native emulators
        new |= {"seeds": old["seeds"], "histories": old["histories"]}
    else:
        new["episodes"] = [{"seed": seed, "numbers": [], "actions": actions} for seed, *actions in old["histories"]]
    return "object", as_data(new)


def state(old: dict[str, Any], settings: dict[str, Any]) -> Tagged:
    parts = {name: environments(part) if name == "envs" else as_state(part) for name, part in old.items()}
    for name in parts.keys() & HOLD_ARGS:
        parts[name][1].pop("nbytes", None)
        parts[name][1]["args"] = ("args",)
    if "plateau" in parts:
        parts["plateau"][1]["start"] = as_data(settings["learning_rate"])
    return "dict", parts


def add_normalizers(old: dict[str, Any]) -> None:
    """Give the state of a script with flat observations the statistics that it lacks, at values that change nothing."""
    parts, size = old["state"], old["spaces"]["observation_size"]
    name = "observation_moments" if old["algorithm"] == "ppo_lunarlander" else "moments"
    first: dict[str, torch.Tensor] = {}
    for module, shape in ((name, (size,)), ("return_moments", ())):
        first |= {f"{module}.{buffer}": torch.zeros(shape) for buffer in ("mean", "origin", "peak")}
        first |= {f"{module}.count": torch.tensor(0), f"{module}.variance": torch.ones(shape)}
    for key in {"agent"} if old["algorithm"] == "mbpo_reacher" else {"agent", "target"} & parts.keys():
        parts[key] = first | parts[key]
    parts["discounted"] = parts.get("discounted", torch.zeros(old["settings"]["num_envs"])).numpy()


def curves(path: Path, progress: dict[str, Any]) -> str:
    """The whole rows of metrics.csv up to the checkpoint. A killed run logged more."""
    text = path.read_text("utf-8-sig", "replace") if path.exists() else ""
    rows = re.findall(r"(?m)^\d+,[\d.]+,.+,-?\d[-+.\deE]*\n", text)
    rows = [row for row in rows if int(row.partition(",")[0]) <= progress["step"]]
    return "".join(["step,seconds,tag,value\n", *rows[: progress.get("metrics_rows") or None]])


def generators(old: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1 neither seeded nor saved those of Python and numpy."""
    seed = old["settings"]["seed"]
    kind, words, *rest = old.get("numpy_rng") or np.random.RandomState(seed).get_state()
    states = {"python": old.get("python_rng") or random.Random(seed).getstate(), "cpu": old["torch_rng"]}
    states["numpy"] = (kind, np.array(words, np.uint32), *rest)
    for device in ("cuda", "mps"):
        if saved := old.get(f"{device}_rng"):
            name = old["settings"]["device"] if old["settings"]["device"].startswith(device) else device
            states[name] = saved[int(name.partition(":")[2] or 0) % len(saved)]
    return states


def converted(old: dict[str, Any], folder: Path) -> dict[str, Any]:
    settings, before = old["settings"], old["progress"]
    if settings.get("precision") == "auto":  # Release 0.1 did not store what that meant.
        settings["precision"] = "fp32"
    if "observation_size" in old["spaces"]:
        add_normalizers(old)
    run = {"edited_args": {}, "generators": generators(old), "curves": curves(folder / "metrics.csv", before)}
    progress = {name: value for name, value in before.items() if not name.startswith("metrics_")}
    for name, dtype in (("returns", np.float64), ("lengths", np.int64)):
        (block,) = before[name]
        progress[name] = np.zeros(settings["num_envs"], dtype) if block is None else block.numpy()
    if isinstance(before["recent_returns"], list):
        progress["recent_returns"] = deque(before["recent_returns"], 100)
    progress["trained"] = bool(before["losses"]) or ",losses/" in str(run["curves"])
    named = RUN_NAME.search(folder.resolve().name)
    origin = {"source": "", "start": "", "hash": named[1] if named else short_id(str(settings))} | read_origin(folder)
    new = {key: old[key] for key in MODEL_KEYS} | {"format": 2, "trained": progress["trained"], "origin": origin}
    return new | {"state": state(old["state"], settings), "run": as_data(run | {"progress": progress})}


def read(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch would not look
                raise ValueError("a checksum is wrong")
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if saved["format"] > 2:
            raise ValueError(f"it has format {saved['format']}, of a later release")
    except Exception as error:
        raise BadInput(f"cannot read {path} as a model or checkpoint: {' '.join(str(error).split())[:200]}") from None
    return dict(saved)


def upgrade_file(path: Path) -> bool:
    old, lock = read(path), path.with_name(".lock")
    if old["format"] == 2 or "state" not in old or path.name.endswith(".format1.pt"):
        return False
    try:
        with filelock.FileLock(lock, timeout=0) if lock.exists() else nullcontext(), replacing(path.parent) as drafts:
            with (drafts / path.name).open("wb") as file:
                torch.save(converted(old, path.parent), file)
                os.fsync(file.fileno())
            path.replace(path.with_suffix(".format1.pt"))
    except filelock.Timeout:
        raise BadInput(f"{path.parent} is in use: pause its run first") from None
    return True


def upgrade(path: Path) -> list[Path]:
    """Convert a file, or the checkpoints anywhere under a folder. It gives the files that changed."""
    if not path.exists():
        raise BadInput(f"no such file or folder: {path}")
    files = sorted(file for name in STATE_FILES for file in path.rglob(name)) if path.is_dir() else [path]
    return [file for file in files if file.suffix != ".json" and upgrade_file(file)]


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("onefile-rl upgrade", description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, metavar="RUN_OR_FILE", help="a file, a run, or a folder of runs")
    paths = parser.parse_args(words).paths

    def upgrade_all() -> int:
        for path in paths:
            changed = upgrade(path.expanduser())
            print("\n".join(f"upgraded {file}" for file in changed) or f"{path} needs no upgrade")
        return 0

    return exit_code(upgrade_all)
