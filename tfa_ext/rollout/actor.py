"""Runs a policy on NumPy time steps, with at most one graph call per step."""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.trajectories import time_step as ts

from tfa_ext import compat, xla_cache
from tfa_ext.rollout.numpy_graph import SAMPLING_SCOPE, NumpyGraph, Unsupported


class Actor:
    """A `Policy` traced once for a fixed batch, together with its recurrent state.

    NumPy runs the trace if it is small and plain, and TensorFlow if not. Call `refresh` before
    acting, whenever the policy's variables may have changed.
    """

    def __init__(self, policy: TFPolicy, batch_size: int, use_xla: bool) -> None:
        spec = policy.time_step_spec
        inputs = (spec.step_type, spec.observation, policy.policy_state_spec)

        def act(*flat: tf.Tensor) -> list[tf.Tensor]:
            step_type, observation, state = tf.nest.pack_sequence_as(inputs, flat)
            unused = tf.zeros([batch_size])
            with tf.name_scope(SAMPLING_SCOPE):
                seed = policy.next_seed()
            step = policy.action(ts.TimeStep(step_type, unused, unused, observation), state, seed)
            return tf.nest.flatten((step.action, step.info, step.state))

        self._arrays = [
            compat.shareable_zeros([batch_size, *leaf.shape], leaf.dtype.name)
            for leaf in tf.nest.flatten(inputs[:2])
        ]
        self._state = tf.nest.flatten(policy.get_initial_state(batch_size))
        self._action_spec = policy.action_spec
        is_nested = tf.nest.is_nested(policy.action_spec)
        self._num_parts = len(tf.nest.flatten(policy.action_spec)) if is_nested else 0
        self._num_decisions = len(tf.nest.flatten((policy.action_spec, policy.info_spec)))
        function = tf.function(act, autograph=False, jit_compile=use_xla)
        trace = function.get_concrete_function(*self._inputs())
        if use_xla:
            xla_cache.share_program(trace)
        self._call = compat.direct_call(trace)
        self.numpy_graph: NumpyGraph | None = None
        if use_xla and not self._state:
            with contextlib.suppress(Unsupported):
                self.numpy_graph = NumpyGraph(trace, self._arrays)
                seeding = tf.function(lambda: [policy.next_seed()], autograph=False)
                self._next_seed = compat.direct_call(seeding.get_concrete_function())

    def refresh(self) -> None:
        if self.numpy_graph is not None:
            self.numpy_graph.refresh(self._next_seed([])[0].numpy())

    def action_of(self, decision: list[np.ndarray]) -> Any:
        """The action in what `act` returned, nested as its spec is."""
        if not self._num_parts:
            return decision[0]
        return tf.nest.pack_sequence_as(self._action_spec, decision[: self._num_parts])

    def take_state(self, other: "Actor | None") -> None:
        """Goes on from the recurrent state of another actor of the same network."""
        if other is not None:
            self._state = other._state

    def act(
        self, step_type: np.ndarray, observation: list[Any], advance: bool = True
    ) -> list[np.ndarray]:
        """Returns the flat action and policy info, for a flat observation.

        With `advance` off the recurrent state stays, so the same step can be decided again.
        """
        for array, value in zip(self._arrays, (step_type, *observation), strict=True):
            array[...] = value
        if self.numpy_graph is not None:
            return self.numpy_graph()
        outputs = self._call(self._inputs())
        if advance:
            self._state = outputs[self._num_decisions :]
        return [output.numpy() for output in outputs[: self._num_decisions]]

    def _inputs(self) -> list[tf.Tensor]:
        return [*map(compat.view_as_tensor, self._arrays), *self._state]
