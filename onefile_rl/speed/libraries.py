"""The peers, set up to do what our scripts do. Each function trains one, and gives its steps a second."""

import importlib
import time
from functools import partial
from typing import Any

from onefile_rl.speed.cases import Case

PACKAGES = {"Stable-Baselines3": "stable_baselines3", "sb3-contrib": "sb3_contrib", "SBX": "sbx"}


def train_peer(peer: str, name: str, script: dict[str, Any], args: Any, case: Case) -> float:
    if peer == "tianshou":
        return tianshou(name, script, args, case)
    return stable_baselines(name, script, args, case, PACKAGES[peer])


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
    buffer = VectorReplayBuffer(args.buffer_size, 1, stack_num=4, ignore_obs_next=True, save_only_last_obs=True)
    collector = Collector(algorithm, DummyVectorEnv([lambda: env]), buffer)
    collector.collect(n_step=args.learning_starts, random=True, reset_before_collect=True)
    start = time.monotonic()
    with policy_within_training_step(policy):
        for step in range(args.learning_starts, case.steps, args.train_frequency):
            if step <= case.warm_up:
                start = time.monotonic()
            collector.collect(n_step=args.train_frequency)
            algorithm.update(buffer, args.batch_size)
    return (case.steps - case.warm_up) / (time.monotonic() - start)
