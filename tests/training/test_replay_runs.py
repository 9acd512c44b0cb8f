"""DQN and EfficientZero in whole runs, and under stock TF-Agents."""

import collections
import re
import shutil

import gin
import gymnasium
import numpy as np
import pytest
import tensorflow as tf
import toy_algorithm
from rollouts import assert_same_update, make_agent, random_rollout, state_of
from tf_agents.drivers.dynamic_step_driver import DynamicStepDriver
from tf_agents.environments.tf_py_environment import TFPyEnvironment
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.trajectories import time_step as ts
from tf_agents.utils import common

import tfa_ext
from tfa_ext.acting.collector import Collector
from tfa_ext.agents.algorithm import Chunking, RolloutShape
from tfa_ext.agents.off_policy import OffPolicy
from tfa_ext.run_folder.checkpoints import Checkpoints

pytestmark = pytest.mark.usefixtures("_without_xla")
TINY_MODEL = [f"WorldModel.{size}_size = 16" for size in ("latent", "hidden", "lstm", "projection")]


def test_dqn_learns_resumes_with_its_buffer_and_repeats(tmp_path, capsys):
    given = ["DqnAgent.warm_up_steps = 256", "DqnAgent.epsilon_decay_steps = 300"]
    given += ["DqnAgent.updates_per_step = 0.3", "DqnNetwork.hidden_sizes = (16,)"]
    options = {"algorithm": "dqn", "env_name": "Corridor-v0", "gin_param": given}
    first = tfa_ext.train_eval(tmp_path / "a", num_environment_steps=640, **options)
    assert first.summary["eval_return"] == 7 and first.agent.train_step_counter == 192
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    one, other = (
        tfa_ext.train_eval(tmp_path / name, num_environment_steps=768, **options) for name in "ab"
    )
    assert one.metrics[-1]["replay_steps"] == 256 + 768 + 2 * 8  # two resets cut off episodes
    np.testing.assert_equal(state_of(one.agent), state_of(other.agent))
    assert "lacks" not in capsys.readouterr().err
    saved = tf.saved_model.load(tmp_path / "a/policy")
    assert saved.greedy(np.arange(5)).numpy().all()

    options["gin_param"] = [*given, "load_environment.max_episode_steps = 30"]
    other_task = tfa_ext.train_eval(tmp_path / "b", num_environment_steps=896, **options)
    assert other_task.metrics[-1]["replay_steps"] == 128
    assert list(tmp_path.glob("b/earlier/until-768/replay/steps-*"))


@pytest.mark.usefixtures("_once_without_exports")
def test_a_default_presets_protocol_is_recorded_from_the_first_checkpoint(tmp_path):
    given = ["DqnAgent.warm_up_steps = 16", "StandardizedPixels.warm_up_steps = 16"]
    given += ["ReplayBuffer.capacity = 500", "DqnAgent.updates_per_step = 0.01"]
    options = {"algorithm": "dqn", "env_name": "BreakoutNoFrameskip-v4", "gin_param": given}
    options |= {"num_parallel_environments": 1, "num_eval_episodes": 0}
    tfa_ext.train_eval(tmp_path, num_environment_steps=16, **options)
    recorded = Checkpoints(tmp_path / "checkpoints").latest().history.setup.settings
    assert recorded["AtariProtocol.life_loss_ends_return"] == "True"


