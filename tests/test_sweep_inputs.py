"""The files that a run reads are among its inputs: a finished run is current only while they stay as they were."""

import json
import os
import shutil
import subprocess

import pytest
from harness import ROOT
from test_sweep_helpers import command, here, home, sweep, wait_until  # noqa: F401

# ruff: noqa: F811
WORDS = ["--scripts", "stand_in.py", "--envs", "shop:Shop-v0", "--no-check"]
READERS = {
    "open": "float(open('data/' + 'price.txt').read())",
    "a folder's files": "sum(float(path.read_text()) for path in pathlib.Path('data').iterdir())",
    "another Python": "float(output([sys.executable, '-c', 'print(open(\"data/price.txt\").read())']))",
    "compiled code, by its name": "float(output(['cat', 'data/price.txt']))",
    "compiled code, after a look": "os.path.exists('data/' + 'price.txt') and float(output('cat data/*', shell=True))",
    "compiled code, by --env-kwargs": "float(output('cat data/*', shell=True))",
}


def open_shop(home, pay):
    (home / "data").mkdir()
    (home / "data" / "price.txt").write_text("1")
    imports = "import os, pathlib, sys\nfrom subprocess import check_output as output"
    (home / "shop.py").write_text(f"{imports}\ndef pay():\n    return {pay}\n")


def scores(home):
    return sorted(json.loads(path.read_text())["return_mean"] for path in home.glob("runs/*/result.json"))


@pytest.mark.parametrize("reader", READERS)
def test_a_run_is_done_again_once_its_data_changes(here, home, reader):
    open_shop(home, READERS[reader])
    words = [*WORDS, "--", "--env-kwargs", json.dumps({"file": "data/price.txt" * ("kwargs" in reader)})]
    assert here(*words)[0] == here(*words)[0] == 0 and scores(home) == [1]
    (home / "data" / "price.txt").write_text("100")
    code, _, err = here(*words)
    assert (code, scores(home)) == (0, [1, 100]) and "this has changed: data/price.txt" in err
    assert "stand_in 1 100.0" in " ".join(err.split())
    (home / "data" / "price.txt").write_text("1")
    assert "stand_in 1 1.00" in " ".join(here(*words)[2].split()) and scores(home) == [1, 100]


@pytest.mark.parametrize("edited", ["robot/parts/arm.xml", "robot/shapes/my hand.obj"])
def test_what_a_mujoco_model_includes_is_an_input(here, home, edited):
    open_shop(home, "__import__('mujoco').MjModel.from_xml_path('robot/scene.xml').body_mass.sum()")
    files = {
        "robot/scene.xml": '<mujoco><compiler meshdir="shapes"/><include file="parts/arm.xml"/></mujoco>',
        "robot/parts/arm.xml": '<mujoco><asset><mesh name="hand" file="my hand.obj"/></asset>'
        '<worldbody><body><geom type="mesh" mesh="hand" density="6"/></body></worldbody></mujoco>',
        "robot/shapes/my hand.obj": "v 0 0 0\nv 6 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n",
        "robot/notes.txt": "",
    }
    for name, text in files.items():
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text(text)
    here(*WORDS)
    (home / "robot" / "notes.txt").write_text("no input")
    assert "of which 1 are finished" in here(*WORDS)[2]
    (home / edited).write_text(files[edited].replace("6", "12"))
    assert f"this has changed: {edited}" in here(*WORDS)[2] and scores(home) == pytest.approx([6, 12])


def test_a_new_build_of_an_installed_environment_is_a_change(here, home, monkeypatch):
    info = home / "site-packages" / "store-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: store\nVersion: 1\n")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setenv("PYTHONPATH", str(info.parent))
    for price in (1, 100):
        (info.parent / "store.py").write_text(f"def pay():\n    return {price}\n")
        (info / "RECORD").write_text(f"store.py,sha256={price},\nstore-1.dist-info/RECORD,,\n")
        here("--scripts", "stand_in.py", "--envs", "store:Store-v0", "--no-check")
    assert scores(home) == [1, 100]


def test_a_new_file_in_a_folder_that_is_read_whole_is_a_change(here, home):
    open_shop(home, READERS["a folder's files"])
    here(*WORDS)
    (home / "data" / "more.txt").write_text("2")
    assert "this has changed: data/*.txt" in here(*WORDS)[2] and scores(home) == [1, 3]


def test_what_an_environment_writes_is_no_input(here, home):
    open_shop(home, "open('log', 'a').write('x') + len(open('log').read()) + os.system('echo x >> ' + 'trace')")
    assert here(*WORDS, "--seeds", 1, 2)[:2] == here(*WORDS, "--seeds", 1, 2)[:2] == (0, "2 finished\n")
    assert len(scores(home)) == 2
    assert {name for path in home.glob("runs/*/inputs.json") for name in json.loads(path.read_text())} == {"shop.py"}


