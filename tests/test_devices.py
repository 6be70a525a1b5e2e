"""GPUs, clusters and Weights & Biases, as far as they can be checked on any machine."""

import errno
import fcntl
import json
import signal
import struct
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import ATARI, Process, logged, warned
from test_resume import settings as stateful

STAND_IN = Path(__file__).with_name("second_device.py")
pytestmark = pytest.mark.cpu


def on(script, device, fault="0", **changes):
    words = [script.path, *script.flags(**stateful(script, device=device, **changes))]
    return Process(STAND_IN, words, environment={"TOY_FAULT": fault}).wait()


@pytest.mark.shared("ppo_recurrent", "mbpo_reacher")
def test_a_run_moves_between_devices(script):
    """The stand-in refuses to be saved, so this also shows that checkpoints hold only CPU tensors."""
    short = {"total_timesteps": 240, "eval_episodes": 1}
    for device, step in (("gpu", 120), ("cpu", 30), ("gpu", 30)):
        paused = on(script, device, f"{step}:{signal.SIGTERM:d}", **short)
        assert (paused.code, warned(paused.err)) == (75, False), paused.err
    saved = script.module.restore(None, torch.load(script.folder() / "checkpoint.pt")["run"], "run", "cpu", {})
    assert saved["generators"]["gpu:0"].tolist() == [7]
    last = on(script, "gpu", **short)
    assert (last.code, warned(last.err)) == (0, False), last.err
    assert json.loads(last.out)["hardware"]["device"] == "gpu"
    moved = script.module.load_agent(script.folder() / "model.pt").state_dict()
    for name, value in script.elsewhere().train(**stateful(script, **short)).agent.state_dict().items():
        assert torch.allclose(moved[name], value, atol=1e-3), name


@pytest.mark.shipped
@pytest.mark.scripts("qrdqn_atari", "ppo_lunarlander")
def test_a_tensor_on_the_wrong_device_is_caught(script):
    fault = {
        "qrdqn_atari": ("torch.arange(args.num_quantiles, device=features.device)", "torch.arange(args.num_quantiles)"),
        "ppo_lunarlander": ("(to_tensor(column, agent) for", "(torch.as_tensor(column) for"),
    }
    failed = on(script.edited(fault[script.name]), "gpu")
    assert (failed.code, "same device" in failed.err) == (1, True), failed.err


@pytest.mark.scripts(*ATARI)
@pytest.mark.shared
def test_precision_is_decided_once_and_stored(script, monkeypatch):
    auto = script.train(total_timesteps=8).folder
    assert script.module.parse_args(["--evaluate", str(auto / "model.pt")]).precision == "fp32"
    assert script.module.parse_args(["--resume", str(auto)]).precision == "fp32"
    assert script.train(total_timesteps=8, precision="bf16").folder.name[-10:] != auto.name[-10:]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for native, expected in ((False, "fp32"), (True, "bf16")):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda emulated, native=native: native or emulated)
        assert script.module.settled(script.args(device="auto")).precision == expected


