"""`EnvironmentInfo.task` changes with the task, and with nothing else."""

import argparse
import functools
import json
import linecache
import os
import re
import subprocess
import sys
import threading

import fault_envs
import gin
import gymnasium
import numpy as np
import pytest

import tfa_ext
from tfa_ext.environments import definition, identity, loading

SCRIPT = """
import dataclasses, json, logging, threading
import gymnasium, numpy as np
from tfa_ext.environments import definition, identity

SIZE, UNUSED, NAMES = 3, 0, {"ash", "birch", "cedar", "dogwood"}
LOG, CHANCE, LOCK, CALLS = logging.getLogger("mine"), np.random.default_rng(), threading.Lock(), []

@dataclasses.dataclass
class Rules:
    pay: float = 1.0
    cost: int = 0

class Mine(gymnasium.Env):
    '''A docstring.'''
    action_space = gymnasium.spaces.Discrete(2)

    @staticmethod
    def reward(action):
        return action + Rules(pay=2).pay

    def step(self, action):
        '''A docstring.'''
        with LOCK:
            LOG.info(CHANCE.random()), CALLS.append(action)
        return SIZE, self.reward(action), action in {"x", "y", "z"}, len(NAMES), {}

gymnasium.register("Mine-v0", Mine)
task = identity.describe(definition.define(lambda: gymnasium.make("Mine-v0")))
"""


def task(env_name, **settings):
    return identity.describe(definition.define(env_name, **settings))


def task_of(script):
    names = {"__name__": "__main__"}
    linecache.cache["script.py"] = (
        0,
        None,
        script.splitlines(True),
        "script.py",
    )  # as IPython does
    try:
        exec(compile(script, "script.py", "exec"), names)
    finally:
        del gymnasium.registry["Mine-v0"]
    return names["task"]


def test_another_process_finds_the_same(tmp_path):
    (tmp_path / "mine.py").write_text(f"{SCRIPT}print(json.dumps(task))")
    command = [sys.executable, tmp_path / "mine.py"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert json.loads(printed) == task_of(SCRIPT)


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("= 3, 0,", "= 4, 0,", False),
        ("Rules(pay=2).pay", "Rules(cost=2).pay", False),
        ("birch", "beech", False),
        ("action + Rules", "action - Rules", False),
        ("float = 1.0", "float = 2.0", False),
        ("Discrete(2)", "Discrete(3)", False),
        ('"Mine-v0", Mine', '"Mine-v0", Mine, max_episode_steps=9', False),
        ("= 3, 0,", "= 3, 1,", True),
        ("A docstring.", "Other words.", True),
        ("class Mine", "# A comment.\n\nclass Mine", True),
        ("task =", "Mine().step(Mine.action_space.sample())\ntask =", True),
    ],
)
def test_only_edits_that_matter_count(old, new, is_same):
    assert old in SCRIPT
    assert (task_of(SCRIPT.replace(old, new)) == task_of(SCRIPT)) == is_same


class Factory:
    def __init__(self, length):
        self.length, self.lock, self.itself = length, threading.Lock(), self

    def __call__(self):
        return fault_envs.Faulty(episode_length=self.length)


def registered(n):
    gymnasium.register("Registered-v0", "fault_envs:Faulty", kwargs={"episode_length": n})
    try:
        return task("Registered-v0")
    finally:
        del gymnasium.registry["Registered-v0"]


def from_arguments(n):
    arguments = argparse.Namespace(length=n, started=object(), noise=os.urandom(8))
    return task(lambda: fault_envs.Faulty(episode_length=arguments.length))


@pytest.mark.parametrize(
    "given",
    [
        registered,
        from_arguments,
        lambda n: task("CartPole-v1", max_episode_steps=n),
        lambda n: task("FrozenLake-v1", env_kwargs={"desc": ["S" + "F" * n + "G"]}),
        lambda n: task(fault_envs.Faulty, env_kwargs={"map": np.arange(5000) == 2500 + n}),
        lambda n: task("CartPole-v1", wrappers=[(fault_envs.Bonus, {"amount": n})]),
        lambda n: task("CartPole-v1", wrappers=[lambda env: fault_envs.Bonus(env, n)]),
        lambda n: task("CartPole-v1", env_kwargs={"shape": [np.sign, np.tanh][n % 2]}),
        lambda n: task("CartPole-v1", env_kwargs={"names": re.compile("a" * n)}),
        lambda n: task("ALE/Pong-v5", atari_protocol=tfa_ext.AtariProtocol(noop_max=n)),
        lambda n: task("ALE/Pong-v5", env_kwargs={"mode": n}),
        lambda n: task(lambda: fault_envs.Faulty(episode_length=n)),
        lambda n: task(lambda length=n: fault_envs.Faulty(episode_length=length)),
        lambda n: task(functools.partial(fault_envs.Faulty, episode_length=n)),
        lambda n: task(Factory(n)),
        lambda n: task(Factory(n).__call__),
    ],
)
def test_a_change_shows_however_the_environment_was_given(given):
    assert given(3) == given(3) != given(4)


def test_one_task_given_in_two_ways_is_one():
    assert task("CartPole-v1") == {"env_name": "CartPole-v1", "max_episode_steps": "500"}
    assert task("CartPole-v1") == task("CartPole", max_episode_steps=500)
    assert task("FrozenLake-v1") == task("FrozenLake-v1", env_kwargs={"map_name": "4x4"})
    as_list = task("CartPole-v1", env_kwargs={"a": [1, "b"], "render_mode": "human"})
    assert as_list == task("CartPole-v1", env_kwargs={"a": (np.int64(1), "b")})


def test_bindings_count_if_the_environment_reads_them():
    def bound(text, **settings):
        gin.parse_config(text)
        return loading.inspect_environment("CartPole-v1", **settings).task

    wrapped = functools.partial(bound, wrappers=[fault_envs.Bonus])
    assert wrapped("") == wrapped("Bonus.amount = 0.0")
    assert wrapped("Bonus.amount = 2") == wrapped("", num_workers=1)
    assert wrapped("")["Bonus.amount"] == "2"
    assert bound("") == task("CartPole-v1")
    assert "Bonus.amount = 2" in gin.operative_config_str()


def test_no_text_is_legible():
    make = functools.partial(fault_envs.Faulty, marker="swordfish")
    described = task(make, env_kwargs={"password": "swordfish", "level": 2})
    assert "swordfish" not in str(described) and described["env_kwargs.level"] == "2"
