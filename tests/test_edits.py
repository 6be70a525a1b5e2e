"""What a change to a script may rely on."""

import collections
import random
import re
import types

import numpy as np
import pytest
import torch
from harness import contents, logged, same_weights
from test_resume import settings as stateful

pytestmark = [pytest.mark.shipped, pytest.mark.scripts("ppo_lunarlander")]
WRAPPERS, STATE = "    # Add wrappers here.\n", '"envs": envs}'
BEFORE_ROLLOUT, AFTER_ROLLOUT = "            rollout = collect(", "            for _ in range(args.update_epochs):\n"
Pair = collections.namedtuple("Pair", "hidden cell")


def before(place, *lines):
    return place, "".join(f"            {line}\n" for line in lines) + place


def round_trip(script, make, change):
    """State that was changed and paused, and a new one restored from that checkpoint."""
    args, agent = script.module.prepare(script.args())
    saved, restored = make(), make()
    with script.module.open_run(args, {"agent": agent, "mine": saved}) as run:
        change(saved)
        run.save_checkpoint()
    with script.module.open_run(args, {"agent": agent, "mine": restored}):
        return saved, restored


def plain(item):
    """With types kept, so that `==` compares them too."""
    if isinstance(item, torch.nn.Module):
        return type(item), plain(dict(item.state_dict()))
    if isinstance(item, torch.Tensor | np.ndarray):
        return type(item), item.dtype, item.tolist()
    if isinstance(item, dict):
        return type(item), [(key, plain(value)) for key, value in item.items()]
    if isinstance(item, list | tuple | collections.deque):
        return type(item), getattr(item, "maxlen", None), [plain(each) for each in item]
    return type(item), item


def test_any_nesting_is_restored(script):
    def make():
        zeros = torch.zeros(2)
        return {
            "fixed": (torch.zeros(2), [np.zeros((2, 3)).T], [torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)]),
            "constant": zeros,
            "rebound": (zeros, zeros),
            "table": {"gone": 1},
            "queue": collections.deque(maxlen=2),
        }

    def change(state):
        state["fixed"][0].add_(1)
        state["fixed"][1][0][:] = np.arange(6).reshape(3, 2)
        state["rebound"] = torch.ones(3), torch.ones(2).long()
        state["later"] = np.arange(3, dtype=np.uint8)[::-1]
        state["table"] = {"a": np.float32(0.1), "b": np.int8(2), 7: collections.deque([[np.ones(1)]], 5)}
        state["queue"].extend([(np.zeros(2), 1.5, "a"), {"b": torch.ones(())}, (np.ones(2), None, True)])

    saved, restored = round_trip(script, make, change)
    assert plain(restored) == plain(saved)


def test_two_names_for_one_thing_stay_together(script):
    def change(state):
        state["first"] = state["second"] = [1, np.ones(2)]

    _, restored = round_trip(script, lambda: {"first": [], "second": []}, change)
    assert restored["first"] is restored["second"] and restored["first"][0] == 1


@pytest.mark.parametrize("make", [random.Random, torch.Generator, types.SimpleNamespace, set, lambda: Pair(1, 2)])
def test_what_cannot_be_restored_is_refused_at_once_by_its_key(script, make):
    with pytest.raises(script.module.BadInput, match=re.escape("['mine']['deep'][0]")):
        round_trip(script, lambda: {"deep": [make()]}, None)
    assert not script.log_dir.exists()


def test_a_late_module_is_refused_by_its_key(script, monkeypatch, capsys):
    growing = before(BEFORE_ROLLOUT, "checkpointed['league'] += [copy.deepcopy(agent)]")
    mine = script.edited((STATE, '"envs": envs, "league": []}'), growing)
    paused = mine.pause(200, monkeypatch)
    stored = contents(paused)
    code, error = mine.main(mine.flags(), capsys)
    assert (code, "['league'][0]" in error, contents(paused)) == (2, True, stored), error


def test_global_generators_are_seeded_saved_and_left_alone(script, monkeypatch):
    mine = script.edited(before(AFTER_ROLLOUT, "rollout.advantage[0] += random.random() + np.random.normal()"))
    options = stateful(script)
    whole = mine.elsewhere().train(**options | {"eval_every": 0})
    mine.pause(200, monkeypatch, **options)
    assert same_weights(mine.train(**options).folder, whole.folder)


@pytest.mark.scripts("ppo_lunarlander", "mbpo_reacher", "ddqn_metaworld", "a2c_atari")
@pytest.mark.shared("ddqn_metaworld")
def test_the_score_is_the_environments_own(script):
    doubled = "    env = gym.wrappers.TransformReward(env, lambda reward: 2 * reward)\n"
    run = script.edited((WRAPPERS, doubled)).train("Constant", {"length": 1, "ends": True})
    assert set(logged(run.folder, "charts/episodic_return")) == set(run.result["returns"]) == {1}
    assert run.value() == pytest.approx(2, abs=0.2), "The wrapper should reach learning."


