"""Ids, seeds, step types and settings of in-process environments."""

import sys
import warnings

import fault_envs
import gin
import gymnasium
import numpy as np
import pytest
from tf_agents.environments import py_environment, tf_py_environment, utils
from tf_agents.specs import array_spec
from tf_agents.trajectories import time_step as ts

import tfa_ext
from tfa_ext import errors
from tfa_ext.environments import loading, source
from tfa_ext.supervision import phases

FIRST, MID, LAST = ts.StepType.FIRST, ts.StepType.MID, ts.StepType.LAST
TINY = {"num_parallel_environments": 2, "rollout_length": 16}


def test_a_batch_matches_gymnasium_stepped_by_hand(load):
    env = load("CartPole-v1", 3, seed=7, max_episode_steps=15)
    actions = np.random.default_rng(0).integers(2, size=(80, 3), dtype=np.int32)
    steps = [env.reset(), *map(env.step, actions)]
    endings = set()
    for row, seed in source.derive_seeds(7, 0, 3).items():
        single = gymnasium.make("CartPole-v1", max_episode_steps=15)
        expected = [(FIRST, 0, 1, single.reset(seed=seed)[0])]
        for action in actions[:, row]:
            if expected[-1][0] == LAST:
                endings.add(expected[-1][2])
                expected.append((FIRST, 0, 1, single.reset()[0]))
            else:
                observation, reward, terminated, truncated, _ = single.step(action)
                step_type = LAST if terminated or truncated else MID
                expected.append((step_type, reward, 1 - terminated, observation))
        for step, wanted in zip(steps, expected, strict=True):
            np.testing.assert_equal([part[row] for part in step], list(wanted))
    assert endings == {0, 1}, "both terminations and truncations must have been compared"
    assert [part.dtype for part in steps[-1]] == ["int32", "float32", "float32", "float32"]


@pytest.mark.parametrize("name", ["Pendulum-v1", "Taxi", "Blackjack-v1", "MiniGrid-Empty-5x5-v0"])
def test_tf_agents_accepts_it(load, name):
    env = load(name, 2, seed=0, max_episode_steps=5)
    utils.validate_py_environment(env, episodes=2)
    assert tf_py_environment.TFPyEnvironment(env).reset().reward.shape == (2,)


def test_streams_depend_only_on_the_seed_and_the_index(load):
    whole = load("CartPole-v1", 4, seed=0)
    first = whole.reset().observation
    part = load("CartPole-v1", 2, seed=0, first_index=2).reset().observation
    np.testing.assert_array_equal(part, first[2:])
    other_seed = load("CartPole-v1", 4, seed=1).reset().observation
    unseeded = [load("CartPole-v1", 4).reset().observation for _ in range(2)]
    everything = np.concatenate([first, whole.reset().observation, other_seed, *unseeded])
    assert len(np.unique(everything, axis=0)) == 20


@pytest.mark.parametrize(
    ("name", "successor"),
    [
        ("LunarLander-v2", "LunarLander-v3"),
        ("Pendulum-v0", "Pendulum-v1"),
        ("Hopper-v2", "Hopper-v5"),
        ("Acrobot", "Acrobot-v1"),
    ],
)
def test_a_retired_id_loads_its_successor_with_one_notice(load, capfd, name, successor):
    assert loading.inspect_environment(name).env_id == successor
    assert load(name).protocol.startswith(successor)
    (line,) = capfd.readouterr().err.splitlines()
    assert name in line and successor in line


