"""Stable-Baselines3's PPO with the settings of RL Baselines3 Zoo (hyperparams/ppo.yml)."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization
from update_log import log_update


def falling(start: float) -> Callable[[float], float]:
    return lambda remaining: start * remaining


ZOO: dict[str, dict[str, Any]] = {
    "CartPole-v1": {
        "n_envs": 8,
        "n_steps": 32,
        "batch_size": 256,
        "n_epochs": 20,
        "gamma": 0.98,
        "gae_lambda": 0.8,
        "learning_rate": falling(1e-3),
        "clip_range": falling(0.2),
    },
    "Acrobot-v1": {
        "n_envs": 16,
        "n_steps": 256,
        "n_epochs": 4,
        "gamma": 0.99,
        "gae_lambda": 0.94,
        "normalize": True,
    },
    "LunarLander-v3": {
        "n_envs": 16,
        "n_steps": 1024,
        "batch_size": 64,
        "n_epochs": 4,
        "gamma": 0.999,
        "gae_lambda": 0.98,
        "ent_coef": 0.01,
    },
    "Pendulum-v1": {
        "n_envs": 4,
        "n_steps": 1024,
        "n_epochs": 10,
        "gamma": 0.9,
        "gae_lambda": 0.95,
        "learning_rate": 1e-3,
        "use_sde": True,
        "sde_sample_freq": 4,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", choices=ZOO)
    for name in ("steps", "eval_interval", "episodes", "seed"):
        parser.add_argument(name, type=int)
    parser.add_argument("--root_dir", type=Path, required=True)
    options = parser.parse_args()
    torch.set_num_threads(1)  # as our runs have
    settings = dict(ZOO[options.env])
    # With its default render mode, LunarLander simulates exhaust particles, which is far slower.
    make = functools.partial(make_vec_env, options.env, env_kwargs={"render_mode": None})
    env = make(settings.pop("n_envs"), options.seed)
    eval_env = make(options.episodes or 1, options.seed + 10_000)
    normalize = settings.pop("normalize", False)
    if normalize:
        env = VecNormalize(env, gamma=settings["gamma"])
        eval_env = VecNormalize(eval_env, training=False, norm_reward=False)
    model = PPO("MlpPolicy", env, seed=options.seed, **settings)
    train, per_update = model.train, model.n_steps * env.num_envs

    def train_and_evaluate() -> None:
        train()
        steps = model.num_timesteps
        if not options.episodes:
            return
        if steps % options.eval_interval < per_update or steps >= options.steps:
            if normalize:
                sync_envs_normalization(env, eval_env)
            scores, _ = evaluate_policy(
                model, eval_env, options.episodes, return_episode_rewards=True
            )
            log_update(options.root_dir, steps, eval_return=float(np.mean(scores)))

    model.train = train_and_evaluate
    model.learn(options.steps)


if __name__ == "__main__":
    main()
