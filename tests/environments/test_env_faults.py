"""Environments that raise, die, block or return bad data, in this process and in workers."""

import time

import numpy as np
import psutil
import pytest

from tfa_ext import errors
from tfa_ext.environments import loading
from tfa_ext.supervision import phases

FAULTY = "fault_envs:Faulty-v0"


@pytest.fixture(autouse=True)
def no_child_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


def run(name=FAULTY, num_workers=0, **fault):
    """Steps environments 10 to 13, of which only 12 is faulty wherever that can be arranged."""
    kwargs = fault if fault.get("when") == "init" else {"only_index": 12, **fault}
    settings = {"env_kwargs": kwargs, "first_index": 10, "num_workers": num_workers}
    with loading.load_environment(name, 4, 0, **settings) as env:
        env.reset()
        for _ in range(4):
            env.step(np.zeros(4, np.int32))


@pytest.mark.parametrize("field", ["observation", "reward"])
@pytest.mark.parametrize(
    ("what", "problem"),
    [("nan", "holds NaN"), ("inf", "holds an infinity"), ("shape", "has shape")],
)
@pytest.mark.parametrize("name", [FAULTY, "fault_envs:Pictures-v0"])
def test_bad_data_names_environment_step_and_field(name, what, problem, field):
    with pytest.raises(errors.TrainingError, match=f"Environment 12 .* step 3: {field} {problem}"):
        run(name, fault=f"{what}_{field}", step=3)


def test_bad_data_in_a_worker():
    with pytest.raises(errors.TrainingError, match="Environment 12 .* step 3: reward holds NaN"):
        run(num_workers=1, fault="nan_reward", step=3)


def test_a_nan_action_is_blamed_on_the_policy(load):
    env = load("Pendulum-v1")
    env.reset()
    with pytest.raises(errors.TrainingError, match="policy"):
        env.step(np.array([[np.nan]]))


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(
    ("when", "index"), [("init", 10), ("reset", 12), ("step", 12), ("close", 12)]
)
def test_an_exception_gives_its_index_and_traceback(when, index, num_workers):
    with pytest.raises(errors.TrainingError, match=f"^Environment {index} raised") as caught:
        run(num_workers=num_workers, fault="raise", when=when)
    assert f"RuntimeError: injected fault in {when}" in str(caught.value)
    assert "in _misbehave" in str(caught.value)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"fault": "signal", "step": 2}, "Environment 12 died at step 2.*SIGKILL"),
        ({"fault": "exit", "when": "init"}, "Environment 10 died while starting.*status 3"),
        ({"fault": "signal", "when": "close"}, "Environment 12 died while it was being closed"),
    ],
)
def test_a_dead_worker_gives_its_index_and_signal(fault, message):
    with pytest.raises(errors.TrainingError, match=message):
        run(num_workers=1, **fault)


@pytest.mark.parametrize(
    ("fault", "when", "index"),
    [("hang", "init", 10), ("hold_gil", "step", 12), ("hang", "close", 12)],
)
def test_a_blocked_worker_gives_its_index_and_stack(monkeypatch, capfd, fault, when, index):
    monkeypatch.setattr(phases, "stall_timeout", lambda: 0.7)
    with pytest.raises(errors.TrainingError, match=f"Environment {index} is stuck"):
        run(num_workers=1, fault=fault, when=when)
    assert "in _misbehave" in capfd.readouterr().err


def test_a_slow_worker_that_keeps_finishing_environments_is_not_stuck(load, monkeypatch):
    env = load(FAULTY, 15, num_workers=1, env_kwargs={"fault": "slow", "seconds": 0.1})
    env.reset()
    monkeypatch.setattr(phases, "stall_timeout", lambda: 1.0)
    assert env.step(np.ones(15, np.int32)).reward.sum() == 15
    env.close()


def test_a_worker_steps_while_nobody_waits_for_it(load, tmp_path):
    marker = tmp_path / "stepping"
    env = load(FAULTY, num_workers=1, env_kwargs={"fault": "slow", "marker": str(marker)})
    env.reset()
    env.send(np.ones(1, np.int32))
    deadline = phases.Deadline(60)
    while not (marker.exists() or deadline.expired()):
        time.sleep(0.01)
    assert marker.exists() and env.recv().reward == 1
    env.close()


def test_a_stop_request_ends_the_wait_and_the_workers(monkeypatch):
    def stop():
        raise phases.StopRequested(2, "received SIGINT")

    with loading.load_environment(FAULTY, num_workers=1, env_kwargs={"fault": "hang"}) as env:
        env.reset()
        monkeypatch.setattr(phases, "check_stop", stop)
        with pytest.raises(phases.StopRequested):
            env.step(np.array([0]))
        with pytest.raises(errors.TrainingError, match="Load it again"):
            env.reset()


def test_a_crash_while_inspecting_spares_the_trainer():
    fault = {"fault": "signal", "when": "init", "signal_name": "SIGKILL"}
    with pytest.raises(errors.TrainingError, match="Environment 0 died.*SIGKILL"):
        loading.inspect_environment(FAULTY, num_workers=2, env_kwargs=fault)


def test_bad_arguments_in_a_worker_are_a_refusal():
    with pytest.raises(errors.ConfigError, match="colour") as caught:
        run(num_workers=1, colour="red")
    assert caught.value.settings == ("load_environment.env_kwargs",)
