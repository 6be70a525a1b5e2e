"""Problems small enough to solve by hand. Each comes with pixel or flat observations, and Discrete or Box actions."""

import itertools
import os
import time

import gymnasium as gym
import numpy as np

LOG = []  # (event, the episode's seed), for tests that run in this process
TRAINING_STEPS = itertools.count(1)


def observe(state, pixels):
    one_hot = np.eye(8, dtype=np.float32)[state]
    return np.repeat(255 * one_hot[:, None], 8, axis=1).astype(np.uint8) if pixels else one_hot


class WithGoal(gym.Wrapper):
    """Makes a toy a goal environment, whose one goal changes nothing."""

    def __init__(self, env):
        super().__init__(env)
        goal = gym.spaces.Box(0, 1, (1,))
        self.observation_space = gym.spaces.Dict(
            observation=env.observation_space, achieved_goal=goal, desired_goal=goal
        )

    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["paid"]

    def look(self, observation):
        return dict.fromkeys(["achieved_goal", "desired_goal"], np.zeros(1, np.float32)) | {"observation": observation}

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return self.look(observation), info

    def step(self, action):
        observation, reward, *ends, info = self.env.step(action)
        return self.look(observation), reward, *ends, info | {"paid": reward}


class Toy(gym.Env):
    """Subclasses define `play(choice)`, which sets `state` and gives the reward, termination and truncation."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init_subclass__(cls):
        gym.register(f"{cls.__name__}-v0", cls, disable_env_checker=True)

    def __new__(cls, goal=False, **options):
        return WithGoal(cls(**options)) if goal else super().__new__(cls)

    def __init__(self, pixels=False, box=False, render_mode=None, **options):
        self.pixels, self.box, self.render_mode = pixels, box, render_mode
        self.observation_space = gym.spaces.Box(0, 255, (8, 8), np.uint8) if pixels else gym.spaces.Box(-1e4, 1e4, (8,))
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if box else gym.spaces.Discrete(2)
        vars(self).update(options)

    def begin(self):
        self.state = 0

    def look(self):
        return observe(self.state, self.pixels)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        LOG.append(("reset", seed))
        self.time, self.info, self.episode_seed = 0, {}, seed
        self.begin()
        return self.look(), dict(self.info)

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside {self.action_space}"
        LOG.append(("step", self.episode_seed))
        self.time, self.action = self.time + 1, action
        reward, terminated, truncated = self.play(int(action[0] > 0) if self.box else int(action))
        return self.look(), reward, terminated, truncated, dict(self.info)

    def render(self):
        return np.repeat(np.kron(observe(self.state, True), np.ones((4, 4), np.uint8))[..., None], 3, axis=2)


class Constant(Toy):
    """One state that pays, until a time limit or a termination."""

    length, ends, reward = 5, False, 1.0

    def play(self, choice):
        over = self.time == self.length
        return self.reward, over and self.ends, over and not self.ends


class Loop(Toy):
    """State 0 pays nothing and leads to state 1, which pays 1 for ever. Cut at 3 steps."""

    def play(self, choice):
        reward, self.state = float(self.state), 1
        return reward, False, self.time == 3


class Bits(Toy):
    """A new random bit on each of 10 steps, and 1 for matching it."""

    def begin(self):
        self.state = int(self.np_random.integers(2))

    def play(self, choice):
        reward = float(choice == self.state)
        self.begin()
        return reward, self.time == 10, False


class FarBit(Bits):
    """For one step, the bit is a `gap` between two float64 observations near an `offset`."""

    def __init__(self, **options):
        super().__init__(**options)
        if not self.pixels:
            self.observation_space = gym.spaces.Box(-1e9, 1e9, (8,), np.float64)

    def look(self):
        return np.full(8, self.offset + self.gap * self.state)

    def play(self, choice):
        return float(choice == self.state), True, False


class Lottery(Toy):
    """One step, with a reward that is uniform on [0, 1], or 1 with a `chance`. The draws are evenly spread."""

    chance, draws = None, 0

    def play(self, choice):
        self.draws += 1
        draw = self.draws * 0.6180339887 % 1
        return draw if self.chance is None else float(draw < self.chance), True, False


class Drip(Lottery):
    """One state for ever, which pays 1 one time in ten."""

    chance = 0.1

    def play(self, choice):
        return float(self.np_random.random() < self.chance), False, self.time == 50


class TwoPeaks(Lottery):
    """Mostly a little above 0, and one time in eight a little above 2."""

    @staticmethod
    def quantile(fraction):
        return 0.1 * fraction + 2 * (fraction > 0.875)

    def play(self, choice):
        return self.quantile(super().play(choice)[0]), True, False


class Gamble(Toy):
    """A step that pays nothing, then the choice of a `sure` reward (0) or a fair 0/1 coin (1)."""

    sure, tosses = 0.6, 0

    def play(self, choice):
        if self.state == 0:
            self.state = 1
            return 0.0, False, False
        self.tosses += choice
        return float(self.tosses % 2) if choice else self.sure, True, False


class Lives(Toy):
    """Three lives of two steps, each paying 5 at its first step. The state is the number of steps taken."""

    def begin(self):
        self.state, self.info = 0, {"lives": 3}

    def play(self, choice):
        self.state, self.info = self.time, {"lives": 3 - self.time // 2}
        return 5.0 * (self.time % 2), self.time == 6, False


class ShortOrLong(Toy):
    """By the seed's parity, 1 step for nothing or 100 steps for 1."""

    def play(self, choice):
        long = self.episode_seed % 2
        return float(self.time == 100), self.time == (100 if long else 1), False