@pytest.mark.scripts(*ATARI)
def test_auto_keeps_small_networks_off_a_macs_gpu(script, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    picked = {
        name: script.module.settled(script.module.parse_args(["--preset", name, "--device", "auto"])).device
        for name in ("reference", "fast")
    }
    assert picked == {"reference": "mps", "fast": "cpu"}


@pytest.mark.scripts("ppo_lunarlander")
def test_on_cuda_it_asks_for_exact_kernels_and_copies_what_a_graph_gives(script, monkeypatch):
    def state():
        cudnn, cublas = torch.backends.cudnn, torch.backends.cuda.matmul
        exact = torch.are_deterministic_algorithms_enabled(), cudnn.deterministic
        return exact, (cudnn.benchmark, cudnn.allow_tf32, cublas.allow_tf32)

    args, before = script.args(device="cuda", compile=True, cuda_graphs=True), state()
    for exact in (True, False):
        settings = script.module.torch_settings(replace(args, deterministic=exact))
        with warnings.catch_warnings(record=True) as shown, settings:
            assert state() == ((exact,) * 2, (not exact,) * 3)
            warnings.warn("TensorFloat32 tensor cores for float32 matrix multiplication available", stacklevel=1)
        assert state() == before and not shown

    output, asked = torch.zeros(1), {}

    def graph_that_reuses_its_output(graph, inputs, config_patches, **_):
        asked.update(config_patches)
        return lambda rows: (output.copy_(graph(rows)[0]),)

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", graph_that_reuses_its_output)
    function = script.module.compiled(args, lambda rows: {"loss": rows + 1})
    losses = [function(torch.full((1,), float(number)))["loss"] for number in range(3)]
    assert torch.cat(losses).tolist() == [1, 2, 3] and asked["triton.cudagraphs"]


@pytest.mark.scripts("ppo_lunarlander")
def test_without_locks_it_warns_and_leaves_no_stale_one(script, monkeypatch, capsys):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    (script.pause(128, monkeypatch, total_timesteps=256) / ".lock").write_text("1\nanother-host\n")
    code, error = script.main(script.flags(total_timesteps=256), capsys)
    assert (code, "no locks" in error) == (0, True), error


def messages(data):
    """The messages of a LevelDB log: chunks with a header of 7 bytes, in blocks of 32 KiB, after wandb's own 7."""
    position, message = 7, b""
    while position < len(data):
        if -position % 32768 < 7:
            position += -position % 32768
        length, kind = struct.unpack_from("<HB", data, position + 4)
        message += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole message, or the last part of one
            yield message
            message = b""


def tracked(folder):
    """What wandb wrote offline for each start of a run: its records, by kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        records = {}
        for record in map(Record.FromString, messages(path.read_bytes())):
            kind = record.WhichOneof("record_type")
            records.setdefault(kind, []).append(getattr(record, kind))
        yield records


@pytest.mark.scripts("ppo_lunarlander")
def test_track(script, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    words = script.flags(total_timesteps=384, track=True, wandb_project_name="paper", wandb_entity="lab")
    assert script.run([*words, "--max-minutes", 1e-9], environment=offline).code == 75
    assert script.run(words, environment=offline).code == 0
    starts, points = list(tracked(script.folder())), []
    names = {(run.entity, run.project, run.run_id) for records in starts for run in records["run"]}
    assert len(starts) == 2 and len(names) == 1 and next(iter(names))[:2] == ("lab", "paper")
    for records in starts:
        assert records["exit"][0].exit_code == 0, "A pause is no failure."
        assert ("*", "global_step") in [(metric.glob_name, metric.step_metric) for metric in records["metric"]]
        points += [{"/".join(i.nested_key) or i.key: i.value_json for i in row.item} for row in records["history"]]
    lengths = [float(point["charts/episodic_length"]) for point in points if "charts/episodic_length" in point]
    assert lengths == logged(script.folder(), "charts/episodic_length") and points[-1]["global_step"] == "384"

    again = script.elsewhere().train(total_timesteps=384).folder
    assert again.name == script.folder().name, "As if the run had been deleted and made again."
    assert json.loads((again / "origin.json").read_text())["id"] != next(iter(names))[2]


@pytest.mark.scripts("ppo_lunarlander")
def test_track_sends_each_point_once_after_a_crash(script, monkeypatch):
    tracker, record = mock.Mock(**{"finish.return_value": None}), script.module.Run.record
    monkeypatch.setattr("wandb.init", lambda **_: tracker)
    options = {"total_timesteps": 512, "track": True}
    script.pause(128, monkeypatch, **options)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(script.module.Run, "record", lambda run, step: record(run, step) or 1 / (run.step < 400))
        script.train(**options)
    rows = (script.train(**options).folder / "metrics.csv").read_text().splitlines()[1:]
    assert [call.kwargs["step"] for call in tracker.log.call_args_list] == list(range(len(rows)))
