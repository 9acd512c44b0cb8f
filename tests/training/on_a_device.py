"""Trains on TensorFlow's XLA_CPU device, which copies its inputs as a GPU does.

usage: on_a_device.py FOLDER, with TF_XLA_FLAGS=--tf_xla_enable_xla_devices. It writes results.npz.
"""

import contextlib
import functools
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf
import tf_keras
from rollouts import make_agent, random_rollout, state_of
from tensorflow.python.framework import constant_op, op_callbacks, ops

import tfa_ext
from tfa_ext.acting.collector import Collector
from tfa_ext.agents.on_policy import OnPolicy

HOST, DEVICE = "/device:CPU:0", "/device:XLA_CPU:0"
ONE_TOWER = ["ActorCriticNetwork.hidden_sizes = (32,)", "ActorCriticNetwork.shared = True"]
RUNS = {
    # A half-trained greedy policy scores anything from 115 to 500, by the CPU's rounding.
    "acktr": ("acktr/cartpole.gin", 20480, "episode_return"),
    "recurrent": ("rnd/hidden_cue.gin", 6144, "eval_return"),
}


def pixel_agent(env, device):
    with tf.device(device):
        return make_agent(
            tfa_ext.RndPpoAgent,
            env.observation_spec(),
            env.action_spec(),
            network=functools.partial(
                tfa_ext.ActorCriticNetwork, hidden_sizes=(8,), conv_layers=[(4, 8, 8)]
            ),
            optimizer=tf_keras.optimizers.SGD(0.05),
            bonus=tfa_ext.RndBonus(feature_size=8, pool=2),
            reward_transform="scale",
            num_epochs=1,
            num_minibatches=2,
            train_step_counter=tf.Variable(0),  # int32, which a GPU keeps on the host
        )


def two_pixel_updates():
    """The device acts, and both learn from two rollouts that pass through the same buffers."""
    small = tfa_ext.Preprocessing(size=(36, 40), frame_stack=2)
    with tfa_ext.load_environment("fault_envs:Pictures-v0", 3, 0, preprocessing=small) as env:
        host, device = pixel_agent(env, HOST), pixel_agent(env, DEVICE)
        assert device.network.weights[0].device.endswith(DEVICE)
        assert device.executor.placement.compiles_networks
        before = state_of(host)
        for name, variable in device.state_variables().items():
            variable.assign(before[name])
        collector = Collector([env], host.collect_data_spec, 6)
        collector.start(device.collect_policy)
        for _ in range(2):
            rollout, _ = collector.collect()
            _, values = host.model.forward(tf.range(21), rollout, training=False)
            np.testing.assert_allclose(values, np.vstack(rollout.policy_info["values"]), atol=1e-3)
            host.update(rollout)
            with tf.device(DEVICE):
                device.update(rollout)
    return {"before": before, "host": state_of(host), "device": state_of(device)}


@contextlib.contextmanager
def counting():
    """Yields the bytes of each tensor that goes up to the device, and of each that comes down."""
    up, down, read = {}, [], ops._EagerTensorBase._numpy

    def note(op_type, inputs, attributes, outputs, *_, **__):
        runs_there = not outputs or any(
            x.device.endswith(DEVICE) for x in outputs if tf.is_tensor(x)
        )
        for each in tf.nest.flatten(inputs):
            if tf.is_tensor(each) and runs_there != each.device.endswith(DEVICE):
                size = each.shape.num_elements() * each.dtype.size
                up.update({id(each): (each, size)}) if runs_there else down.append(size)

    def fetch(tensor):
        value = read(tensor)
        down.extend([np.asarray(value).nbytes] * tensor.device.endswith(DEVICE))
        return value

    def send(value, *rest, convert=constant_op.convert_to_eager_tensor):
        tensor = convert(value, *rest)
        if not tf.is_tensor(value) and tensor.device.endswith(DEVICE):
            up[id(tensor)] = tensor, tensor.shape.num_elements() * tensor.dtype.size
        return tensor

    op_callbacks.add_op_callback(note)
    with (
        mock.patch.object(ops._EagerTensorBase, "_numpy", fetch),
        mock.patch.object(constant_op, "convert_to_eager_tensor", send),
    ):
        yield up, down
    op_callbacks.remove_op_callback(note)


def traffic(num_envs, length):
    """Of an update with Atari's defaults: the bytes sent for each in a frame, and the transfers."""
    options = {"env_name": "ALE/Pong-v5", "num_parallel_environments": num_envs, "dry_run": True}
    with tf.device(DEVICE), tfa_ext.load_environment("ALE/Pong-v5", num_envs, 0) as env:
        agent = tfa_ext.train_eval(rollout_length=length, **options).agent
        algorithm, collector = OnPolicy(agent), Collector([env], agent.collect_data_spec, length)
        collector.start(agent.warm_up_policy)
        algorithm.learn(collector.collect()[0], 0, 1)
        rollout, _ = collector.collect()
        with counting() as (up, down):
            algorithm.learn(rollout, 0, 1)
    return sum(size for _, size in up.values()) / (num_envs * length * 84 * 84), len(up), len(down)


def a_stock_dqn_step():
    """With the int32 counter of TF-Agents' tutorial, which a GPU keeps on the host."""
    with tf.device(HOST):
        windows, counter = random_rollout(make_agent(tfa_ext.DqnAgent), 4, 3), tf.Variable(0)
    with tf.device(DEVICE):
        make_agent(tfa_ext.DqnAgent, train_step_counter=counter).train(windows)
    assert counter == 1


def main(folder):
    a_stock_dqn_step()
    results = {}
    for name, (preset, steps, score) in RUNS.items():
        options = {"num_environment_steps": steps, "num_eval_episodes": 16, "gin_param": ONE_TOWER}
        with tf.device(DEVICE):
            run = tfa_ext.train_eval(folder / name, gin_file=preset, **options)
        assert run.agent.network.weights[0].device.endswith(DEVICE)
        results[name] = (run.metrics[-1] | run.summary)[score]
    results["traffic"] = [traffic(2, 32), traffic(6, 64)]
    for name, values in two_pixel_updates().items():
        results |= {f"{name}:{key}": value for key, value in values.items()}
    np.savez(folder / "results.npz", **results)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
