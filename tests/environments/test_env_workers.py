"""Workers give the same results as this process, and get all that their environments need."""

import os
import subprocess
import sys
import threading

import fault_envs
import gin
import gymnasium
import numpy as np
import psutil
import pytest

import tfa_ext
from tfa_ext import errors
from tfa_ext.environments import loading


def test_results_do_not_depend_on_the_workers(load):
    """The frames are larger than a socket's buffer, and the shares are unequal."""
    kwargs = {"shape": (224, 240, 3), "episode_length": 3}
    wanted = loading.Preprocessing(grayscale=False, size=None)
    actions = np.random.default_rng(0).integers(2, size=(6, 5))
    runs = []
    for num_workers in (0, 2):
        settings = {"env_kwargs": kwargs, "preprocessing": wanted, "num_workers": num_workers}
        env = load("fault_envs:Pictures-v0", 5, 3, **settings)
        runs.append([env.reset(), *map(env.step, actions), env.reset()])
    assert "2 workers" in env.protocol
    np.testing.assert_equal(runs[0], runs[1])


def test_bindings_reach_a_worker_and_the_operative_config_but_tensorflow_does_not(load):
    class NoTensorFlow(gymnasium.Wrapper):
        def step(self, action):
            assert "tensorflow" not in sys.modules
            return self.env.step(action)

    import tf_agents.networks.value_network  # noqa: F401  (registers ValueNetwork)

    gin.parse_config("""
        AMOUNT = 10
        Bonus.amount = %AMOUNT
        extra/Bonus.amount = 100
        ValueNetwork.preprocessing_combiner = @ValueNetwork
    """)
    gin.bind_parameter("ValueNetwork.name", threading.Lock())
    wrappers = [fault_envs.Bonus, gin.get_configurable("extra/Bonus"), NoTensorFlow]
    env = load("fault_envs:Faulty-v0", num_workers=1, wrappers=wrappers)
    env.reset()
    assert env.step(np.array([1])).reward == 111
    for line in ("AMOUNT = 10", "Bonus.amount = %AMOUNT", "extra/Bonus.amount = 100"):
        assert line in gin.operative_config_str()


def test_what_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(errors.ConfigError, match="cannot be sent to a worker"):
        loading.load_environment(lambda: lock, num_workers=1)


def test_the_memory_estimate_covers_the_workers(load):
    estimate = loading.inspect_environment("CartPole-v1", num_workers=2).resident_bytes(4)
    before = set(psutil.Process().children())
    load("CartPole-v1", 4, num_workers=2).reset()
    truth = sum(child.memory_info().rss for child in set(psutil.Process().children()) - before)
    assert truth <= estimate <= 1.35 * truth


# It has no __main__ guard, and uses the pool directly to spare the test an import of TensorFlow.
SCRIPT = """
import gin, gymnasium, numpy as np, psutil
from tfa_ext.environments import definition
from tfa_ext.environments.workers import pool

@gin.configurable
class Mine(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(9)

    def __init__(self, shown=0):
        self.shown = shown

    def reset(self, *, seed=None, options=None):
        return self.shown, {}

    def step(self, action):
        sum(iter(int, 1))

@gin.configurable
def add(env, amount=0):
    return gymnasium.wrappers.TransformObservation(env, lambda x: x + amount, None)

gymnasium.register("Mine-v0", "__main__:Mine")
gin.constant("THREE", 3)
gin.parse_config(["Mine.shown = 4", "add.amount = %THREE"])
plan = definition.define(lambda: gymnasium.make("Mine-v0"), wrappers=[add])
running = pool.Pool(plan, {0: 0}, 1)
print(running.reset().frames[0][0], psutil.Process().children()[0].pid, flush=True)
running.send(np.array([0]))
running.recv()
"""


def test_a_scripts_own_classes_travel_and_its_worker_dies_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    variables = {**os.environ, "PYTHONPATH": os.path.dirname(tfa_ext.__path__[0])}
    command = [sys.executable, tmp_path / "script.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as script:
        try:
            shown, worker_pid = map(int, script.stdout.readline().split())
            assert psutil.pid_exists(worker_pid)
        finally:
            script.kill()
        # The worker shares the script's stdout, which ends only when both have gone.
        assert script.communicate(timeout=20)[0] == b""
    assert shown == 7
