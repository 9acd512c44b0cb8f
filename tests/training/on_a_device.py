"""Trains on TensorFlow's XLA_CPU device, which copies its inputs as a GPU does.

usage: on_a_device.py FOLDER, with TF_XLA_FLAGS=--tf_xla_enable_xla_devices. It writes results.npz.
"""

import functools
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras
from rollouts import make_agent, random_rollout, state_of

import tfa_ext
from tfa_ext.acting.actor import Actor
from tfa_ext.acting.collector import Collector

HOST, DEVICE = "/device:CPU:0", "/device:XLA_CPU:0"
ONE_TOWER = ["ActorCriticNetwork.hidden_sizes = (32,)", "ActorCriticNetwork.shared = True"]
RUNS = {
    # A half-trained greedy policy scores anything from 115 to 500, by the CPU's rounding.
    "acktr": ("acktr/cartpole.gin", 20480, "episode_return"),
    "recurrent": ("rnd/hidden_cue.gin", 6144, "eval_return"),
}


def two_pixel_updates(device, before=None):
    """Both rollouts pass through the same buffers. Returns the state before and after.

    Each device has random numbers of its own, so the weights and the actions come from the host.
    """
    small = tfa_ext.Preprocessing(size=(36, 40), frame_stack=2)
    with tfa_ext.load_environment("fault_envs:Pictures-v0", 3, 0, preprocessing=small) as env:
        with tf.device(device):
            agent = make_agent(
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
            before = before or state_of(agent)
            for name, variable in agent.state_variables().items():
                variable.assign(before[name])
            actor = Actor(agent.collect_policy, 3, False)
            collector = Collector(env, agent.collect_data_spec, 6)
            for _ in range(2):
                with tf.device(HOST):
                    rollout, _ = collector.collect(actor)
                agent.update(rollout)
            features = agent.bonus.score(rollout, learn=False).target_features
        assert features.device.endswith(HOST)  # on the device, they would cross for every chunk
        assert agent.network.weights[0].device.endswith(device)
        return before, state_of(agent)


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
    before, host = two_pixel_updates(HOST)
    states = {"before": before, "host": host, "device": two_pixel_updates(DEVICE, before)[1]}
    for name, values in states.items():
        results |= {f"{name}:{key}": value for key, value in values.items()}
    np.savez(folder / "results.npz", **results)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
