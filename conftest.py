"""Runs each test once for every script it applies to, or for one edited copy (--script and --like).

It is not in tests/, where pytest would not find these options when the copy lies in the project's root.
"""

import os
import shlex
from pathlib import Path

import pytest
import torch
import tyro
from harness import ALL, ROOT, Script

STAND_INS = ("fqf_atari", "ppo_lunarlander")  # the scripts on which tests marked `shared` run, without --slow


def pytest_addoption(parser):
    parser.addoption("--script", type=Path, help="test this edited copy, and nothing else")
    parser.addoption("--like", choices=ALL, help="the script that it was copied from")
    parser.addoption(
        "--copy-flags", default="", help='flags for every run of the copy, as in --copy-flags="--no-shift"'
    )
    parser.addoption("--device", default="cpu", help="train on this device")
    parser.addoption("--slow", action="store_true", help="run the slow tests too")


def pytest_configure(config):
    torch.set_num_threads(1)  # Workers share the cores, and threads that wait for each other would spin.
    config.addinivalue_line("markers", "scripts(*names): the scripts that a test applies to; all if unmarked")
    config.addinivalue_line("markers", "shared(*names): tests shared code, so the stand-ins and these stand for all")
    copy = config.getoption("script")
    if bool(copy) != bool(config.getoption("like")):
        raise pytest.UsageError("--script and --like go together")
    if copy and not copy.is_file():
        raise pytest.UsageError(f"no such script: {copy}")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores while Slurm runs, since its tests wait for minutes."""
    return os.cpu_count() + 1 if "ONEFILE_RL_TEST_SLURM_CONF" in os.environ else None


def pytest_generate_tests(metafunc):
    if "script" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("scripts")
        metafunc.parametrize("script", marker.args if marker else ALL, indirect=True)


def pytest_collection_modifyitems(config, items):
    like = config.getoption("like")
    kept, dropped = [], []
    for item in items:
        name = item.callspec.params.get("script") if hasattr(item, "callspec") else None
        marks = {marker.name for marker in item.iter_markers()}
        shared = item.get_closest_marker("shared")
        wanted = not like or (name == like and "shipped" not in marks)
        wanted &= config.getoption("slow") or "slow" not in marks
        wanted &= bool(like or config.getoption("slow") or not shared or name in (None, *STAND_INS, *shared.args))
        wanted &= config.getoption("device") == "cpu" or "cpu" not in marks
        wanted &= config.getoption("device").startswith("cuda") or config.getoption("slow") or "cuda" not in marks
        (kept if wanted else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.fixture
def script(request, tmp_path):
    path = request.config.getoption("script") or ROOT / "algos" / f"{request.param}.py"
    path = (request.config.invocation_params.dir / path).resolve()
    script = Script(request.param, path, tmp_path / "runs", {"device": request.config.getoption("device")})
    if words := shlex.split(request.config.getoption("copy_flags")):
        parsed = vars(tyro.cli(script.module.Args, args=words))
        names = [word.partition("=")[0][2:].replace("-", "_") for word in words if word.startswith("--")]
        script.always |= {name: parsed[name] for name in parsed if name in names or f"no_{name}" in names}
    return script
