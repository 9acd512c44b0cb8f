"""Runs a policy on NumPy time steps with one graph call per step."""

from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.policies import tf_policy
from tf_agents.trajectories import time_step as ts

from tfa_ext import compat


class Actor:
    """A policy compiled once for a fixed batch, together with its recurrent state."""

    def __init__(self, policy: tf_policy.TFPolicy, batch_size: int, use_xla: bool) -> None:
        self._policy, self._batch_size = policy, batch_size
        spec = policy.time_step_spec
        inputs = (spec.step_type, spec.observation, policy.policy_state_spec)

        def act(*flat: tf.Tensor) -> list[tf.Tensor]:
            step_type, observation, state = tf.nest.pack_sequence_as(inputs, flat)
            unused = tf.zeros([batch_size])
            step = policy.action(ts.TimeStep(step_type, unused, unused, observation), state)
            return tf.nest.flatten((step.action, step.info, step.state))

        signature = [
            tf.TensorSpec([batch_size, *s.shape], s.dtype) for s in tf.nest.flatten(inputs)
        ]
        function = tf.function(act, autograph=False, jit_compile=use_xla)
        self._call = compat.direct_call(function.get_concrete_function(*signature))
        self._num_decisions = len(tf.nest.flatten((policy.action_spec, policy.info_spec)))
        self._state = tf.nest.flatten(policy.get_initial_state(batch_size))

    def act(
        self, step_type: np.ndarray, observation: list[Any], advance: bool = True
    ) -> list[np.ndarray]:
        """Returns the action, then the flat policy info, for a flat observation.

        With `advance` off the recurrent state stays, so the same step can be decided again.
        """
        outputs = self._call([*map(compat.to_tensor, (step_type, *observation)), *self._state])
        if advance:
            self._state = outputs[self._num_decisions :]
        return [output.numpy() for output in outputs[: self._num_decisions]]
