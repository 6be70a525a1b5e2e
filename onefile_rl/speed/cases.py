"""What speed.py measures: each script's settings, its peers set up to match, and the machine's limit.

Run as `python -m onefile_rl.speed.cases CASE PEER|limit THREADS [DEVICE]`, it prints steps a second.
"""

import importlib
import runpy
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from onefile_rl.scripts import ALGOS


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
PACKAGES = {"Stable-Baselines3": "stable_baselines3", "sb3-contrib": "sb3_contrib", "SBX": "sbx"}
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
    "iqn_atari": Case(("tianshou",), 176, 112, ATARI),
    "fqf_atari": Case(("tianshou",), 176, 112, ATARI),
    "rainbow_atari": Case(("tianshou",), 400, 112, ATARI),
    "a2c_atari": Case(("Stable-Baselines3",), 4_400, 400, {}),
    "ppo_atari": Case(TWINS, 3_072, 1_024, {}),
    "pqn_atari": Case((), 3_072, 1_024, {}),
}


def script_of(case: str) -> str:
    return case.partition(",")[0]


def taxi_mask(taxi: Any) -> Any:
    return taxi.unwrapped.action_mask(taxi.unwrapped.s)


def stable_baselines(name: str, script: dict[str, Any], args: Any, case: Case, package: str) -> float:
    """Stable-Baselines3, or a package with its interface."""
    import gymnasium as gym
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

    sb3 = importlib.import_module(package)
    options: dict[str, Any] = {"gamma": args.gamma, "seed": 1, "device": args.device}
    options |= {"learning_rate": args.policy_lr if name.startswith("sac_") else args.learning_rate}
    if hasattr(args, "clip_coef"):
        options |= {"n_steps": args.num_steps, "batch_size": args.minibatch_size, "n_epochs": args.update_epochs}
        options |= {"gae_lambda": args.gae_lambda, "ent_coef": args.ent_coef}
    if hasattr(args, "buffer_size"):
        options |= {key: getattr(args, key) for key in ("buffer_size", "batch_size", "learning_starts")}
        options |= {"train_freq": args.train_frequency, "gradient_steps": getattr(args, "gradient_steps", 1)}
    if hasattr(args, "start_e"):
        options |= {"exploration_initial_eps": args.start_e, "exploration_final_eps": args.end_e}
    if name.endswith("atari"):
        games = VecFrameStack(make_atari_env(args.env_id, args.num_envs), args.frame_stack)
        if name == "a2c_atari":
            model = sb3.A2C("CnnPolicy", games, ent_coef=args.ent_coef, use_rms_prop=False, **options)
        elif name == "ppo_atari":
            model = sb3.PPO("CnnPolicy", games, **options)
        else:
            algorithm = sb3.DQN if name == "ddqn_atari" else sb3.QRDQN
            model = algorithm("CnnPolicy", games, **options)
    elif name == "ppo_recurrent":  # One memory for actor and critic, like ours. It has only an LSTM.
        shape = {"lstm_hidden_size": args.memory_size, "shared_lstm": True, "enable_critic_lstm": False}
        model = sb3.RecurrentPPO(
            "MlpLstmPolicy", make_vec_env(args.env_id, args.num_envs), policy_kwargs=shape, **options
        )
    elif name == "sac_her":
        replay = {"replay_buffer_class": sb3.HerReplayBuffer, "policy_kwargs": {"net_arch": list(args.hidden_sizes)}}
        model = sb3.SAC("MultiInputPolicy", VecNormalize(make_vec_env(args.env_id)), **replay, **options)
    elif getattr(args, "action_masks", False):
        from sb3_contrib.common.wrappers import ActionMasker

        masked = partial(ActionMasker, action_mask_fn=taxi_mask)
        model = sb3.MaskablePPO("MlpPolicy", make_vec_env(args.env_id, args.num_envs, wrapper_class=masked), **options)
    elif name == "ppo_lunarlander":
        model = sb3.PPO("MlpPolicy", make_vec_env(args.env_id, args.num_envs), **options)
    elif name != "ddqn_metaworld":
        plain = {"td3_mujoco": sb3.TD3, "dqn_cartpole": sb3.DQN}.get(name, sb3.SAC)
        model = plain("MlpPolicy", args.env_id, policy_kwargs={"net_arch": list(args.hidden_sizes)}, **options)
    else:
        env = script["make_env"](args)
        agent = script["Agent"](args, **script["describe_env"](env))
        table = agent.decode(script["np"].arange(agent.choices)[:, None])
        env = gym.wrappers.TransformAction(env, table.__getitem__, gym.spaces.Discrete(agent.choices))
        model = sb3.DQN("MlpPolicy", env, policy_kwargs={"net_arch": list(args.hidden_sizes)}, **options)
    if case.warm_up:
        model.learn(case.warm_up)
    start, first = time.monotonic(), model.num_timesteps
    model.learn(case.steps - first, reset_num_timesteps=False)
    return float((model.num_timesteps - first) / (time.monotonic() - start))


