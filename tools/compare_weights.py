"""Train each script briefly at a commit and in the work tree, and say whether the weights are the same, bit for bit.

    python tools/compare_weights.py HEAD                                   # every script
    python tools/compare_weights.py 06c7a27 ppo_lunarlander -- --compile   # flags after -- go to both sides

It exits 1 if any weights differ. Run it after a change that is not meant to change what is learned.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
COMMON = "--seed 1 --device cpu --threads 1 --no-compile --eval-every 0 --eval-episodes 1 --eval-max-steps 5"
# Spelt out on the reference preset, so that retuning a fast preset is no difference.
PIXELS = (
    "--env-id ALE/Breakout-v5 --num-envs 2 --screen-size 42 --conv-filters 8 16 --conv-kernels 4 4 --conv-strides 2 2 "
    "--feature-size 64 --hidden-size 32 --normalize-steps 100 --anneal-fraction 0.5 --total-timesteps 600"
)
Q_LEARNING = (
    f"{PIXELS} --learning-starts 200 --train-frequency 8 --target-network-frequency 50 --buffer-size 400 "
    "--exploration-steps 400 --double-q --dueling --prioritized --n-step 3"
)
CASES = {
    "fqf_atari": f"{Q_LEARNING} --num-quantiles 8 --fraction-lr 1e-5 --no-weigh-targets",
    "iqn_atari": f"{Q_LEARNING} --num-quantiles 8 --noisy",
    "qrdqn_atari": f"{Q_LEARNING} --num-quantiles 8",
    "ddqn_atari": Q_LEARNING,
    "rainbow_atari": Q_LEARNING,
    "a2c_atari": PIXELS,
    "ppo_atari": PIXELS,
    "pqn_atari": PIXELS,
    "dqn_cartpole": "--total-timesteps 1200 --learning-starts 200 --n-step 2 --double-q --dueling",
    "sac_mujoco": "--total-timesteps 300 --learning-starts 200 --n-step 2 --layer-norm",
    "td3_mujoco": "--total-timesteps 300 --learning-starts 200 --n-step 2 --layer-norm",
    "ppo_lunarlander": "--total-timesteps 2048 --num-envs 4 --num-steps 128 --normalize-rewards --anneal-lr",
    "ppo_recurrent": "--total-timesteps 1024 --num-envs 4 --num-steps 128 --normalize-rewards --anneal-lr",
    "sac_her": "--total-timesteps 300 --learning-starts 200 --layer-norm",
    "xqc_mujoco": "--total-timesteps 220 --learning-starts 200 --n-step 2",
    "sac_multitask": "--env-id reach-v3,push-v3 --total-timesteps 400 --learning-starts 200 --normalize-rewards",
    "mbpo_reacher": "--total-timesteps 600 --learning-starts 200 --model-frequency 200 --model-epochs 2",
    "ddqn_metaworld": "--total-timesteps 1200 --learning-starts 600 --gradient-steps 5 --vary-positions --n-step 2",
}


def trained(script: Path, flags: list[str]) -> dict[str, torch.Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(script), *flags, "--log-dir", folder]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            raise SystemExit(f"{script} failed:\n{run.stderr}")
        (model,) = Path(folder).glob("*/model.pt")
        return dict(torch.load(model, weights_only=True)["weights"])


def differing(before: dict[str, torch.Tensor], after: dict[str, torch.Tensor]) -> list[str]:
    same = {name for name in before.keys() & after.keys() if torch.equal(before[name], after[name])}
    return sorted(before.keys() - same)  # A buffer that is new is no difference.


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("scripts", nargs="*", metavar="script", help=f"of {', '.join(CASES)}; default: all")
    split = argv.index("--") if "--" in argv else len(argv)
    options, changed = parser.parse_args(argv[:split]), False
    if unknown := set(options.scripts) - set(CASES):
        parser.error(f"no such script: {', '.join(sorted(unknown))}")
    for name in options.scripts or CASES:
        shown = subprocess.run(["git", "show", f"{options.commit}:algos/{name}.py"], cwd=ROOT, capture_output=True)
        if b"exists on disk, but not in" in shown.stderr:
            print(f"{name}: not in that commit")
            continue
        if shown.returncode:
            parser.error(shown.stderr.decode().strip())
        flags = [*COMMON.split(), *CASES[name].split(), *argv[split + 1 :]]
        with tempfile.TemporaryDirectory() as folder:
            old = Path(folder) / f"{name}.py"
            old.write_bytes(shown.stdout)
            names = differing(trained(old, flags), trained(ROOT / "algos" / f"{name}.py", flags))
        print(f"{name}: {'differs in ' + ', '.join(names) if names else 'the same'}", flush=True)
        changed |= bool(names)
    return int(changed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
