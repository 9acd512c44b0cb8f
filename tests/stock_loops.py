"""The two shapes of PPO program in TF-Agents 0.19, for any class with stock PPO's constructor.

Each yields the steps so far and the mean return of recent episodes, after every update.
"""

import tfa_ext  # selects Keras 2, so it comes before TensorFlow

# isort: split
import queue

import numpy as np
import tensorflow as tf
import tf_keras
from tf_agents.drivers.dynamic_episode_driver import DynamicEpisodeDriver
from tf_agents.environments.tf_py_environment import TFPyEnvironment
from tf_agents.metrics import py_metrics, tf_metrics
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.networks.value_network import ValueNetwork
from tf_agents.policies.policy_saver import PolicySaver
from tf_agents.policies.py_tf_eager_policy import PyTFEagerPolicy
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.train import actor, ppo_learner, triggers
from tf_agents.train.utils import spec_utils, train_utils
from tf_agents.utils import common

KEPT = []  # learners, since freeing a dataset's iterator can wait long for a thread that sleeps


def networks(observation_spec, action_spec, sizes):
    layers = {"fc_layer_params": sizes, "activation_fn": tf.tanh}
    return {
        "actor_net": ActorDistributionNetwork(observation_spec, action_spec, **layers),
        "value_net": ValueNetwork(observation_spec, **layers),
    }


def with_driver(agent_class, folder, seed, envs=30, sizes=(200, 100), rate=1e-3, saves=True):
    """Whole episodes from a batch of environments, and 25 epochs on all of them at once."""
    tf_keras.utils.set_random_seed(seed)
    env = TFPyEnvironment(tfa_ext.load_environment("CartPole-v1", envs, seed=seed))
    counter = tf.Variable(0, dtype=tf.int64)
    agent = agent_class(
        env.time_step_spec(),
        env.action_spec(),
        tf.compat.v1.train.AdamOptimizer(rate),
        **networks(env.observation_spec(), env.action_spec(), sizes),
        entropy_regularization=0.0,
        importance_ratio_clipping=0.2,
        normalize_observations=False,
        normalize_rewards=False,
        use_gae=True,
        num_epochs=25,
        debug_summaries=False,
        summarize_grads_and_vars=False,
        train_step_counter=counter,
    )
    agent.initialize()
    buffer = TFUniformReplayBuffer(agent.collect_data_spec, envs, 1001)
    steps = tf_metrics.EnvironmentSteps()
    score = tf_metrics.AverageReturnMetric(batch_size=envs, buffer_size=envs)
    observers = [buffer.add_batch, steps, score]
    driver = DynamicEpisodeDriver(env, agent.collect_policy, observers, num_episodes=envs)
    if saves:
        common.Checkpointer(f"{folder}/train", agent=agent, global_step=counter).save(counter)
        PolicySaver(agent.policy, train_step=counter).save(f"{folder}/policy")
    collect = common.function(driver.run, autograph=False)
    agent.train = common.function(agent.train, autograph=False)
    train = common.function(lambda: agent.train(experience=buffer.gather_all()))
    writer = tf.summary.create_file_writer(f"{folder}/train")
    while True:
        with writer.as_default(), tf.summary.record_if(lambda: counter % 50 == 0):
            collect()
            train()
        buffer.clear()
        yield int(steps.result()), float(score.result())


def with_learner(agent_class, folder, seed, length=2048, sizes=(64, 64), rate=3e-4, saves=True):
    """An `Actor` on one environment, and a `PPOLearner` on shuffled minibatches of 64 steps."""
    tf_keras.utils.set_random_seed(seed)
    env = tfa_ext.load_environment("CartPole-v1", 1, seed=seed)
    observation_spec, action_spec, time_step_spec = spec_utils.get_tensor_specs(env)
    counter, updates = train_utils.create_train_step(), tf.Variable(0.0)
    agent = agent_class(
        time_step_spec,
        action_spec,
        optimizer=tf.compat.v1.train.AdamOptimizer(
            lambda: rate * (1 - updates / 1600), epsilon=1e-5
        ),
        **networks(observation_spec, action_spec, sizes),
        importance_ratio_clipping=0.2,
        lambda_value=0.95,
        discount_factor=0.99,
        entropy_regularization=0.0,
        value_pred_loss_coef=0.5,
        num_epochs=1,
        use_gae=True,
        use_td_lambda_return=True,
        gradient_clipping=0.5,
        value_clipping=None,
        compute_value_and_advantage_in_train=False,
        update_normalizers_in_train=False,
        train_step_counter=counter,
    )
    agent.initialize()
    tables = [Table(agent), Table(agent)]
    saving = (
        [triggers.PolicySavedModelTrigger(f"{folder}/policy", agent, counter, 5000)]
        if saves
        else []
    )
    learner = ppo_learner.PPOLearner(
        str(folder),
        counter,
        agent,
        *(table.dataset for table in tables),
        num_samples=1,
        num_epochs=10,
        minibatch_size=64,
        shuffle_buffer_size=length,
        triggers=[*saving, triggers.StepPerSecondLogTrigger(counter, 1000)],
    )
    KEPT.append(learner)
    rows = []
    steps, score = py_metrics.EnvironmentSteps(), py_metrics.AverageReturnMetric(buffer_size=10)
    policy = PyTFEagerPolicy(agent.collect_policy, use_tf_function=True, batch_time_steps=False)
    collector = actor.Actor(
        env, policy, counter, steps_per_run=length, observers=[rows.append], metrics=[steps, score]
    )
    try:
        while True:
            collector.run()
            for table in tables:
                table.put(tf.nest.map_structure(lambda *x: np.concatenate(x), *rows[:length]))
            rows.clear()
            learner.run()
            updates.assign_add(1)
            yield int(steps.result()), float(score.result())
    finally:
        for table in tables:
            table.put(None)


class Table(queue.Queue):
    """Stands for a Reverb table: a reader waits for a sequence, and gets each once."""

    def __init__(self, agent):
        super().__init__()
        self._agent = agent

    def _read(self):
        if (sequence := self.get()) is None:
            self.put(None)
            raise EOFError("The table is closed.")  # or a dataset that reads ahead would hang
        yield tuple(tf.nest.flatten(sequence))

    def dataset(self):
        spec = self._agent.collect_data_spec
        leaves = tuple(tf.TensorSpec([None, *x.shape], x.dtype) for x in tf.nest.flatten(spec))

        def prepare(*sequence):
            return self._agent.preprocess_sequence(tf.nest.pack_sequence_as(spec, sequence)), ()

        sequences = tf.data.Dataset.from_generator(self._read, output_signature=leaves)
        return sequences.map(prepare).batch(1)