@pytest.mark.parametrize("name", ["CartPole-v0", "HalfCheetah-v5"])
def test_loading_is_silent_and_leaves_no_files(load, capfd, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert load(name).protocol.startswith(name)
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cartpol-v1", "nearest are CartPole-v1"),
        ("CartPole-v9", "CartPole-v1"),
        ("ALE/Montezuma-v5", "ALE/MontezumaRevenge-v5"),
        ("no_such_module:Thing-v0", "PYTHONPATH"),
        ("a:b:c", "module:Id"),
        ("", "no environment"),
        (3, "Gymnasium id"),
        (lambda: 3, "must return one gymnasium.Env"),
    ],
)
def test_a_bad_name_is_refused(name, message):
    with pytest.raises(errors.ConfigError, match=message) as caught:
        loading.load_environment(name)
    assert caught.value.settings == ("train_eval.env_name",)


@pytest.mark.parametrize(
    ("name", "module", "package"),
    [("LunarLander-v3", "Box2D", "box2d"), ("MiniGrid-Other-v0", "minigrid", "minigrid")],
)
def test_a_missing_extra_gets_its_install_command(monkeypatch, name, module, package):
    for loaded in [key for key in sys.modules if key.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, loaded)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(errors.ConfigError, match=f"pip install {package}"):
        loading.load_environment(name)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("num_envs", 0),
        ("seed", -1),
        ("env_kwargs", {"gravty": 1}),
        ("env_kwargs", "size=3"),
        ("wrappers", ["gymnasium.wrappers.Missing"]),
        ("wrappers", [gymnasium.wrappers.ClipAction]),
        ("wrappers", [lambda env: None]),
        ("wrappers", gymnasium.wrappers.ClipAction),
        ("max_episode_steps", 0),
        ("num_workers", "many"),
        ("num_threads", 0),
        ("preprocessing", loading.Preprocessing),
    ],
)
def test_a_bad_setting_is_refused_by_name(setting, value):
    with pytest.raises(errors.ConfigError) as caught:
        loading.load_environment("CartPole-v1", **{setting: value})
    assert caught.value.settings == (f"load_environment.{setting}",)


def test_gin_configures_loading_inspecting_and_viewing_alike(load):
    gin.parse_config("""
        load_environment.env_kwargs = {'size': 3}
        load_environment.wrappers = [
            @Bonus, ('gymnasium.wrappers.ClipReward', {'max_reward': 5})]
        Bonus.amount = 9
        Preprocessing.frame_stack = 2
    """)
    env, info = load("DeepSea-v0"), loading.inspect_environment("DeepSea-v0")
    with loading.load_viewer("DeepSea-v0", 0) as viewer:
        for each in (env, viewer):
            assert each.reset().observation.shape == (1, 18)
            assert each.step(np.array([0])).reward == 5
        assert viewer.render().shape == (240, 240, 3)
        assert viewer.ram() is None
    assert (info.time_step_spec, info.action_spec) == (env.time_step_spec(), env.action_spec())


@pytest.mark.parametrize(
    ("name", "kind"),
    [("CartPole-v1", "discrete"), ("Pendulum-v1", "continuous"), ("Pictures-v0", "pixels")],
)
def test_kinds(name, kind):
    assert loading.inspect_environment(name).kind == kind


def test_the_memory_estimate_counts_what_each_copy_holds():
    def heavy():
        env = fault_envs.Faulty()
        env.table = np.ones(40 * 2**20, np.uint8)
        return env

    truth = 10 * 40 * 2**20
    assert truth <= loading.inspect_environment(heavy).resident_bytes(10) <= 1.3 * truth


def test_a_viewer_says_when_there_is_nothing_to_see():
    with loading.load_viewer("fault_envs:Faulty-v0", 0) as viewer:
        viewer.reset()
        with pytest.raises(errors.ConfigError, match="draws no frames"):
            viewer.render()


def test_each_call_into_an_environment_is_announced(monkeypatch):
    polls = []
    monkeypatch.setattr(phases, "poll", polls.append)
    env = loading.load_environment("CartPole-v1", 2, first_index=5)
    env.reset()
    env.step(np.array([0, 0]))
    env.close()
    env.close()
    assert polls == [5, 6, 5, None, 6, None, 5, 6, None, 5, 6, None]
    with pytest.raises(errors.TrainingError, match="closed"):
        env.reset()