class Aim(Toy):
    """One action in [0, 4], which pays -(a - 3)^2."""

    def __init__(self, **options):
        super().__init__(**options | {"box": True})
        self.action_space = gym.spaces.Box(0, 4, (1,))

    def play(self, choice):
        return -(float(self.action[0] - 3) ** 2), True, False


class Success(Toy):
    """Success on step 3 of 10 only."""

    def play(self, choice):
        self.info = {"success": float(self.time == 3)}
        return 0.0, False, self.time == 10


class Walk(Toy):
    """A random walk with lives, terminations and time limits.

    With TOY_FAULT set to "step:fault", that training step of the process raises, hangs, pays NaN, or signals its group.
    TOY_SECONDS slows every step.
    """

    def begin(self):
        self.state, self.info = int(self.np_random.integers(8)), {"lives": 2}

    def play(self, choice):
        self.state = (self.state + choice + int(self.np_random.integers(2))) % 8
        self.info["lives"] -= int(self.np_random.random() < 0.1)
        reward = self.state / 4 - choice * self.np_random.random()
        if "TOY_SECONDS" in os.environ:
            time.sleep(float(os.environ["TOY_SECONDS"]))
        when, _, fault = os.environ.get("TOY_FAULT", "0").partition(":")
        training, evaluating = self.episode_seed >= 2**30, 0 < self.episode_seed < 2**30  # the trial step has seed 0
        if (when == "evaluation" and evaluating) or (training and str(next(TRAINING_STEPS)) == when):
            if fault == "raise":
                raise RuntimeError("the toy broke")
            if fault == "hang":
                os.write(2, b"the toy hangs\n")
                time.sleep(600)
            elif fault == "nan":
                reward = float("nan")
            else:
                os.killpg(0, int(fault))
        return reward, self.info["lives"] == 0, self.time == 17


class Unseeded(Toy):
    """Ignores its seed, so it cannot be replayed."""

    def look(self):
        noise = np.frombuffer(os.urandom(64), np.uint8).reshape(8, 8)
        return noise.copy() if self.pixels else noise[0].astype(np.float32) / 255

    def play(self, choice):
        return 0.0, False, self.time == 7


class Catch(Toy):
    """A ball falls 7 rows, drifting sideways in a way that only two frames show. 1 for catching it, else -1."""

    def __init__(self, **options):
        super().__init__(**options)
        self.action_space = gym.spaces.Discrete(3)

    def begin(self):
        self.ball, self.drift, self.paddle = int(self.np_random.integers(8)), int(self.np_random.choice([-1, 1])), 4

    def look(self):
        frame = np.zeros((8, 8), np.uint8)
        frame[self.time, self.ball], frame[7, self.paddle] = 255, 128
        return frame

    def play(self, choice):
        self.ball, self.paddle = (self.ball + self.drift) % 8, (self.paddle + choice - 1) % 8
        over = self.time == 7
        return over * (2.0 * (self.ball == self.paddle) - 1), over, False
