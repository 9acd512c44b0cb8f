"""A Gymnasium `VectorEnv` gives what its plain environments would."""

import os

import gymnasium
import numpy as np
import pytest
from gymnasium import vector
from own_envs import Walk, Walks

from tfa_ext import ConfigError, TrainingError
from tfa_ext.environments import loading, source

MODES = ["NextStep", "SameStep", "Disabled"]
COUNT = 5


def played(env, choices=3, steps=80):
    """Each step's arrays and endings, under actions that depend on nothing but the step."""
    rng, seen = np.random.default_rng(0), [(env.reset(), {})]
    for _ in range(steps):
        seen.append((env.step(rng.integers(choices, size=COUNT)), dict(env.endings)))
    return seen


def assert_alike(ours, plain):
    types = np.array([step.step_type for step, _ in plain])
    discounts = np.array([step.discount for step, _ in plain])
    assert set(discounts[types == source.LAST]) == {0, 1}  # both ways to end
    np.testing.assert_equal(ours, plain)


@pytest.mark.parametrize("mode", MODES)
def test_a_batched_simulator_gives_the_plain_transitions_in_one_call_a_step(load, mode):
    env = load(lambda num_envs: Walks(num_envs, mode), COUNT, 3)
    Walks.steps_by_size.clear()
    ours, plain = played(env), played(load(Walk, COUNT, 3))
    assert_alike(ours, plain)
    assert Walks.steps_by_size == [COUNT] * 80 and "one VectorEnv" in env.protocol
    assert {"is_success": 1, "at/place": 3} in [x for _, own in ours for x in own.values()]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_batch_that_is_taken_apart_keeps_what_its_function_did_to_each_row(load, num_workers):
    def make(num_envs):
        batch = vector.SyncVectorEnv([Walk] * (num_envs - 1) + [lambda: Walk(goal=1)])
        batch.reset()
        batch.envs[0].set_wrapper_attr("_goal", 2)
        return batch

    env = load(make, 3, first_index=7, num_workers=num_workers)
    env.reset()
    assert [env.step([2] * 3).is_last().argmax() for _ in range(3)] == [2, 0, 1]


def test_an_async_batch_has_a_worker_for_each_row_and_forks_nothing(load, monkeypatch):
    def make(num_envs):
        return gymnasium.make_vec("CartPole-v1", num_envs, "async")

    monkeypatch.setattr(os, "fork", None)
    assert loading.inspect_environment(make).resident_bytes(16) < 2 * 2**30
    assert "2 workers" in load(make, 2).protocol
    assert "one VectorEnv" in load(lambda num_envs: vector.VectorWrapper(make(num_envs))).protocol


def test_ales_own_batch_pays_the_games_scores(load):
    env = load(lambda num_envs: gymnasium.make_vec("ale_py:ALE/Asterix-v5", num_envs), seed=1)
    env.reset()
    actions = np.random.default_rng(0).integers(9, size=(150, 1))
    assert max(env.step(action).reward for action in actions) == 50


def test_a_batchs_own_masks_and_shared_numbers_are_read(load):
    class Shares(Walks):
        def action_masks(self):
            return super()._info()["action_mask"]

        def _info(self):
            return {"weights": np.array([0.1, 0.9]), "scale": np.array([7.0])}

    ours, plain = played(load(Shares, COUNT, 3)), played(load(Walk, COUNT, 3))
    assert_alike([(step, {}) for step, _ in ours], [(step, {}) for step, _ in plain])
    assert {"scale": 7} in [numbers for _, own in ours for numbers in own.values()]


@pytest.mark.parametrize("backend", ["gymnasium", "single"])
def test_a_restart_in_the_last_step_is_read_rightly_or_refused(load, backend):
    class Old(Walks):
        def step(self, actions):
            *outcome, info = super().step(actions)
            return *outcome, {k.replace("final_obs", "final_observation"): info[k] for k in info}

    said = load(Old, COUNT, 3, env_kwargs={"mode": "SameStep"}, backend=backend)
    assert_alike(played(said), played(load(Walk, COUNT, 3)))
    unsaid = {"mode": "SameStep", "says": "NextStep"}
    with pytest.raises(TrainingError, match=r"metadata\['autoreset_mode'\]"):
        played(load(Old, COUNT, env_kwargs=unsaid, backend=backend))


