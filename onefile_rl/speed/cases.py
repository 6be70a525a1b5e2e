"""What speed.py measures: each script's settings and peers."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Case:
    peers: tuple[str, ...]
    steps: int
    warm_up: int  # steps before the clock starts; 0 times the whole process, imports and compilation included
    settings: dict[str, Any]  # changes to the reference preset


GREEDY = {"start_e": 0.0, "end_e": 0.0}  # Both sides run the network for every action, as in most of a real run.
ATARI = GREEDY | {"learning_starts": 96, "buffer_size": 10_000}
SAC = {"model_ratio": [0.0, 0.0], "num_envs": 1, "train_frequency": 1, "learning_starts": 300}
SMALL = {"hidden_sizes": [64, 64], "learning_starts": 300}
RECURRENT = {"env_id": "CartPole-v1", "num_steps": 128, "minibatch_size": 512, "update_epochs": 8}
PLAIN_DQN = {"double_q": False, "dueling": False, "huber": True}
DOUBLE = ATARI | {"double_q": True}  # tianshou always has double Q
TWINS = ("Stable-Baselines3", "SBX")
CASES = {  # A case's name starts with its script's.
    "ppo_lunarlander": Case(TWINS, 507_904, 0, {}),
    "ppo_lunarlander, with masks": Case(("sb3-contrib",), 32_768, 16_384, {"env_id": "Taxi-v4", "action_masks": True}),
    "ppo_recurrent": Case(("sb3-contrib",), 6_144, 2_048, RECURRENT),
    "sac_her, 64x64": Case(("Stable-Baselines3",), 1_700, 500, SMALL),
    "sac_her, 256x256": Case(("Stable-Baselines3",), 1_000, 400, {"learning_starts": 300}),
    "dqn_cartpole, 64x64": Case(TWINS, 31_000, 1_000, GREEDY | SMALL),
    "sac_mujoco, 64x64": Case(TWINS, 3_500, 500, SMALL),
    "sac_mujoco, 256x256": Case(TWINS, 1_200, 400, {"learning_starts": 300}),
    "td3_mujoco, 64x64": Case(TWINS, 4_500, 500, SMALL),
    "td3_mujoco, 256x256": Case(TWINS, 1_600, 400, {"learning_starts": 300}),
    "xqc_mujoco": Case((), 420, 330, {"learning_starts": 300}),
    "sac_multitask": Case((), 3_000, 1_000, {"learning_starts": 300}),
    "mbpo_reacher, as SAC": Case(TWINS, 3_500, 500, SAC),
    "ddqn_metaworld, as DQN": Case(TWINS, 2_000, 400, GREEDY | {"learning_starts": 300, "double_q": False}),
    "ddqn_atari, as DQN": Case(TWINS, 330, 110, ATARI | PLAIN_DQN),
    "qrdqn_atari": Case(("sb3-contrib",), 720, 120, ATARI),
    "iqn_atari": Case(("tianshou",), 176, 112, DOUBLE | {"num_policy_quantiles": 64}),
    "fqf_atari": Case(("tianshou",), 176, 112, DOUBLE),
    "rainbow_atari": Case(("tianshou",), 400, 112, ATARI),
    "a2c_atari": Case(("Stable-Baselines3",), 4_400, 400, {}),
    "ppo_atari": Case(TWINS, 3_072, 1_024, {}),
    "pqn_atari": Case((), 3_072, 1_024, {}),
}


def script_of(case: str) -> str:
    return case.partition(",")[0]