class Countdown(py_environment.PyEnvironment):
    """Ends after two steps: by termination on action 2, and by truncation otherwise."""

    def observation_spec(self):
        return {
            "left": array_spec.BoundedArraySpec((), np.int32, 0, 2),
            "x": array_spec.ArraySpec((2,), np.float64),
        }

    def action_spec(self):
        return array_spec.BoundedArraySpec((), np.int64, 1, 2)

    def _reset(self):
        self._left = 2
        return ts.restart(self._observe())

    def _step(self, action):
        self._left -= 1
        ending = ts.termination if action == 2 else ts.truncation
        return (ts.transition if self._left else ending)(self._observe(), float(action))

    def _observe(self):
        return {"left": np.int32(self._left), "x": np.full(2, 0.5)}


def test_a_users_py_environment(load):
    env = load(Countdown, 2)
    assert env.action_spec() == array_spec.BoundedArraySpec((), np.int32, 1, 2)
    steps = [env.reset(), *(env.step(np.array([1, 2])) for _ in range(3))]
    assert [step.observation["left"][0] for step in steps] == [2, 1, 0, 2]
    assert [step.step_type[0] for step in steps] == [FIRST, MID, LAST, FIRST]
    np.testing.assert_equal([steps[2].discount, steps[2].reward], [[1, 0], [1, 2]])


class Discounted(Countdown):
    def __init__(self, discount):
        super().__init__()
        self._discount = discount

    def _step(self, action):
        return ts.transition(self._observe(), 1.0, self._discount)


@pytest.mark.parametrize("action_repeat", [1, 3])
def test_a_py_environments_discount_is_followed_or_refused(load, action_repeat):
    def step(discount, load=load):
        env = load(lambda: Discounted(discount), action_repeat=action_repeat)
        env.reset()
        return env.step(np.array([1]))

    assert step(0)[:3] == (MID, 1, 0)
    with pytest.raises(errors.TrainingError, match="set the agent's gamma"):
        step(0.5)
    assert step(0.5, loading.load_viewer).reward == action_repeat  # playing needs no discount


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("CartPole-v1", {}),
        ("CartPole-v1", {"num_workers": 1}),
        ("CartPole-v1", {"backend": "vector"}),
        ("ALE/Pong-v5", {}),
    ],
)
def test_a_step_is_a_send_and_a_recv(load, name, settings):
    whole, halves = (load(name, 2, 0, **settings) for _ in range(2))
    with pytest.raises(errors.TrainingError, match="only after reset"):
        halves.send(np.zeros(2, int))
    np.testing.assert_equal(whole.reset(), halves.reset())
    for actions in np.random.default_rng(0).integers(2, size=(30, 2)):
        given = actions.copy()
        halves.send(given)
        given[:] = 1 - given
        np.testing.assert_equal(whole.step(actions), halves.recv())
    np.testing.assert_equal(whole.current_time_step(), halves.current_time_step())
    with pytest.raises(errors.TrainingError, match="once after each send"):
        halves.recv()
    halves.send(actions)
    with pytest.raises(errors.TrainingError, match="only after"):
        halves.send(actions)
    assert halves.reset().is_first().all()
    halves.send(actions)  # and it is closed in the middle of a step


@pytest.mark.parametrize(
    ("name", "binding", "why"),
    [
        ("CartPole-v1", "Preprocessing.size = (42, 42)", "no observation is an image"),
        ("ALE/Pong-v5", "load_environment.num_workers = 2", "runs in native threads"),
    ],
)
def test_a_run_refuses_a_setting_that_its_environment_has_no_use_for(name, binding, why):
    with pytest.raises(errors.ConfigError, match=f"never uses {binding.split()[0]}, .*{why}"):
        tfa_ext.train_eval(env_name=name, gin_param=binding, use_rnd=False, dry_run=True, **TINY)
