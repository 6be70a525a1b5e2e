"""What only a real GPU can show: its compiled code, CUDA graphs, and cuDNN's kernels at the presets' sizes."""

import json
import re
import signal

import pytest
from harness import ATARI, Finished, as_flags, curves, same_weights
from test_resume import LOST, settings

pytestmark = pytest.mark.cuda
needs_cuda = pytest.mark.skipif("not config.getoption('device').startswith('cuda')", reason="this needs --device cuda")
with_and_without_graphs = pytest.mark.parametrize(
    "cuda_graphs", [pytest.param(False, id="compiled"), pytest.param(True, id="graphs", marks=needs_cuda)]
)


def finish(script, words, **options):
    run = script.run(words, **options)
    assert run.code == 0, run.err
    assert not re.search("uncompiled|skipping cudagraphs|deterministic implementation|TensorFloat32", run.err), run.err
    return Finished(script, script.folder(), json.loads(run.out))


@with_and_without_graphs
def test_compiled_code_learns_a_known_value(script, cuda_graphs):
    run = finish(script, script.flags("Loop", compile=True, cuda_graphs=cuda_graphs))
    state, worth = (0, 9) if script.name == "ppo_recurrent" else (1, 10)  # With no memory, it knows only the start.
    assert run.value(state) == pytest.approx(worth, abs=0.5)


@with_and_without_graphs
def test_compiled_code_resumes_exactly(script, cuda_graphs):
    changes, other = settings(script, compile=True, cuda_graphs=cuda_graphs), script.elsewhere()
    unbroken = finish(other, other.flags(**changes))
    assert script.run(script.flags(**changes), environment={"TOY_FAULT": f"250:{signal.SIGTERM:d}"}).code == 75
    assert same_weights(finish(script, script.flags(**changes)).folder, unbroken.folder), LOST


@pytest.mark.scripts(*ATARI)
@pytest.mark.parametrize("preset", ["reference", "fast"])
def test_a_preset_repeats_on_pong(script, preset):
    short = {"preset": preset, "device": script.always["device"], "total_timesteps": 2048}
    short |= {"eval_episodes": 1, "eval_max_steps": 20, "log_every": 512}
    short |= {"learning_starts": 1024, "buffer_size": 4096} if hasattr(script.args(), "buffer_size") else {}
    first, second = (finish(each, as_flags(short | {"log_dir": each.log_dir})) for each in (script, script.elsewhere()))
    assert any(tag.startswith("losses/") for _, tag, _ in curves(first.folder))
    assert same_weights(first.folder, second.folder)
