"""The video of a model's return distributions."""

import sys

import imageio_ffmpeg
import numpy as np
import pytest
from harness import QUANTILE

from onefile_rl import cli, distributions

pytestmark = pytest.mark.shipped


def command(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["onefile-rl", "distributions", *map(str, words)])
    monkeypatch.setattr(sys, "path", list(sys.path))
    return cli.main()


@pytest.mark.scripts(*QUANTILE, "rainbow_atari")
def test_it_draws_what_the_agent_acts_by(script, monkeypatch, tmp_path):
    run = script.train("Constant", total_timesteps=8, **{"num_policy_quantiles": 32} if "iqn" in script.name else {})
    frames = run.observations(0)
    edges, returns = distributions.staircases(run.agent, frames[0])
    assert (np.diff(edges) * returns).sum(axis=1).max() == pytest.approx(run.agent.value(frames)[0], abs=1e-4)
    assert command(monkeypatch, run.folder / "model.pt", "--out", tmp_path / "my video.mp4") == 0
    about, *pictures = imageio_ffmpeg.read_frames(str(tmp_path / "my video.mp4"))
    assert (about["size"], len(pictures)) == ((960, 440), 5)


@pytest.mark.scripts("ddqn_atari")
def test_other_files_are_refused(script, monkeypatch, capsys):
    folder = script.train(total_timesteps=8).folder
    for name, cause in (("model.pt", "no distribution"), ("config.json", "not a saved model")):
        with pytest.raises(SystemExit, match="2"):
            command(monkeypatch, folder / name)
        assert cause in capsys.readouterr().err
