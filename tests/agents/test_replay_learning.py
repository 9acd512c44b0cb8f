"""DQN and EfficientZero learn as users run them: whole runs, with each update under XLA."""

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from rollouts import make_agent, random_outcomes

import tfa_ext
from tfa_ext.agents.algorithm import Chunking, RolloutShape
from tfa_ext.agents.off_policy import OffPolicy

COMBINATION = [1, 0, 0, 1]


class Lock(gymnasium.Env):
    """Pays 7 for the whole combination, and starts over at a mistake. No one action opens it."""

    observation_space, action_space = gymnasium.spaces.Discrete(5), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self._place = 0
        return 0, {}

    def step(self, action):
        self._place = (self._place + 1) * int(action == COMBINATION[self._place])
        is_open = self._place == len(COMBINATION)
        return self._place, 7.0 * is_open, is_open, False, {}


gymnasium.register("Lock-v0", Lock, max_episode_steps=12)
SETTINGS = {
    "dqn": """
        DqnAgent.warm_up_steps = 512
        DqnAgent.epsilon_decay_steps = 300
        DqnAgent.gamma = 0.8
        DqnAgent.n_steps = 1
        DqnNetwork.hidden_sizes = (16,)
    """,
    "efficientzero": """
        EfficientZeroAgent.unroll_steps = 1
        EfficientZeroAgent.n_steps = 2
        EfficientZeroAgent.gamma = 0.8
        EfficientZeroAgent.num_simulations = 4
        EfficientZeroAgent.target_period = 20
        WorldModel.latent_size = 16
        WorldModel.hidden_size = 16
        WorldModel.projection_size = 16
    """,
}


@pytest.mark.parametrize("algorithm", SETTINGS)
def test_the_saved_policy_opens_the_lock(algorithm, tmp_path):
    given = [*SETTINGS[algorithm].strip().splitlines(), "Adam.learning_rate = 0.01"]
    options = {"env_name": "Lock-v0", "num_environment_steps": 1536, "num_eval_episodes": 0}
    agent = tfa_ext.train_eval(tmp_path, algorithm=algorithm, gin_param=given, **options).agent
    assert (agent.steps.run, True) in agent.executor._functions
    assert (
        tf.saved_model.load(tmp_path / "policy").greedy(np.arange(4)).numpy().tolist()
        == COMBINATION
    )
    if algorithm == "dqn":
        values = np.max(agent.q_values(np.arange(4)), 1)
        np.testing.assert_allclose(values, 7 * 0.8 ** np.arange(3, -1, -1), atol=0.3)
    else:
        assert b"While" in (tmp_path / "policy/saved_model.pb").read_bytes()  # it searches


def test_efficientzero_replays_each_steps_transformed_reward_plus_its_bonus():
    class Height(tfa_ext.Bonus):
        def visit(self, observation, memory):
            return 3 + observation[:, 0]

    bonus, options = Height(coefficient=0.5), {"unroll_steps": 1, "n_steps": 1}
    agent = make_agent(tfa_ext.EfficientZeroAgent, bonus=bonus, reward_transform="sign", **options)
    rng = np.random.default_rng(0)
    rollout = random_outcomes(rng, 1, 9)._replace(
        step_type=tf.constant([[0] + [1] * 8]),
        next_step_type=tf.ones([1, 9], tf.int32),
        reward=tf.constant(rng.normal(size=(1, 9)), tf.float32),
        observation=tf.constant(rng.random((1, 9, 3)), tf.float32),
        action=tf.zeros([1, 9], tf.int32),
        policy_info={"policy": tf.fill([1, 9, 3], 1 / 3)},
    )
    algorithm = OffPolicy(agent)
    algorithm.allocate(RolloutShape(1, 8), Chunking(8, False))
    algorithm.warm_up(rollout)
    paid = 0.5 * bonus.scaler.scale(3 + rollout.observation[0, 1:, 0])
    expected = (tf.sign(rollout.reward[0, :-1]) + paid).numpy()
    windows = agent.read(algorithm.replay, np.array([0, 4]))
    np.testing.assert_allclose(windows.reward[:, :-1], [expected[:2], expected[4:6]], rtol=1e-5)
