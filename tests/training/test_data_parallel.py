"""Several devices and several worker processes, all on this machine's loopback."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import time

import numpy as np
import pytest
import same_update
from commands import QUICK, Command, Python, wait_until
from rollouts import assert_same_update, compiles, random_rollout, state_of
from test_stored_runs import FORMAT_2


def two_workers():
    """Returns each worker's environment variables, and its address."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]
    tasks = [
        {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": i}} for i in (0, 1)
    ]
    return [{"TF_CONFIG": json.dumps(task)} for task in tasks], addresses


@pytest.fixture(scope="module")
def alone():
    states = {}
    for make in same_update.AGENTS:
        agent = make()
        compiles(agent, False)
        before = state_of(agent)
        same_update.update(agent, random_rollout(agent, 6, 7))
        states[make.__name__] = before, state_of(agent)
    return states


@pytest.mark.parametrize("split", ["replicas", "workers"])
def test_two_make_the_same_update_as_one(alone, tmp_path, split):
    variables = two_workers()[0] if split == "workers" else [{}]
    outputs = [tmp_path / f"{index}.npz" for index in range(len(variables))]
    with contextlib.ExitStack() as stack:
        devices = str(2 // len(variables))
        processes = [
            stack.enter_context(Python(tmp_path, same_update.__file__, output, devices, env=own))
            for output, own in zip(outputs, variables, strict=True)
        ]
        for process in processes:
            process.finish(0)
    for output in outputs:
        with np.load(output) as saved:
            for agent, (before, after) in alone.items():
                theirs = {name: saved[f"{agent}:{name}"] for name in after}
                assert_same_update(before, after, theirs, tolerance=0.01)


def test_two_workers_learn_then_one_is_killed_and_one_resumes(tmp_path):
    variables, addresses = two_workers()
    flags = (
        "--env=CartPole-v1",
        "--nouse_rnd",
        "--num_epochs=4",
        "--gin_param=ActorCriticNetwork.hidden_sizes=(64,)",
        "--gin_param=RndPpoAgent.num_minibatches=4",
        "--gin_param=tfa_ext.Adam.learning_rate=3e-3",
        "--gin_param=train_eval.eval_interval_steps=8192",
        "--gin_param=train_eval.checkpoint_interval_secs=1",
        "--gin_param=train_eval.stall_timeout_secs=30",
    )
    with (
        Command(tmp_path / "chief", *flags, env=variables[0]) as chief,
        Command(tmp_path / "other", *flags, env=variables[1]) as other,
    ):
        chief.wait_for("eval  at")
        wait_until(lambda: (chief.summary["best_eval_return"] or 0) > 200, "learning")
        other.process.kill()
        assert chief.process.wait(40) == 1
    assert f"worker 1 ({addresses[1]}) was lost" in chief.output
    assert not other.root.exists()
    steps = chief.summary["env_steps"]
    resumed = Command(chief.root, *flags, f"--num-timesteps={steps + 1}")
    assert f"Resuming from {steps:,} steps" in resumed.finish(0)
    assert resumed.summary["eval_return"] > 100


def test_two_workers_resume_a_stored_run_with_its_buffer_and_stop_together(tmp_path):
    """Only the chief has the folder. Only the other worker asks to stop."""
    shutil.copytree(FORMAT_2 / "dqn", tmp_path / "0")
    script = (
        "import sys, tfa_ext\n"
        "def stop(record, agent):\n"
        "    weight = sum(float(each.numpy().sum()) for each in agent.network.weights)\n"
        "    print('It has', record['env_steps'], record['replay_steps'], weight)\n"
        "    return sys.argv[1] == '1'\n"
        "tfa_ext.train_eval(sys.argv[1], algorithm='dqn', env_name='stored_envs:Ring-v0',\n"
        "    num_environment_steps=999, callbacks=[stop])"
    )
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(Python(tmp_path, "-c", script, str(i), env=own, cwd=tmp_path))
            for i, own in enumerate(two_workers()[0])
        ]
        chief, other = (re.findall("It has (.*)", each.finish(0)) for each in workers)
    assert chief == other and len(chief) == 1 and chief[0].startswith("128 116.0 ")
    assert json.loads((tmp_path / "0/summary.json").read_text())["eval_env_steps"] == 128


def test_an_absent_worker_is_named(tmp_path):
    variables, addresses = two_workers()
    flags = (*QUICK, "--gin_param=train_eval.stall_timeout_secs=3")
    output = Command(tmp_path / "run", *flags, env=variables[0]).finish(1)
    assert f"worker 1 ({addresses[1]}) did not join" in output


def test_ctrl_c_on_the_chief_saves_while_a_peer_is_frozen(tmp_path):
    variables, _ = two_workers()
    flags = (*QUICK, "--env=CartPole-v1", "--num-timesteps=1e9")
    with (
        Command(tmp_path / "chief", *flags, env=variables[0]) as chief,
        Command(tmp_path / "other", *flags, env=variables[1]) as other,
    ):
        chief.wait_for("steps/s")
        os.killpg(other.process.pid, signal.SIGSTOP)
        time.sleep(1)
        chief.process.send_signal(signal.SIGINT)
        assert chief.process.wait(5) == 130
    assert chief.summary["env_steps"] > 0
    assert f"Saved at {chief.summary['env_steps']:,} steps" in chief.output
