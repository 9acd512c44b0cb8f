"""Runs a policy on NumPy time steps, with at most one graph call per step."""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.trajectories import time_step as ts

from tfa_ext import compat, specs, xla_cache
from tfa_ext.acting.frames import stacked
from tfa_ext.acting.numpy_graph import SAMPLING_SCOPE, NumpyGraph, Unsupported


class Actor:
    """A `Policy` traced once for a fixed batch, together with its recurrent state.

    NumPy runs the trace if it is small and plain, and TensorFlow if not. Call `refresh` before
    acting, whenever the policy's variables may have changed.

    Args:
        stacks: Whether it gets only the newest frame of each image, and its graph stacks them.
    """

    def __init__(self, policy: TFPolicy, batch_size: int, stacks: bool = False) -> None:
        spec = policy.time_step_spec
        self._inputs = [
            _Input(
                leaf, batch_size, specs.stack_depth(leaf) if stacks and specs.is_image(leaf) else 1
            )
            for leaf in tf.nest.flatten((spec.step_type, spec.observation))
        ]
        self._state = tf.nest.flatten(policy.get_initial_state(batch_size))

        def act(leaves: list[list[tf.Tensor]], flat_state: list[tf.Tensor]) -> list[tf.Tensor]:
            given = [*map(stacked, leaves), *flat_state]
            inputs = (spec.step_type, spec.observation, policy.policy_state_spec)
            step_type, observation, state = tf.nest.pack_sequence_as(inputs, given)
            unused = tf.zeros([batch_size])
            with tf.name_scope(SAMPLING_SCOPE):
                seed = policy.next_seed()
            step = policy.action(ts.TimeStep(step_type, unused, unused, observation), state, seed)
            return tf.nest.flatten((step.action, step.info, step.state))

        self._action_spec = policy.action_spec
        is_nested = tf.nest.is_nested(policy.action_spec)
        self._num_parts = len(tf.nest.flatten(policy.action_spec)) if is_nested else 0
        self._num_decisions = len(tf.nest.flatten((policy.action_spec, policy.info_spec)))
        function = tf.function(act, autograph=False, jit_compile=policy.is_compiled)
        trace = function.get_concrete_function([x.tensors() for x in self._inputs], self._state)
        if policy.is_compiled:
            xla_cache.share_program(trace)
        self._call = compat.direct_call(trace)
        self.numpy_graph: NumpyGraph | None = None
        if policy.is_compiled and not self._state and all(x.depth == 1 for x in self._inputs):
            with contextlib.suppress(Unsupported):
                self.numpy_graph = NumpyGraph(trace, [x.arrays[0] for x in self._inputs])
                seeding = tf.function(lambda: [policy.next_seed()], autograph=False)
                self._next_seed = compat.direct_call(seeding.get_concrete_function())

    def refresh(self) -> None:
        if self.numpy_graph is not None:
            self.numpy_graph.refresh(self._next_seed([])[0].numpy())

    def action_of(self, decision: list[np.ndarray]) -> Any:
        """The action in what `decide` returned, nested as its spec is."""
        if not self._num_parts:
            return decision[0]
        return tf.nest.pack_sequence_as(self._action_spec, decision[: self._num_parts])

    def take_state(self, other: "Actor | None") -> None:
        """Goes on from the recurrent state of another actor of the same network."""
        if other is not None:
            self._state = other._state

    def see(self, step_type: np.ndarray, observation: list[Any]) -> None:
        """Takes the next time step, whose observation is flat."""
        for each, value in zip(self._inputs, (step_type, *observation), strict=True):
            each.push(value, step_type)

    def decide(self, advance: bool = True) -> list[np.ndarray]:
        """Returns the flat action and policy info.

        With `advance` off the recurrent state stays, so the same step can be decided again.
        """
        if self.numpy_graph is not None:
            return self.numpy_graph()
        outputs = self._call([*(x for each in self._inputs for x in each.tensors()), *self._state])
        if advance:
            self._state = outputs[self._num_decisions :]
        return [output.numpy() for output in outputs[: self._num_decisions]]

    def act(self, step_type: np.ndarray, observation: list[Any]) -> list[np.ndarray]:
        self.see(step_type, observation)
        return self.decide()

    def choose(self, step: ts.TimeStep) -> Any:
        """The action for a time step."""
        return self.action_of(self.act(step.step_type, tf.nest.flatten(step.observation)))


class _Input:
    """The last `depth` frames of a leaf. A device keeps its copy of each, so each crosses once."""

    def __init__(self, leaf: tf.TensorSpec, batch_size: int, depth: int) -> None:
        shape = [*leaf.shape[:-1], leaf.shape[-1] // depth] if depth > 1 else leaf.shape
        self.arrays = [
            compat.shareable_zeros([batch_size, *shape], leaf.dtype.name) for _ in range(depth)
        ]
        self.depth, self._tensors = depth, [None] * depth

    def push(self, value: np.ndarray, step_type: np.ndarray) -> None:
        if self.depth > 1:
            self.arrays.append(self.arrays.pop(0))
            del self._tensors[0]
            if not step_type.all():  # FIRST is 0
                for older in self.arrays[:-1]:
                    older[step_type == ts.StepType.FIRST] = 0
                self._tensors = [None] * (self.depth - 1)
        self.arrays[-1][...] = value
        self._tensors[self.depth - 1 :] = [None]

    def tensors(self) -> list[Any]:
        for age, tensor in enumerate(self._tensors):
            if tensor is None:
                self._tensors[age] = compat.view_as_tensor(self.arrays[age])
        return self._tensors
