"""The record that each job leaves, and whether a run that it finished is still its result."""

import glob
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from onefile_rl.files import write_atomically
from onefile_rl.runs import read_inputs, read_json, read_origin
from onefile_rl.sweep import inputs
from onefile_rl.sweep.jobs import Job, content_id
from onefile_rl.sweep.watcher.sitecustomize import file_digest

FORMAT = 2


class Standing(NamedTuple):
    folder: Path | None  # of the finished run that is the job's result
    changes: list[str]  # if there is none: what has changed since its latest one


def read_record(job: Job) -> dict[str, Any]:
    """`run` is its latest attempt's folder, and `finished` has the device of each run that it ever finished."""
    for path in (job.file(".json"), job.file("").with_name(f"{job.old_name}.json")):
        try:
            record = read_json(path)
        except OSError, ValueError:
            continue
        if record.get("format") == 1:
            device = job.given.get("device") or record.get("device")
            record["finished"] = {record["run"]: device} if record["state"] == "finished" and record["run"] else {}
        return record | {"log": str(path.with_suffix(".log"))}
    return {"state": "unfinished", "run": None, "finished": {}}


def write_record(job: Job, **changes: Any) -> None:
    record = read_record(job) | changes | {"format": FORMAT, "replaces": job.old_name}
    record.pop("log", None)
    write_atomically(job.file(".json"), json.dumps(record))


def folder_of(job: Job, record: dict[str, Any]) -> Path | None:
    return Path(job.log_dir, record["run"]) if record.get("run") else None


def settle(job: Job) -> Path | None:
    """Move what the latest attempt's trail shows into the run's folder and the job's record. Gives that folder."""
    folder = inputs.run_folder(job.file(".trail"))
    if folder:
        record = read_record(job)
        inputs.keep(job, folder, record.get("began", 0))
        run = folder.name if folder.parent.resolve() == Path(job.log_dir).resolve() else str(folder)
        if (folder / "result.json").exists():
            record["finished"][run] = record.get("device")
        write_record(job, run=run, finished=record["finished"])
    job.file(".trail").unlink(missing_ok=True)
    return folder


def standing(job: Job, known: dict[str, str]) -> Standing:
    """`known` keeps files' digests from one job to the next."""
    latest: list[str] = []
    for run, device in reversed(read_record(job)["finished"].items()):
        folder = Path(job.log_dir, run)
        if not (folder / "result.json").exists():
            continue
        try:
            changes = list(changes_since(job, folder, device, known))
        except (OSError, ValueError) as error:
            changes = [f"{folder} ({error})"]
        if not changes:
            return Standing(folder, [])
        latest = latest or changes
    return Standing(None, latest)


def changes_since(job: Job, folder: Path, device: list[str] | None, known: dict[str, str]) -> Iterator[str]:
    if device != job.value("device") and "precision" in read_json(folder / "config.json"):
        yield "--device, which sets the precision"
    if (folder / "inputs.json").exists():
        yield from inputs.changed(read_inputs(folder), known)
    elif origin := read_origin(folder):
        yield from changes_since_release_02(job, folder, origin["start"])


def changes_since_release_02(job: Job, folder: Path, start: str) -> Iterator[str]:
    """Such a folder has copies of the user's modules. They are compared, and never run."""
    for copy in folder.rglob("*.py"):
        name = copy.relative_to(folder)
        places = (Path(place, name) for place in [*job.search_path(), ""])
        current = next(filter(Path.is_file, places), None)
        if name != Path("script.py") and current and file_digest(str(current)) != file_digest(str(copy)):
            yield str(name)
    for path in filter(Path.is_file, job.paths("init-from")):
        if not content_id(path.absolute(), path.stat().st_mtime_ns).startswith(start):
            yield str(path)


def earlier_code(job: Job) -> Path | None:
    """The newest snapshot of the job's script, with other code, that began this job."""
    snapshots = Path(job.log_dir, "sweep", "scripts").glob(f"*/{glob.escape(Path(job.script).name)}")
    for snapshot in sorted(snapshots, key=os.path.getmtime, reverse=True):
        if (then := job.named(snapshot.read_bytes())).name != job.name:
            record = read_record(then)
            if record["finished"] or record["state"] in ("paused", "running"):
                return snapshot
    return None


def first_threads(job: Job) -> list[str] | None:
    """The --threads that an unfinished run began with. With another number it might round differently."""
    record = read_record(job)
    return record.get("threads") if record["state"] in ("paused", "running") else None
