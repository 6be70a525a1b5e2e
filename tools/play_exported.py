"""Export each shipped model, and play its final evaluation in onnxruntime.

python tools/play_exported.py [script ...]
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onefile_rl.check import load_script
from onefile_rl.export import command, files
from onefile_rl.runs import read_json
from onefile_rl.scripts import ALGOS, BENCHMARK
from onefile_rl.tables import Cell, Table


class Exported:
    """Acts by the file alone."""

    def __init__(self, path: Path, inputs: dict[str, Any]) -> None:
        self.run, self.inputs, self.memory = files.load(path), inputs, list[np.ndarray]()

    def act(self, observations: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
        if infos[0]["episode_start"] and "memory" in self.inputs:
            self.memory = [np.zeros((1, *self.inputs["memory"]["shape"][1:]), np.float32)]
        feed = {name: np.array([infos[0][name]]) for name in self.inputs.keys() - {"observations", "memory"}}
        feed |= {"observations": observations} | ({"memory": self.memory[0]} if self.memory else {})
        actions, *self.memory = self.run(feed)
        return actions


def row(model: Path) -> list[Cell]:
    settings = torch.load(model, weights_only=True)["settings"]
    (run,) = (path.parent for path in model.parent.glob("*/config.json") if read_json(path) == settings)
    flags, name = ["--env-id", settings["env_id"]], model.parent.name
    with tempfile.TemporaryDirectory() as folder:
        answer = command.export(model, Path(folder, "policy.onnx"), None, flags)
        agent = Exported(Path(answer["file"]), answer["inputs"])
    script = load_script(ALGOS / f"{name}.py")
    args = script.parse_args(["--evaluate", str(model), *flags])
    with script.make_env(args, evaluation=True) as env:
        seeds = range(args.eval_seed, args.eval_seed + args.eval_episodes)
        score = float(np.mean([script.play(args, agent, env, seed, None)["return"] for seed in seeds]))
    return [name, args.eval_episodes, read_json(run / "result.json")["return_mean"], score]


if __name__ == "__main__":
    models = sorted(BENCHMARK.glob("results/*/model.pt"))
    rows = [row(model) for model in models if model.parent.name in sys.argv[1:] or not sys.argv[1:]]
    print(Table(["Script", "Episodes", "Published", "In onnxruntime"], rows).markdown())