@pytest.mark.parametrize("mode", MODES)
def test_one_inside_a_wrapper_keeps_its_mode(load, mode):
    def make(num_envs):
        return vector.VectorWrapper(vector.SyncVectorEnv([Walk] * num_envs, autoreset_mode=mode))

    assert_alike(played(load(make, COUNT, 3)), played(load(Walk, COUNT, 3)))


class Levels(Walk):
    """Each reset takes the next of four levels."""

    level = -1

    def reset(self, **keywords):
        self.level = (self.level + 1) % 4
        return super().reset(**keywords)

    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info | {"level": self.level}


@pytest.mark.parametrize("mode", MODES)
def test_a_list_of_levels_is_visited_evenly(load, mode):
    def make(num_envs):
        return vector.VectorWrapper(vector.SyncVectorEnv([Levels] * num_envs, autoreset_mode=mode))

    seen = played(load(make, COUNT, 3), steps=600)
    levels = [int(each["level"]) for _, endings in seen for each in endings.values()]
    np.testing.assert_allclose(np.bincount(levels, minlength=4) / len(levels), 0.25, atol=0.05)


@pytest.mark.parametrize(
    ("mask", "problem"), [((1, 0.5, 1), "only 0 and 1"), ((1, np.nan, 1), "NaN"), ((1,), "shape")]
)
def test_masks_that_a_batch_keeps_as_objects_are_checked(load, mask, problem):
    class Wrong(Walk):
        def reset(self, **keywords):
            return super().reset(**keywords)[0], {"action_mask": (1, 1, 1)}

        def step(self, action):
            return *super().step(action)[:4], {"action_mask": mask}

    env = load(lambda num_envs: vector.VectorWrapper(vector.SyncVectorEnv([Wrong] * num_envs)), 5)
    with pytest.raises(TrainingError, match=f"Environment 0 .*action_mask.*{problem}"):
        played(env)


@pytest.mark.parametrize(
    ("made", "settings", "cause"),
    [
        ({"mode": "SameStep", "reads_mask": False}, {}, "does not read options"),
        ({"mode": "Disabled"}, {"max_episode_steps": 4}, "max_episode_steps is set"),
        ({"mode": "SameStep"}, {"action_repeat": 2}, "action_repeat is set"),
        ({}, {"wrappers": [gymnasium.Wrapper]}, "wrappers is set"),
    ],
)
def test_what_a_batch_cannot_do_is_done_row_by_row(load, made, settings, cause, capsys):
    env = load(Walks, COUNT, 3, env_kwargs=made, **settings)
    assert_alike(played(env), played(load(Walk, COUNT, 3, **settings)))
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "backend", "is_one"),
    [
        ("own_envs:Walk-v0", "gymnasium", True),
        ("own_envs:Walk-v0", "single", False),
        ("own_envs:Walks-v0", "gymnasium", True),
        ("own_envs:Walks-v0", "single", False),
    ],
)
def test_an_ids_vector_entry_point_takes_the_time_limit(load, name, backend, is_one):
    env = load(name, COUNT, 3, backend=backend, max_episode_steps=4)
    assert_alike(played(env), played(load(Walk, COUNT, 3, max_episode_steps=4)))
    assert ("one VectorEnv" in env.protocol) == is_one


def test_gymnasiums_vector_cartpole_must_be_asked_for(load):
    assert "in-process" in load("CartPole-v1", 2).protocol
    assert "one VectorEnv" in load("CartPole-v1", 2, backend="vector").protocol


def test_what_cannot_work_is_refused_with_the_line_to_write(load):
    for given in (Walks(2), lambda: Walks(2)):
        with pytest.raises(ConfigError, match="env_name=lambda num_envs:"):
            load(given, 2)
    with pytest.raises(ConfigError, match="VectorEnv of that many"):
        load(lambda num_envs: Walks(7), 2)
    with pytest.raises(ConfigError, match="no vector entry point"):
        load("Acrobot-v1", 2, backend="vector")
    with pytest.raises(ConfigError, match="NormalizeObservation keeps running statistics"):
        load(lambda num_envs: gymnasium.wrappers.vector.NormalizeObservation(Walks(num_envs)), 2)


def test_bad_data_names_its_row(load):
    class Broken(Walks):
        def step(self, actions):
            observation, *rest = super().step(actions)
            observation[-1, 0] = np.nan
            return observation, *rest

    with pytest.raises(TrainingError, match="Environment 4 returned bad data at step 1: .*NaN"):
        played(load(Broken, COUNT))