def test_a_wrapper_with_lasting_state_is_not_resumed_in_silence(script, monkeypatch, capsys):
    mine = script.edited((WRAPPERS, "    env = gym.wrappers.NormalizeReward(env)\n"))
    toy, options = ("Constant", {"length": 8}), {"total_timesteps": 256}
    mine.pause(128, monkeypatch, *toy, **options)  # Every episode has just ended.
    assert mine.train(*toy, **options).result["returns"] == [8] * 4 and "starts afresh" in capsys.readouterr().err


def test_a_normaliser_that_evaluation_would_lack_is_refused(script, capsys):
    mine = script.edited((WRAPPERS, "    env = gym.wrappers.NormalizeObservation(env)\n"))
    code, error = mine.main(mine.flags(), capsys)
    assert (code, "NormalizeObservation" in error) == (2, True)


def test_due_counts_a_whole_rollout(script):
    run = script.edited(before(AFTER_ROLLOUT, "run.log('due', run.due(100))")).train(total_timesteps=1024)
    assert logged(run.folder, "due") == [1, 1, 1, 2, 1, 1, 1, 2]


def test_a_bug_in_a_wrapper_shows_its_traceback(script):
    failed = script.edited((WRAPPERS, "    env = gym.wrappers.TransformReward(env, misspelt)\n")).run(script.flags())
    assert (failed.code, "Traceback" in failed.err, "env, misspelt" in failed.err) == (1, True, True)


@pytest.mark.parametrize(("tag", "code"), [("charts/ratio", 0), ("losses/my_loss", 1)])
def test_only_a_nan_in_a_loss_stops_the_run(script, tag, code, capsys):
    mine = script.edited(before(AFTER_ROLLOUT, f"run.log('{tag}', math.nan)"))
    found, error = mine.main(mine.flags(total_timesteps=512), capsys)
    assert (found, error.count(tag), logged(mine.folder(), tag)) == (code, 1, [])


def test_a_python_value_that_keeps_changing_is_followed_and_ends_compiling(script, monkeypatch, capsys):
    state = types.SimpleNamespace(my_coef=None)
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graph.forward)
    torch.compiler.reset()
    function = script.module.compiled(script.args(compile=True), lambda rows: rows * state.my_coef)
    for state.my_coef in range(20):
        assert function(torch.ones(2)).tolist() == [state.my_coef] * 2
    assert capsys.readouterr().err.count("running uncompiled") == 1


def test_state_that_appears_in_the_loop(script, monkeypatch, capsys):
    counting = before(BEFORE_ROLLOUT, "checkpointed['turns'] = checkpointed.get('turns', 0) + 1")
    mine = script.edited(counting, before(AFTER_ROLLOUT, "run.log('turns', checkpointed['turns'])"))
    mine.pause(128, monkeypatch, total_timesteps=384)
    assert logged(mine.train(total_timesteps=384).folder, "turns") == [1, 2, 3]
    with pytest.raises(script.module.BadInput, match="defaultdict"):
        round_trip(script.elsewhere(), dict, lambda state: state.update(late=collections.defaultdict(list)))


def test_a_schedule_kept_on_args_goes_on(script, monkeypatch):
    mine = script.edited(before(BEFORE_ROLLOUT, "args.ent_coef *= 0.5", "run.log('mine', args.ent_coef)"))
    mine.pause(200, monkeypatch, total_timesteps=512, ent_coef=1.0)
    assert logged(mine.train(total_timesteps=512, ent_coef=1.0).folder, "mine") == [0.5, 0.25, 0.125, 0.0625]


def test_an_agent_may_hold_a_tensor_with_a_gradient(script):
    mine = script.edited(before(AFTER_ROLLOUT, "agent.memory = [agent.critic(rollout.inputs)]"))
    assert len(mine.train(total_timesteps=128).result["returns"]) == 4


def test_a_bug_in_an_environment_inside_the_script_shows_its_traceback(script):
    broken = "class Mine(gym.Env):\n    def __init__(self):\n        misspelt\n\n\ngym.register('Mine-v0', Mine)\n\n\n"
    failed = script.edited(("def make_env(", f"{broken}def make_env(")).run(["--env-id", "Mine-v0"])
    assert (failed.code, "Traceback" in failed.err, "misspelt" in failed.err) == (1, True, True)


@pytest.mark.scripts("fqf_atari")
def test_frames_that_the_replay_would_round_to_zero_are_refused(script, capsys):
    scaling = "    env = gym.wrappers.TransformObservation(env, lambda frames: frames / 255, None)\n"
    mine = script.edited((WRAPPERS, scaling))
    code, error = mine.main(mine.flags(), capsys)
    assert (code, "uint8" in error) == (2, True), error
