"""A run's inputs: the user's files that it read, with a digest of each. They are in its folder, as inputs.json."""

import contextlib
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from onefile_rl.files import write_atomically
from onefile_rl.runs import read_inputs
from onefile_rl.sweep.jobs import Job
from onefile_rl.sweep.unseen import package_records, unseen_files
from onefile_rl.sweep.watcher.sitecustomize import MAX_VERSIONS, file_digest


def read_trail(path: Path) -> Iterator[tuple[str, Path, str]]:
    """What the watcher noted: events, with their files and digests."""
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):  # a line that is still being written
            event, name, digest = json.loads(line)
            yield event, Path(name), digest


def run_folder(trail: Path) -> Path | None:
    """The folder that the run keeps its curves in, once it has one."""
    written = (path for event, path, _ in read_trail(trail) if event == "write" and path.name == "metrics.csv")
    return next((path.parent for path in written if path.with_name("config.json").exists()), None)


def digest(name: str) -> str:
    """Of a file's content, or for a name such as `levels/*.txt`, of the list of such files."""
    path = Path(name)
    if not path.name.startswith("*") or path.exists():
        return file_digest(name)
    names = sorted(each.name for each in path.parent.glob("*") if each.suffix == path.name[1:] and each.is_file())
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]


def portable(path: Path) -> str:
    """From the current folder where it can be, so that a project may move."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def keep(job: Job, folder: Path, began: float) -> None:
    """Add what the trail shows to the run's inputs. A file that changed under it gets a digest that none can match."""
    rows = list(read_trail(job.file(".trail")))
    modules = {path for event, path, _ in rows if event == "import"}
    data = {path for event, path, _ in rows if event == "read"}
    unseen = {*unseen_files(job, modules, data, began), *package_records(folder)} - {path for _, path, _ in rows}
    rows += [("read", path, file_digest(str(path))) for path in unseen]
    outputs = {path for event, path, _ in rows if event == "write"}
    outputs |= {
        Path(os.path.abspath(path)) for path in job.paths("config", "init-from")
    }  # These are in the job's name.
    listed = {path for event, path, _ in rows if event == "list"}
    versions: dict[str, set[str]] = defaultdict(set)
    patterns = set()
    for event, path, found in rows:
        if event in ("read", "import") and path not in outputs and not path.is_relative_to(folder):
            versions[portable(path)].add(found)
            if event == "read" and path.parent in listed:
                patterns.add(portable(path.with_name(f"*{path.suffix}")))
    versions = {name: found for name, found in versions.items() if len(found) < MAX_VERSIONS}
    versions |= {pattern: {digest(pattern)} for pattern in patterns}
    for name, found in read_inputs(folder).items():
        versions.setdefault(name, set()).update(found.split("+"))
    inputs = {name: "+".join(sorted(versions[name])) for name in sorted(versions)}
    write_atomically(folder / "inputs.json", json.dumps(inputs, indent=2).encode())


def changed(inputs: dict[str, str], known: dict[str, str]) -> list[str]:
    """The inputs that are no longer as they were. `known` keeps digests from one call to the next."""
    known |= {name: digest(name) for name in inputs if name not in known}
    return [name for name, then in inputs.items() if known[name] != then]
