"""An agent that the package does not have, made of its parts."""

import gymnasium
import numpy as np
import parallel_q
import tensorflow as tf

import tfa_ext
from tfa_ext import algorithms


def test_parallel_q_learns_cartpole_resumes_and_exports(tmp_path, monkeypatch):
    monkeypatch.setitem(algorithms.TABLE, "pqn", parallel_q.entry(presets=tmp_path))
    (tmp_path / "discrete.gin").write_text(
        "Adam.learning_rate = 3e-3\nParallelQAgent.anneal_learning_rate = True"
    )
    root = tmp_path / "run"
    options = {"algorithm": "pqn", "env_name": "CartPole-v1", "num_environment_steps": 61_440}
    options |= {"num_parallel_environments": 16, "rollout_length": 32, "num_eval_episodes": 2}
    first = tfa_ext.train_eval(root, callbacks=[lambda x, _: x["env_steps"] > 20_000], **options)
    resumed = tfa_ext.train_eval(root, **options)
    assert (first.agent.train_step_counter, resumed.agent.train_step_counter) == (40, 120)
    assert resumed.metrics[0]["episode_return"] < 40

    saved, env = tf.saved_model.load(root / "best_policy"), gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    for _ in range(200):
        observation, _, has_fallen, _, _ = env.step(int(saved.greedy(observation[np.newaxis])[0]))
        assert not has_fallen
