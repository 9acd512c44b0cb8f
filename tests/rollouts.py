"""Made-up rollouts, and small agents to train on them."""

import dataclasses

import numpy as np
import tensorflow as tf
import tf_keras
from tf_agents.specs import BoundedArraySpec, tensor_spec
from tf_agents.trajectories import time_step as ts
from tf_agents.trajectories import trajectory

from tfa_ext.agents.on_policy import OnPolicy

FIRST, MID, LAST = 0, 1, 2
VECTOR = BoundedArraySpec((3,), np.float32, -2, 5)
IMAGE = BoundedArraySpec((36, 38, 4), np.uint8, 0, 255, name="observation_stack4")
DISCRETE = BoundedArraySpec((), np.int32, 0, 2)
CONTINUOUS = BoundedArraySpec((2,), np.float32, -1, 3)


def random_outcomes(rng, batch_size, columns):
    """A trajectory without observations, whose episodes both terminate and are truncated."""
    types = np.zeros((batch_size, columns + 1), np.int32)
    types[:, 0] = rng.integers(3, size=batch_size)
    for t in range(columns):
        ends = np.where(rng.random(batch_size) < 0.25, LAST, MID)
        types[:, t + 1] = np.where(types[:, t] == LAST, FIRST, ends)
    terminated = (types[:, 1:] == LAST) & (rng.random((batch_size, columns)) < 0.5)
    reward = rng.normal(size=(batch_size, columns)) * (types[:, :-1] != LAST)
    return trajectory.Trajectory(
        step_type=tf.constant(types[:, :-1]),
        observation=(),
        action=(),
        policy_info=(),
        next_step_type=tf.constant(types[:, 1:]),
        reward=tf.constant(reward, tf.float32),
        discount=tf.constant(~terminated, tf.float32),
    )


def random_rollout(agent, batch_size, length, seed=0):
    """Random observations and outcomes, with the agent's own decisions."""
    rng = np.random.default_rng(seed)
    outcomes = random_outcomes(rng, batch_size, length + 1)

    def draw(spec):
        spec = tensor_spec.BoundedTensorSpec.from_spec(spec)
        values = rng.uniform(spec.minimum, spec.maximum, (batch_size, length + 1, *spec.shape))
        return tf.constant(
            (values if spec.dtype.is_floating else values.round()).astype(spec.dtype.name)
        )

    observation = tf.nest.map_structure(draw, agent.time_step_spec.observation)
    policy, decisions = agent.collect_policy, []
    state = policy.get_initial_state(batch_size)
    for t in range(length + 1):
        step = ts.TimeStep(outcomes.step_type, outcomes.reward, outcomes.discount, observation)
        decision = policy.action(tf.nest.map_structure(lambda x, t=t: x[:, t], step), state)
        decisions.append((decision.action, decision.info))
        state = decision.state
    action, info = tf.nest.map_structure(lambda *rows: tf.stack(rows, 1), *decisions)
    return outcomes._replace(observation=observation, action=action, policy_info=info)


def make_agent(agent_class, observation=VECTOR, action=DISCRETE, seed=0, **options):
    tf_keras.utils.set_random_seed(seed)
    return agent_class(ts.time_step_spec(observation), action, **options)


def compiles(agent, is_on):
    """Turns XLA on or off for the agent's networks."""
    placement = dataclasses.replace(agent.executor.placement, compiles_networks=is_on)
    agent.executor.placement = placement


def update(agent, rollout, progress=0.0):
    """One on-policy update, as a run makes it."""
    return OnPolicy(agent).learn(rollout, progress, 1 - progress)


def state_of(agent):
    return {name: np.array(x.numpy()) for name, x in agent.state_variables().items()}


def assert_same_update(before, one, other, tolerance=2e-3):
    """The two changed the weights and the moments alike, to a small part of the change."""
    compared = [n for n in before if n.startswith(("network", "bonus/pred")) or "mean" in n]
    assert any((one[name] != before[name]).any() for name in compared if "network" in name)
    for name in compared:
        change = np.linalg.norm(one[name] - before[name])
        assert np.linalg.norm(one[name] - other[name]) <= tolerance * change + 1e-6, name
