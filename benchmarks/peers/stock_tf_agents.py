"""Stock TF-Agents' PPOAgent on 32 games of Pong, with our environment and oneDNN on.

The agent has no minibatches of its own, so it is given whole games a quarter at a time. It has no
shared torso either, so it trains two Nature CNNs.
"""

import tfa_ext  # selects Keras 2, so it comes before TensorFlow

# isort: split
import argparse
import functools
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras
from tf_agents.agents.ppo.ppo_clip_agent import PPOClipAgent
from tf_agents.drivers.dynamic_step_driver import DynamicStepDriver
from tf_agents.environments.tf_py_environment import TFPyEnvironment
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.networks.value_network import ValueNetwork
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.utils import common
from update_log import log_update

GAMES, EPOCHS, MINIBATCHES = 32, 4, 4


def nature_cnn() -> dict:
    return {
        "preprocessing_layers": tf_keras.layers.Rescaling(1 / 255),
        "conv_layer_params": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],
        "fc_layer_params": (512,),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("length", type=int)
    parser.add_argument("rollouts", type=int)
    parser.add_argument("--root_dir", type=Path, required=True)
    options = parser.parse_args()
    env = TFPyEnvironment(tfa_ext.load_environment("PongNoFrameskip-v4", GAMES, seed=0))
    agent = PPOClipAgent(
        env.time_step_spec(),
        env.action_spec(),
        tf_keras.optimizers.Adam(2.5e-4),
        ActorDistributionNetwork(env.observation_spec(), env.action_spec(), **nature_cnn()),
        ValueNetwork(env.observation_spec(), **nature_cnn()),
        importance_ratio_clipping=0.1,
        num_epochs=1,
        use_gae=True,
        normalize_observations=False,
        normalize_rewards=False,
        compute_value_and_advantage_in_train=False,  # takes values from collection, as we do
        update_normalizers_in_train=False,
    )
    buffer = TFUniformReplayBuffer(agent.collect_data_spec, GAMES, options.length)
    driver = DynamicStepDriver(env, agent.collect_policy, [buffer.add_batch], num_steps=10**9)
    collect = common.function(driver.run)
    prepare, train = common.function(agent.preprocess_sequence), common.function(agent.train)
    for done in range(1, options.rollouts + 1):
        collect(maximum_iterations=options.length)
        experience = prepare(buffer.gather_all())
        for _ in range(EPOCHS):
            for games in np.random.permutation(GAMES).reshape(MINIBATCHES, -1):
                train(
                    tf.nest.map_structure(functools.partial(tf.gather, indices=games), experience)
                )
        buffer.clear()
        log_update(options.root_dir, done * GAMES * options.length)


if __name__ == "__main__":
    main()