class Walk(gymnasium.Env):
    """Each episode is the same, and ends with its rollout, so resuming cuts none."""

    observation_space = gymnasium.spaces.Box(-9, 9, (2,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self._seen = np.zeros(2, np.float32)
        return self._seen, {}

    def step(self, action):
        self._seen = self._seen + np.float32([2 * action - 1, 1])
        return self._seen, float(self._seen[0] == 2), self._seen[1] == 7, False, {}


@pytest.mark.usefixtures("_once_without_exports")
def test_a_stop_changes_nothing_in_dqn_with_a_bonus(tmp_path):
    given = ["DqnAgent.bonus = @RndBonus()", "RndBonus.warm_up_steps = 64"]
    given += ["DqnAgent.warm_up_steps = 64", "DqnAgent.updates_per_step = 0.07"]
    given += ["DqnAgent.bonus_refresh = 2", "DqnNetwork.hidden_sizes = (8,)"]
    options = {"algorithm": "dqn", "env_name": Walk, "gin_param": given, "num_eval_episodes": 0}
    options |= {"num_environment_steps": 256, "num_parallel_environments": 2, "rollout_length": 8}
    options |= {"log_interval_steps": 16}
    tfa_ext.train_eval(tmp_path / "a", callbacks=[lambda x, _: x["env_steps"] == 144], **options)
    halves, whole = (tfa_ext.train_eval(tmp_path / name, **options).agent for name in "ab")
    for name, value in state_of(whole).items():
        np.testing.assert_allclose(state_of(halves)[name], value, rtol=1e-12, err_msg=name)


def test_epsilon_goes_on_from_where_it_was_at_another_pace():
    def epsilon(agent, updates):
        agent.train_step_counter.assign(updates)
        return agent.follow_budget(0.0, 1.0)["epsilon"]

    first = make_agent(tfa_ext.DqnAgent, epsilon=0.2, epsilon_decay_steps=400, updates_per_step=0.5)
    assert epsilon(first, 50) == pytest.approx(0.8)
    slower = make_agent(tfa_ext.DqnAgent, epsilon=0.2, epsilon_decay_steps=800, updates_per_step=2)
    slower.state_variables()["epsilon"].assign(state_of(first)["epsilon"])
    assert [epsilon(slower, x) for x in (50, 450, 5000)] == pytest.approx([0.8, 0.6, 0.2])


def test_puct_keeps_to_the_mask_and_chunks_change_no_update():
    gin.parse_config(TINY_MODEL)
    env = tfa_ext.load_environment("Taxi-v4")
    seen, actions = env.observation_spec(), env.action_spec()
    options = {
        "search": "puct",
        "num_simulations": 3,
        "unroll_steps": 1,
        "n_steps": 1,
        "reanalysis": 0.6,
    }
    whole, chunked = (
        make_agent(tfa_ext.EfficientZeroAgent, seen, actions, chunk_size=size, **options)
        for size in (100, 2)
    )
    before, steps = state_of(whole), random_rollout(whole, 7, 2)
    mask = steps.observation["action_mask"].numpy().astype(bool)
    assert np.take_along_axis(mask, steps.action.numpy()[..., None], 2)[mask.any(2)].all()
    for agent in (whole, chunked):
        agent.train(steps)
    assert_same_update(before, state_of(whole), state_of(chunked), tolerance=0.01)


def test_rainbow_with_a_bonus_learns_under_a_stock_driver_and_buffer():
    gin.parse_config(["DqnNetwork.noisy = True", "DqnNetwork.hidden_sizes = (16,)"])
    env = TFPyEnvironment(tfa_ext.load_environment("Corridor-v0", 8, seed=0))
    gin.bind_parameter("tfa_ext.Adam.learning_rate", 0.02)
    options = {"head": "categorical", "target_period": 5, "gamma": 0.8}
    bonus = tfa_ext.RndBonus(coefficient=0.01, feature_size=4)
    agent = make_agent(
        tfa_ext.DqnAgent, env.observation_spec(), env.action_spec(), bonus=bonus, **options
    )
    agent.initialize()
    buffer = TFUniformReplayBuffer(agent.collect_data_spec, 8, 200)
    common.function(
        DynamicStepDriver(env, agent.collect_policy, [buffer.add_batch], num_steps=1200).run
    )()
    train = common.function(agent.train)
    for windows, _ in buffer.as_dataset(64, agent.train_sequence_length).take(200):
        train(windows)
    assert agent.policy.action(ts.restart(tf.range(5, dtype=tf.int64), 5)).action.numpy().all()
    assert float(agent.q_values(tf.constant([4], tf.int64))[0, 1]) == pytest.approx(7, abs=0.7)


def test_a_stored_bonus_follows_the_counts_and_remembers_its_own_episode():
    gin.bind_parameter("ReplayBuffer.capacity", 400)
    env, bonus = tfa_ext.load_environment("Corridor-v0", 2, seed=0), toy_algorithm.CellBonus()
    agent = tfa_ext.DqnAgent(env.time_step_spec(), env.action_spec(), bonus=bonus, bonus_refresh=3)
    algorithm, collector = OffPolicy(agent), Collector([env], agent.collect_data_spec, 5)
    algorithm.allocate(RolloutShape(2, 5), Chunking(64, False))
    collector.start(agent.warm_up_policy)
    for _ in range(60):
        algorithm.warm_up(collector.collect()[0])
    bonus.counts[:] = 10**8  # so that a further visit changes nothing
    memory, buffer = bonus._memories._kept[bonus.reset, False].copy(), algorithm.replay
    for _ in range(13):
        algorithm._replayed.refresh(5)
    assert (bonus._memories._kept[bonus.reset, False] == memory).all()
    steps, stored = buffer.ring.read(buffer.oldest, buffer.head), buffer.index()["bonus"]
    for b in range(2):
        kinds, cells = steps["step_type_0"][:, b], steps["observation_0"][:, b]
        for t in range(kinds.tolist().index(0), 195):
            if kinds[t] == 0:
                seen = set()
            seen.add(cells[t])
            is_paid = kinds[t] != 2 and cells[t + 1] not in seen
            assert stored[t, b] == pytest.approx(
                is_paid * float(bonus.scaler.scale(1e-4)), rel=1e-3
            )


@pytest.mark.parametrize("algorithm", ["dqn", "efficientzero"])
def test_continuous_actions_are_refused_by_name(algorithm):
    with pytest.raises(
        tfa_ext.ConfigError, match="Agent takes discrete actions, and these are cont"
    ):
        tfa_ext.train_eval(algorithm=algorithm, env_name="Pendulum-v1", dry_run=True)


@pytest.mark.parametrize("limit", ["memory", "disk"])
def test_a_capacity_that_cannot_fit_is_refused_with_one_that_does(limit, tmp_path, monkeypatch):
    options = {"algorithm": "dqn", "env_name": "CartPole-v1", "dry_run": True}
    options |= {"root_dir": tmp_path / "run", "num_environment_steps": 10**7}
    free = collections.namedtuple("Usage", "free")(10**8 if limit == "disk" else 10**15)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free)
    with pytest.raises(tfa_ext.ConfigError, match=limit) as refusal:
        tfa_ext.train_eval(
            gin_param=f"ReplayBuffer.capacity={10**6 if limit == 'disk' else 10**12}", **options
        )
    (fitting,) = re.findall(r"--gin_param=(ReplayBuffer.capacity=[1-9]\d+)", str(refusal.value))
    tfa_ext.train_eval(gin_param=fitting, **options)


@pytest.mark.parametrize(
    ("algorithm", "network"), [("dqn", "DqnNetwork"), ("efficientzero", "WorldModel")]
)
def test_convolutions_that_do_not_fit_are_traced_to_their_setting(algorithm, network):
    with pytest.raises(tfa_ext.ConfigError, match=f"{network}.conv_layers comes from"):
        tfa_ext.train_eval(
            algorithm=algorithm,
            env_name="fault_envs:Pictures-v0",
            gin_param=f"{network}.conv_layers = [(4, 200, 1)]",
            dry_run=True,
        )