def tianshou(name: str, script: dict[str, Any], args: Any, case: Case) -> float:
    from tianshou.algorithm import FQF, IQN, RainbowDQN
    from tianshou.algorithm.modelfree.c51 import C51Policy
    from tianshou.algorithm.modelfree.fqf import FQFPolicy
    from tianshou.algorithm.modelfree.iqn import IQNPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory, RMSpropOptimizerFactory
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.env.atari.atari_network import DQNet, RainbowNet
    from tianshou.utils.net import discrete
    from tianshou.utils.torch_utils import policy_within_training_step

    env = script["make_env"](args)  # our emulator, which is quicker than its own wrappers
    features = DQNet(c=4, h=84, w=84, action_shape=env.action_space.n, features_only=True)
    network = {"preprocess_net": features, "action_shape": env.action_space.n, "hidden_sizes": [args.hidden_size]}
    options = {"optim": AdamOptimizerFactory(lr=args.learning_rate), "target_update_freq": 2500}
    if name == "iqn_atari":
        sizes = {"sample_size": 32, "online_sample_size": 64, "target_sample_size": 64}
        policy = IQNPolicy(model=discrete.ImplicitQuantileNetwork(**network), action_space=env.action_space, **sizes)
        algorithm = IQN(policy=policy, **options)
    elif name == "rainbow_atari":  # on a uniform replay, which is quicker than ours has to be
        rainbow = RainbowNet(c=4, h=84, w=84, action_shape=env.action_space.n)
        policy = C51Policy(model=rainbow, action_space=env.action_space)
        algorithm = RainbowDQN(policy=policy, n_step_return_horizon=args.n_step, **options)
    else:
        proposal = discrete.FractionProposalNetwork(args.num_quantiles, features.output_dim)
        model = discrete.FullQuantileFunction(**network)
        policy = FQFPolicy(model=model, fraction_model=proposal, action_space=env.action_space)
        algorithm = FQF(policy=policy, fraction_optim=RMSpropOptimizerFactory(lr=args.fraction_lr), **options)
    algorithm.to(args.device)
    buffer = VectorReplayBuffer(args.buffer_size, 1)
    collector = Collector(algorithm, DummyVectorEnv([lambda: env]), buffer)
    collector.collect(n_step=args.learning_starts, random=True, reset_before_collect=True)
    with policy_within_training_step(policy):
        for step in range(args.learning_starts, case.steps, args.train_frequency):
            if step <= case.warm_up:
                start = time.monotonic()
            collector.collect(n_step=args.train_frequency)
            algorithm.update(buffer, args.batch_size)
    return (case.steps - case.warm_up) / (time.monotonic() - start)


def limit(script: dict[str, Any], args: Any, case: Case) -> float:
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    def arithmetic(steps: int) -> tuple[int, int]:
        with tempfile.TemporaryDirectory() as folder, FlopCounterMode(display=False) as counter:
            counter.mod_tracker.__exit__()  # Its per-module hooks do not work with torch.autograd.grad.
            short = {"eval_every": 0, "eval_episodes": 1, "eval_max_steps": 1, "compile": False, "log_dir": folder}
            taken = script["train"](replace(args, total_timesteps=steps, **short))["steps"]
        return taken, counter.get_total_flops()

    # The difference of two runs is the arithmetic of the steps between them.
    first = getattr(args, "learning_starts", 0) + 1
    args = replace(args, num_steps=min(args.num_steps, 32)) if hasattr(args, "num_steps") else args
    span = args.num_envs * args.num_steps if hasattr(args, "num_steps") else args.train_frequency
    span *= getattr(args, "policy_frequency", 1)
    (short, few), (long, many) = arithmetic(first), arithmetic(first + span)

    runpy.run_path(str(ALGOS / "sac_mujoco.py"))["tune_cpu"](torch.nn.Linear(1024, 1024))  # Not every script has it.
    matrix, best = torch.randn(1024, 1024, device=args.device), 0.0
    for _ in range(10):
        start = time.monotonic()
        (matrix @ matrix)[0, 0].item()  # Reading it waits for a GPU.
        best = max(best, 2 * 1024**3 / (time.monotonic() - start))
    env = script["make_env"](args)
    actions = [env.action_space.sample() for _ in range(2000)]
    env.reset(seed=0)
    start = time.monotonic()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    return 1 / ((time.monotonic() - start) / len(actions) + (many - few) / (long - short) / best)


def main(name: str, role: str, threads: str, device: str = "cpu") -> None:
    name, case = script_of(name), CASES[name]
    script = runpy.run_path(str(ALGOS / f"{name}.py"))
    args = script["validated"](case.settings | {"threads": int(threads), "device": device})
    script["torch"].set_num_threads(args.threads)
    if role == "limit":
        print(limit(script, args, case))
    elif role == "tianshou":
        print(tianshou(name, script, args, case))
    else:
        print(stable_baselines(name, script, args, case, PACKAGES[role]))


if __name__ == "__main__":
    main(*sys.argv[1:])
