"""Known answers for recurrent PPO."""

import numpy as np
import pytest
import torch
import toys
from harness import logged

pytestmark = pytest.mark.scripts("ppo_recurrent")


class Cue(toys.Toy):
    """The first observation shows which action pays on the third step."""

    def begin(self):
        self.state = self.cue = int(self.np_random.integers(2))

    def play(self, choice):
        self.state = 2
        return float(self.time == 3 and choice == self.cue), self.time == 3, False


class Hidden(Cue):
    """Only the first observation shows whether every later step pays 1 or nothing. Cut at 4 steps."""

    def play(self, choice):
        self.state = 2
        return float(self.cue), False, self.time == 4


class Steps(list):
    step, record = 0, list.append


def rollouts(script, agent, count):
    envs, steps = script.module.Envs(agent.args), Steps()
    memory = torch.zeros(agent.args.num_envs, agent.args.memory_size)
    return [script.module.collect(agent.args, agent, envs, steps, np.zeros(1), memory) for _ in range(count)], steps


def test_a_cue_is_remembered(script):
    run = script.train("Cue", total_timesteps=2560, eval_episodes=20)
    assert run.result["return_mean"] == 1, "Near 0.5, the memory is lost, or no gradient passes through it."


def test_nothing_is_remembered_from_an_earlier_episode(script):
    agent = script.agent("Constant", {"length": 3}, num_envs=1, num_steps=12)
    (rollout,), _ = rollouts(script, agent, 1)
    values = rollout.value.reshape(4, 3)
    assert torch.allclose(values, values[:1]), "Equal episodes have other values. Is the memory wiped at a start?"
    assert len(values[0].unique()) == 3, "The observations are equal, so only a memory tells the steps apart."


def test_a_time_limit_bootstraps_from_its_own_episodes_memory(script):
    """With lambda 0, advantage plus value is the reward plus gamma times the next value."""
    options = {"num_envs": 1, "num_steps": 4, "gae_lambda": 0.0}
    (cut,), _ = rollouts(script, script.agent("Constant", {"length": 2}, **options), 1)
    (whole,), _ = rollouts(script, script.agent("Constant", {"length": 9}, **options), 1)
    assert (cut.advantage + cut.value)[0, 1].item() == pytest.approx(1 + 0.9 * whole.value[0, 2].item(), abs=1e-6), (
        "The state at a time limit must have the value that it would have had without the limit."
    )


def test_values_rest_on_the_memory(script):
    run = script.train("Hidden", gamma=0.5)
    assert [run.value(0), run.value(1)] == pytest.approx([0, 2], abs=0.15)


def test_training_acts_as_act_does_across_rollouts(script):
    agent = script.agent(num_envs=3, num_steps=4)
    batches, steps = rollouts(script, agent, 5)
    stored = torch.cat([batch.memory for batch in batches], dim=1)  # [environments, steps, M], before each step
    for time, step in enumerate(steps[:-1]):
        agent.act(step.observation, step.info)
        assert torch.allclose(agent.memory, stored[:, time + 1], atol=1e-6), "A rollout must go on from the last one."
    assert sum(info["episode_start"] for step in steps[1:] for info in step.info) > 1


def test_the_update_replays_the_memories_that_acted(script):
    agent = script.agent(num_envs=3, num_steps=16)
    rollout = rollouts(script, agent, 2)[0][1]
    values = agent.critic(script.module.replayed(agent, rollout).inputs).squeeze(1)
    assert torch.allclose(values, rollout.value.flatten(), atol=1e-5), "Sequences are cut, or wiped, in another place."
    assert rollout.start[:, 1:].any()


def test_memory_and_masks_at_once(script):
    options = {"env_id": "onefile_rl.hidden:Doors-v0", "sequence_length": 16, "memory_size": 32, "minibatch_size": 256}
    run = script.train(None, **options, action_masks=True, learning_rate=0.0, total_timesteps=256)
    assert set(logged(run.folder, "charts/episodic_length")) == set(run.result["lengths"]) == {9}, "A door was locked."


def test_a_sequence_must_fit_a_rollout(script, capsys):
    code, error = script.main(script.flags(sequence_length=5), capsys)
    assert (code, "must divide" in error, script.log_dir.exists()) == (2, True, False)
