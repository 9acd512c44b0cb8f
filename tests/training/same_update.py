"""Makes one update of each agent on fixed data, shared among replicas or workers, and saves it.

usage: same_update.py OUTPUT NUM_DEVICES, with TF_CONFIG set for several workers.
"""

import functools
import sys

import gin
import numpy as np
import tensorflow as tf
import tf_keras
from rollouts import CONTINUOUS, IMAGE, make_agent, random_rollout, state_of

import tfa_ext
from tfa_ext.agents.algorithm import Chunking, RolloutShape
from tfa_ext.agents.off_policy import OffPolicy
from tfa_ext.training import cluster, hardware, settings

NETWORK = functools.partial(tfa_ext.ActorCriticNetwork, hidden_sizes=(8,), conv_layers=[(4, 8, 8)])


def rnd_ppo():
    return make_agent(
        tfa_ext.RndPpoAgent,
        action=CONTINUOUS,
        network=NETWORK,
        optimizer=tf_keras.optimizers.SGD(0.05),
        bonus=tfa_ext.RndBonus(feature_size=8, update_proportion=0.5),
        reward_transform="scale",
        num_epochs=2,
        num_minibatches=2,
        chunk_size=4,
    )


def acktr():
    kfac = functools.partial(tfa_ext.Kfac, inverse_period=1)
    return make_agent(tfa_ext.AcktrAgent, IMAGE, network=NETWORK, optimizer=kfac, fisher_samples=24)


def ppo_with_kfac():
    bonus = tfa_ext.RndBonus(feature_size=3)
    options = {"num_epochs": 1, "num_minibatches": 2, "chunk_size": 8}
    return make_agent(
        tfa_ext.RndPpoAgent, network=NETWORK, optimizer=tfa_ext.Kfac, bonus=bonus, **options
    )


def dqn():
    gin.parse_config(["DqnNetwork.hidden_sizes = (8,)", "DqnNetwork.conv_layers = [(4, 8, 8)]"])
    gin.parse_config(["DqnNetwork.noisy = True", "ReplayBuffer.capacity = 500"])
    options = {"batch_size": 10, "updates_per_step": 0.08, "augment": True, "chunk_size": 4}
    sgd, bonus = tf_keras.optimizers.SGD(0.01), BrightnessBonus()
    return make_agent(tfa_ext.DqnAgent, IMAGE, optimizer=sgd, bonus=bonus, **options)


class BrightnessBonus(tfa_ext.Bonus):
    def visit(self, observation, memory):
        return observation[:, 0, 0, -1] / 255


def update(agent, experience):
    if not isinstance(agent, tfa_ext.DqnAgent):
        agent.update(experience)
        if getattr(agent.optimizer, "scaling", None) == "adam":  # now in the bases of the first
            agent.update(experience)
        return
    algorithm, (count, columns) = OffPolicy(agent), experience.step_type.shape
    algorithm.allocate(
        RolloutShape(count, columns - 1), Chunking(agent.executor.placement.chunk_size, False)
    )
    starts = tf.concat([tf.zeros([count, 1], tf.int32), experience.step_type[:, 1:]], 1)
    algorithm.learn(experience._replace(step_type=starts), 0.0, 1.0)


AGENTS = (rnd_ppo, acktr, ppo_with_kfac, dqn)


def main(output, num_devices):
    wanted = settings.Settings(dry_run=True, num_devices=int(num_devices))
    strategy = hardware.choose_hardware(wanted, cluster.find_cluster()).strategy
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})  # one run each
    results = {}
    for make in AGENTS:
        alone = make()
        start, experience = state_of(alone), random_rollout(alone, 6, 7)
        with strategy.scope():
            agent = make()
        for name, variable in agent.state_variables().items():
            variable.assign(start[name])
        replicas = agent.executor.replicas
        if replicas.num_workers == 1 and make is acktr:  # the way that Learner calls an agent
            shares = strategy.experimental_distribute_values_from_function(
                lambda context, whole=experience: tf.nest.map_structure(
                    lambda x: tf.split(x, 2)[context.replica_id_in_sync_group], whole
                )
            )
            tf.function(functools.partial(strategy.run, agent.train))((shares,))
        else:
            update(agent, tf.nest.map_structure(replicas.own_share, experience))
        results |= {f"{make.__name__}:{name}": value for name, value in state_of(agent).items()}
    np.savez(output, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
