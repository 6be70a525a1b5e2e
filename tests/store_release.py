"""Stores a release's flags, functions and files in tests/fixtures/<version>, for every later one to be tested on.

python tests/store_release.py
"""

import functools
import inspect
import json
import os
import shutil
import tempfile
import tomllib
from pathlib import Path
from unittest import mock

import pytest
from harness import ALL, ROOT, Script
from test_formats import FIXTURES, SHOWN, parameters_of
from test_resume import settings as stateful
from test_stored_files import SWEEP, TUNE
from test_sweep_helpers import sweep


def as_given(path, absolute=os.path.abspath):
    """Keeps this machine's folders out of the stored settings."""
    return path if path in ("scored", "halfway") else absolute(path)


def interface(script):
    found = {}
    for name in sorted(SHOWN):
        item = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), script.module)
        if item is not None:
            found[name] = parameters_of(item) if inspect.isfunction(item) or name in ("Agent", "Envs") else None
    return found


def store_runs(out):
    """For each script, a finished run and one that is paused half-way."""
    flags, names = {}, {}
    for name in ALL:
        script = Script(name, ROOT / "algos" / f"{name}.py", Path("scored"))
        flags[name], names[name] = vars(script.module.Args()), interface(script)
        options = stateful(script, keep_checkpoint=False)
        script.train(**options)
        script.elsewhere("halfway").pause(250, pytest.MonkeyPatch(), **options)
    for file, values in (("flags.json", flags), ("interface.json", names)):
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in values.items())
        (out / file).write_text(f"{{\n{lines}\n}}\n")
    unread = ("events.*", ".lock", "best.pt", "script.py")
    shutil.copytree("scored", out / "scored", ignore=shutil.ignore_patterns(*unread))
    shutil.copytree("halfway", "kept", ignore=shutil.ignore_patterns(*unread, "model.pt"))
    for folder in Path("kept").iterdir():  # Zipped, since a replay is mostly empty.
        shutil.make_archive(out / "halfway" / folder.name, "zip", folder)


def store_sweeps(out):
    """A sweep with two runs finished and two failed, and a study of three trials."""
    home = Path("sweeps")
    home.mkdir()
    shutil.copy(ROOT / "tests" / "stand_in.py", home)
    (home / "space.toml").write_text("rate = { low = 0, high = 10 }\n")
    assert sweep(*SWEEP, cwd=home).returncode == 1
    assert sweep(*TUNE, "--trials", 3, cwd=home, tool="tune").returncode == 0
    unread = shutil.ignore_patterns("*-seed*.log", "*.lock", "importance.*", "calls")
    shutil.copytree(home, out / "sweeps", ignore=unread)


if __name__ == "__main__":
    out = FIXTURES / tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    out.mkdir()  # A release's fixtures are never made again.
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        with mock.patch("os.path.abspath", as_given):
            store_runs(out)
        store_sweeps(out)
