"""Stable-Baselines3 on the benchmark's workloads. It runs in the peers' own environment."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import LinearSchedule, set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecMonitor
from torch import nn
from update_log import log_update


class NativeAtari(VecEnv):
    """ale-py's threaded games, as we use them: faster than SB3's own wrappers in subprocesses."""

    def __init__(self, count: int, **rules: float) -> None:
        self._games = AtariVectorEnv(
            "pong", count, autoreset_mode="SameStep", use_fire_reset=False, **rules
        )
        super().__init__(
            count, self._games.single_observation_space, self._games.single_action_space
        )

    def reset(self) -> np.ndarray:
        return self._games.reset(seed=self._seeds[0])[0]

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        frames, rewards, terminated, truncated, _ = self._games.step(self._actions)
        return frames, rewards.astype(np.float32), terminated | truncated, [{} for _ in rewards]

    def get_attr(self, attr_name: str, indices: Any = None) -> list[None]:
        return [None] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    def _not_needed(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    close = set_attr = env_method = _not_needed


class NarrowCnn(BaseFeaturesExtractor):
    """The network of acktr/nature_cnn.gin: the Nature CNN with 32 filters in its third layer."""

    def __init__(self, observation_space: Any) -> None:
        super().__init__(observation_space, 512)
        layers: list[nn.Module] = []
        for shape in ((4, 32, 8, 4), (32, 64, 4, 2), (64, 32, 3, 1)):
            layers += [nn.Conv2d(*shape), nn.ReLU()]
        self.net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1568, 512), nn.ReLU())

    def forward(self, frames: Any) -> Any:
        return self.net(frames)


def make(workload: str) -> Any:
    if workload == "zoo_pong":  # the zoo's settings for Atari, under the RND paper's rules
        games = NativeAtari(
            8, repeat_action_probability=0.25, noop_max=0, max_num_frames_per_episode=18_000
        )
        return PPO(
            "CnnPolicy",
            VecMonitor(games),
            n_steps=128,
            batch_size=256,
            n_epochs=4,
            learning_rate=LinearSchedule(2.5e-4, 0, 1),
            clip_range=LinearSchedule(0.1, 0, 1),
            ent_coef=0.01,
        )
    if workload == "dqn_cartpole":  # the zoo's network and ratio of updates
        return DQN(
            "MlpPolicy",
            make_vec_env("CartPole-v1", 8),
            batch_size=64,
            learning_starts=1024,
            train_freq=32,
            gradient_steps=128,
            target_update_interval=256,
            policy_kwargs={"net_arch": [256, 256]},
        )
    if workload == "dqn":
        return DQN(
            "CnnPolicy",
            NativeAtari(8),
            buffer_size=20_000,
            learning_starts=1024,
            train_freq=16,
            gradient_steps=32,
            target_update_interval=1024,
        )
    if workload == "cartpole":
        return PPO(
            "MlpPolicy", make_vec_env("CartPole-v1", 8), n_steps=128, batch_size=256, n_epochs=4
        )
    if workload == "ppo":
        return PPO(
            "CnnPolicy", NativeAtari(32), n_steps=128, batch_size=1024, n_epochs=4, clip_range=0.1
        )
    return A2C(
        "CnnPolicy",
        NativeAtari(32),
        n_steps=20,
        policy_kwargs={"features_extractor_class": NarrowCnn},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads = ["ppo", "a2c", "cartpole", "dqn", "dqn_cartpole", "zoo_pong"]
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("steps", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--root_dir", type=Path, required=True)
    options = parser.parse_args()
    set_random_seed(options.seed)
    model = make(options.workload)
    model.env.seed(options.seed)
    train = model.train

    def train_and_log(**sizes: int) -> None:
        train(**sizes)
        recent = [episode["r"] for episode in model.ep_info_buffer]  # the last 100
        score = {"episode_return": float(np.mean(recent))} if recent else {}
        log_update(options.root_dir, model.num_timesteps, **score)

    model.train = train_and_log
    model.learn(options.steps)


if __name__ == "__main__":
    main()