def test_what_a_compiler_loads_from_its_cache_is_no_input(here, home):
    (home / "kernel.py").write_text("")
    os.utime(home / "kernel.py", (0, 0))
    load = "exec(compile('', 'kernel' + '.py', 'exec'))"
    open_shop(home, f"exec({load!r}, {{'__name__': 'torch._inductor.codecache'}}) or 1")
    assert here(*WORDS)[0] == 0 and list(json.loads(next(home.glob("runs/*/inputs.json")).read_text())) == ["shop.py"]


def test_seeds_from_before_and_after_a_change_are_not_pooled(here, home):
    open_shop(home, READERS["open"])
    here(*WORDS, "--seeds", 1)
    (home / "data" / "price.txt").write_text("100")
    here(*WORDS, "--seeds", 2)
    printed = sweep("runs", cwd=home, tool="report").stdout
    assert "| 100.0 |" in printed and "50.5" not in printed and "different versions of data/price.txt" in printed


def test_a_paused_run_does_not_go_on_with_other_data(here, home):
    open_shop(home, READERS["open"])
    words = [*WORDS, "--", "--wait-for", "go"]
    process = subprocess.Popen(command(*words), cwd=home)
    wait_until(lambda: list(home.glob("runs/*/started")))
    process.terminate()
    assert process.wait() == 75
    (home / "data" / "price.txt").write_text("100")
    (home / "go").touch()
    assert here(*words)[0] == 0
    (result,) = (json.loads(path.read_text()) for path in home.glob("runs/*/result.json"))
    assert not result["flags"]["resumed"] and len(list(home.glob("runs/stale-*/checkpoint.pt"))) == 1


def test_a_project_may_move(here, home, monkeypatch):
    open_shop(home, READERS["open"])
    here(*WORDS)
    monkeypatch.chdir(home.rename(home.with_name("moved")))
    assert "of which 1 are finished" in here(*WORDS)[2]


def test_a_real_run_sees_new_data_and_has_the_hash_of_one_started_by_hand(home):
    (home / "price.txt").write_text("1")
    (home / "shop.py").write_text(
        "import gymnasium as gym\n"
        "def make(**_):\n"
        "    price = float(open('price' + '.txt').read())\n"
        "    return gym.wrappers.TransformReward(gym.make('CartPole-v1').unwrapped, lambda _: price)\n"
        "gym.register('Shop-v0', make, max_episode_steps=5)\n"
    )
    flags = "--env-id shop:Shop-v0 --total-timesteps 16 --num-envs 1 --num-steps 16 --eval-episodes 1 --no-compile"
    words = ["--scripts", "ppo_lunarlander", "--no-check", "--", *flags.split()]
    assert sweep(*words, cwd=home, environment=os.environ).returncode == 0
    (inputs,) = home.glob("runs/*/inputs.json")
    assert list(json.loads(inputs.read_text())) == ["price.txt", "shop.py"]
    (home / "price.txt").write_text("100")
    pasted = sweep("--dry-run", *words, cwd=home, environment=os.environ).stdout
    by_hand = json.loads(subprocess.run(pasted, shell=True, cwd=home, capture_output=True).stdout)
    assert (scores(home), by_hand["folder"]) == ([5, 500], f"{inputs.parent}.2")


@pytest.mark.parametrize("flags", ["--dry-run -- --config theirs/config.json", "--no-check -- --resume theirs"])
def test_a_module_that_came_with_a_stored_run_is_not_run(here, home, flags):
    (home / "theirs").mkdir()
    (home / "theirs" / "config.json").write_text('{"env_id": "gift:Gift-v0"}')
    shutil.copy(ROOT / "algos" / "ppo_lunarlander.py", home)
    for folder in (home, home / "theirs"):
        (folder / "gift.py").write_text("open('opened', 'w')")
    code, out, err = here("--scripts", "ppo_lunarlander.py", *flags.split())
    assert code and "would run the module gift" in out + err and not (home / "opened").exists()


def test_nothing_is_imported_from_a_log_folder(here, home):
    here("--scripts", "stand_in.py", "--no-check")
    (snapshot,) = home.glob("runs/sweep/scripts/*/stand_in.py")
    snapshot.with_name("argparse.py").write_text("raise SystemExit('a planted module ran')")
    assert here("--scripts", "stand_in.py", "--no-check", "--seeds", 2)[:2] == (0, "1 finished\n")
