"""Play a saved FQF, IQN, QR-DQN or Rainbow model, and record the game beside each action's return distribution."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from onefile_rl.scripts import ALGOS

NAMES = {"fqf_atari": "FQF", "iqn_atari": "IQN", "qrdqn_atari": "QR-DQN", "rainbow_atari": "Rainbow"}


class Moment(NamedTuple):
    picture: np.ndarray
    edges: np.ndarray  # [A, N + 1], cumulative probabilities from 0 to 1
    returns: np.ndarray  # [A, N], the return between each two edges
    action: int


@torch.no_grad()
def staircases(agent: Any, observation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each action's quantile function, as a Moment's `edges` and `returns`."""
    features = agent.encoder(torch.from_numpy(np.array([observation])))
    if hasattr(agent, "atoms"):
        edges = torch.nn.functional.pad(agent.logits(features)[0].softmax(dim=0).cumsum(dim=0).T, (1, 0))
        return edges.numpy(), agent.atoms.expand(len(edges), -1).numpy()
    if hasattr(agent, "embedding"):
        edges = agent.propose(features)[0] if hasattr(agent, "propose") else torch.linspace(0, 1, 33)[None]
        returns = agent.quantiles(features, (edges[:, :-1] + edges[:, 1:]) / 2)[0].T
    else:
        returns = agent.quantiles(features)[0].T
        edges = torch.linspace(0, 1, returns.shape[1] + 1)[None]
    return edges.expand(len(returns), -1).numpy(), returns.numpy()


def play(script: Any, agent: Any, seed: int, steps: int) -> list[Moment]:
    moments = []
    with closing(script.make_env(agent.args, film=True)) as env:
        observation, _ = env.reset(seed=seed)
        for _ in range(steps):
            action = int(agent.act(np.array([observation]))[0])
            moments.append(Moment(script.picture(env), *staircases(agent, observation), action))
            observation, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                break
    return moments


def action_names(script: Any, agent: Any) -> list[str]:
    options = script.emulator_options(agent.args)
    if not options:
        return [f"action {index}" for index in range(agent.num_actions)]
    env = script.ale_py.AtariEnv(options["game"], full_action_space=options.get("full_action_space", False))
    return list(env.get_action_meanings())


def record(moments: list[Moment], names: list[str], method: str, path: Path) -> None:
    from moviepy.video.io.ffmpeg_writer import FFMPEG_VideoWriter

    figure = Figure((9.6, 4.4), dpi=100, layout="constrained")
    canvas, (game, chart) = FigureCanvasAgg(figure), figure.subplots(1, 2, width_ratios=(2, 3))
    game.set_axis_off()
    screen = game.imshow(moments[0].picture, interpolation="nearest")
    # Rainbow's outer atoms hold next to nothing, and would flatten the rest.
    shown = np.concatenate([each.returns[np.diff(each.edges) > 0.005] for each in moments])
    low, high = np.percentile(shown, [0.1, 99.9]).tolist()
    chart.set(xlim=(0, 1), ylim=(low - 0.1, high + 0.1), xlabel="Fraction of outcomes", ylabel="Discounted return")
    chart.set_title(f"{method}: chosen action in bold" + ", fractions in grey" * (method == "FQF"))
    colours = colormaps["tab10" if len(names) <= 10 else "tab20"]
    stairs = [chart.stairs([0], [0, 1], baseline=None, color=colours(i), label=name) for i, name in enumerate(names)]
    marks = chart.vlines([], 0, 1, color="0.8", zorder=0, transform=chart.get_xaxis_transform())
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    canvas.draw()
    figure.set_layout_engine("none")
    with FFMPEG_VideoWriter(str(path), canvas.get_width_height(), 15) as video:
        for moment in moments:
            screen.set_data(moment.picture)
            for index, line in enumerate(stairs):
                line.set_data(moment.returns[index], np.maximum.accumulate(moment.edges[index]))
                line.set(linewidth=3 if index == moment.action else 1, zorder=2 + (index == moment.action))
            if method == "FQF":
                marks.set_segments([[(edge, 0), (edge, 1)] for edge in moment.edges[0, 1:-1]])
            canvas.draw()
            video.write_frame(np.asarray(canvas.buffer_rgba())[..., :3])


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("onefile-rl distributions", description=__doc__)
    parser.add_argument("model", type=Path, help="a model.pt")
    parser.add_argument("--out", type=Path, default=Path("distributions.mp4"), help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=600, help="the most steps to play, up to 10,000; default: 600")
    parser.add_argument("--seed", type=int, default=10_000, help="the game's seed; default: %(default)s")
    options = parser.parse_args(words)
    if not (0 < options.steps <= 10_000 and 0 <= options.seed < 10**9):
        parser.error("--steps must be from 1 to 10,000, and --seed from 0 to 1e9")
    if options.out.suffix != ".mp4" or not options.out.parent.is_dir():
        parser.error(f"--out must be an .mp4 file in a folder that exists, not {options.out}")
    try:
        algorithm = str(torch.load(options.model, weights_only=True, mmap=True)["algorithm"])
    except Exception:
        parser.error(f"{options.model} is missing, damaged, or not a saved model")
    if algorithm not in NAMES:
        parser.error(f"{algorithm} learns no distribution; give a model of {', '.join(NAMES)}")
    sys.path.insert(0, str(ALGOS))
    script = importlib.import_module(algorithm)
    try:
        agent = script.load_agent(options.model)
        moments = play(script, agent, options.seed, options.steps)
    except script.BadInput as error:
        parser.error(str(error))
    record(moments, action_names(script, agent), NAMES[algorithm], options.out.absolute())
    print(options.out)
    return 0
