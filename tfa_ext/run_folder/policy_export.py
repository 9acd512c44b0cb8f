"""Writes the policy as a SavedModel that needs nothing but TensorFlow."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import time_step as ts
from tf_agents.typing.types import NestedTensor, NestedTensorSpec

from tfa_ext import specs
from tfa_ext.agents.algorithm import Algorithm
from tfa_ext.environments.loading import EnvironmentInfo
from tfa_ext.environments.spaces.actions import Actions
from tfa_ext.environments.spaces.nested_actions import AnyActions
from tfa_ext.policies.policy import Policy
from tfa_ext.run_folder import atomic
from tfa_ext.run_folder.raw_frames import RawFrames

_GRAPH_FILE = "saved_model.pb"
_State = list[tf.Tensor]
_Step = Callable[[NestedTensor, _State], tuple[tf.Tensor, _State]]


class PolicyExporter:
    """Traces and serialises the graph once. Later exports only write new values beside it.

    docs/runs.md describes the model's functions and signatures.
    """

    def __init__(self, algorithm: Algorithm, info: EnvironmentInfo) -> None:
        self._policies = {mode: algorithm.policy(mode) for mode in ("greedy", "sample")}
        self._actions, self._raw = info.layout.action, RawFrames(info)
        self._action_names = [part.name for part in tf.nest.flatten(info.action_spec)]
        self._is_dense = algorithm.executor.placement.is_dense
        variables = [v for policy in self._policies.values() for v in policy.variables()]
        self.variables = list({id(variable): variable for variable in variables}.values())
        self._graph: bytes | None = None
        self._model = tf.Module()
        self._checkpoint = tf.train.Checkpoint(self._model)

    def export(self, path: Path) -> None:
        with atomic.atomic_folder(path) as folder:
            if self._graph is None:
                tf.saved_model.save(self._model, str(folder), self._trace())
                self._graph = (folder / _GRAPH_FILE).read_bytes()
            else:
                (folder / _GRAPH_FILE).write_bytes(self._graph)
                (folder / "variables").mkdir()
                self._checkpoint.write(str(folder / "variables" / "variables"))

    def _trace(self) -> dict[str, tf.types.experimental.ConcreteFunction]:
        """Gives the model its functions, and returns its signatures."""
        model, greedy = self._model, self._policies["greedy"]
        seen, state = greedy.time_step_spec.observation, tf.nest.flatten(greedy.policy_state_spec)
        steps = {
            mode: _compiled_step(policy, self._actions, self._is_dense)
            for mode, policy in self._policies.items()
        }

        def first_state(batch_size: tf.Tensor) -> _State:
            return tf.nest.flatten(greedy.get_initial_state(batch_size))

        self._attach(model, steps, [seen], state, first_state)
        signatures = {"serving_default": self._signature(steps["greedy"], seen, state)}
        if self._raw.does_anything:
            raw, model.raw = self._raw, tf.Module()
            steps = {mode: raw.before(step) for mode, step in steps.items()}
            state = [*raw.stack_specs, *state]
            self._attach(
                model.raw, steps, raw.specs, state, lambda n: raw.blank(n) + first_state(n)
            )
            signatures["raw"] = self._signature(steps["greedy"], raw.specs[0], state)
        # Only variables are attached: saving the Keras layers would trace each of them again.
        model.weights = list(self.variables)
        return signatures

    def _attach(
        self,
        module: tf.Module,
        steps: dict[str, _Step],
        forms: list[NestedTensorSpec],
        state_spec: list[tf.TensorSpec],
        first_state: Callable[[tf.Tensor], _State],
    ) -> None:
        """Gives `module` a function for each step, which takes an observation of any of `forms`."""

        def compiled(step: _Step) -> tf.types.experimental.PolymorphicFunction:
            def with_state(observation: NestedTensor, state: _State) -> tuple[tf.Tensor, _State]:
                action, state = step(observation, state)
                return self._received(action, is_native=True), state

            def without_state(observation: NestedTensor) -> tf.Tensor:
                return with_state(observation, [])[0]

            inputs = [_batched([form, state_spec] if state_spec else [form]) for form in forms]
            # With a fixed signature, arguments such as lists are converted to tensors.
            fixed = inputs[0] if len(forms) == 1 else None
            function = tf.function(with_state if state_spec else without_state, fixed, False)
            for each in inputs:
                function.get_concrete_function(*each)
            return function

        for mode, step in steps.items():
            setattr(module, mode, compiled(step))
        if state_spec:
            size = [tf.TensorSpec([], tf.int32)]
            module.initial_state = tf.function(
                lambda batch_size: first_state(batch_size), size, False
            )

    def _signature(
        self, step: _Step, form: NestedTensorSpec, state_spec: list[tf.TensorSpec]
    ) -> tf.types.experimental.ConcreteFunction:
        """Flat and named, in the policy's own types, since TensorFlow Lite lacks the others."""
        leaves = tf.nest.flatten(form)
        fields = [specs.field_name(leaf) for leaf in leaves]
        memories = [f"state_{index}" for index in range(len(state_spec))]

        def serve(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            observation = tf.nest.pack_sequence_as(form, [inputs[name] for name in fields])
            action, state = step(observation, [inputs[name] for name in memories])
            parts = tf.nest.flatten(self._received(action, is_native=False))
            return dict(zip([*self._action_names, *memories], [*parts, *state], strict=True))

        inputs = dict(zip(fields + memories, _batched(leaves + state_spec), strict=True))
        return tf.function(serve, autograph=False).get_concrete_function(**inputs)

    def _received(self, action: NestedTensor, is_native: bool) -> NestedTensor:
        pairs = zip(tf.nest.flatten(action), self._actions.parts.values(), strict=True)
        return self._actions.pack([_as_received(x, part, is_native) for x, part in pairs])


def _compiled_step(policy: Policy, actions: AnyActions, is_dense: bool) -> _Step:
    """One trace of the policy, which every function of the model calls."""
    state_spec = policy.policy_state_spec

    def step(observation: NestedTensor, state: _State) -> tuple[tf.Tensor, _State]:
        step_type = tf.fill(tf.shape(tf.nest.flatten(observation)[0])[:1], ts.StepType.MID)
        seed = tf.zeros([2], tf.int64)
        if policy.random is not None:  # the raw op, or the run's seed would repeat at each load
            bounds = {"minval": tf.constant(0, tf.int64), "maxval": tf.constant(2**62, tf.int64)}
            seed = tf.raw_ops.RandomUniformInt(shape=[2], seed=0, seed2=0, **bounds)
        state = tf.nest.pack_sequence_as(state_spec, state)
        decision = policy.decide(observation, step_type, state, seed)
        return _allowed(decision.action, actions, observation), tf.nest.flatten(decision.state)

    def step_on_two_rows(observation: NestedTensor, state: _State) -> tuple[tf.Tensor, _State]:
        """`Conv2D` says why one picture alone can be far slower than two."""
        count = tf.shape(tf.nest.flatten(observation)[0])[0]
        rows = tf.minimum(tf.range(tf.maximum(count, 2 * tf.minimum(count, 1))), count - 1)
        results = step(*tf.nest.map_structure(lambda x: tf.gather(x, rows), (observation, state)))
        return tf.nest.map_structure(lambda x: x[:count], results)

    inputs = _batched([policy.time_step_spec.observation, tf.nest.flatten(state_spec)])
    return tf.function(step if is_dense else step_on_two_rows, inputs, autograph=False)


def _allowed(action: NestedTensor, actions: AnyActions, observation: NestedTensor) -> NestedTensor:
    """Leaves a valid action as it is. A NaN or an overflow in the network can give any other.

    An assertion would be dropped by the converters to TensorFlow Lite and ONNX.
    """
    mask = observation.get(specs.ACTION_MASK) if isinstance(observation, dict) else None
    results, start = [], 0
    for part, space in zip(tf.nest.flatten(action), actions.parts.values(), strict=True):
        if space.is_continuous:  # `_as_received` clips it
            results.append(tf.where(tf.abs(part) <= part.dtype.max, part, tf.zeros_like(part)))
        elif mask is None:
            low, high = (tf.constant(end, part.dtype) for end in (space.low, space.high))
            results.append(tf.minimum(tf.maximum(part, low), high))
        else:
            results.append(_unmasked(part, space, mask[:, start : start + space.num_choices]))
            start += space.num_choices
    return tf.nest.pack_sequence_as(action, results)


def _unmasked(action: tf.Tensor, space: Actions, mask: tf.Tensor) -> tf.Tensor:
    """Replaces each choice that `mask` forbids with one that it allows."""
    low, counts = space.low.ravel(), (space.high - space.low + 1).ravel()
    choices = np.minimum(np.arange(counts.max()), counts[:, None] - 1)  # [elements, most choices]
    places = (np.cumsum(counts) - counts)[:, None] + choices
    is_allowed = tf.gather(tf.abs(tf.cast(mask, tf.float32)), places, axis=1) > 0
    values = np.arange(counts.max()) + low[:, None]
    is_chosen = tf.reshape(action, [-1, len(low), 1]) == tf.constant(values, action.dtype)
    is_real = np.float32(np.arange(counts.max()) < counts[:, None])
    ranks = tf.cast(is_allowed, tf.float32) * (1 + tf.cast(is_chosen, tf.float32)) * is_real
    picked = tf.cast(tf.argmax(ranks, -1, tf.int32), action.dtype) + tf.constant(low, action.dtype)
    return tf.reshape(picked, [-1, *space.shape])


def _as_received(action: tf.Tensor, space: Actions, is_native: bool) -> tf.Tensor:
    """What `Actions.native` makes of an action in training, in that type or in the policy's."""
    if not space.is_continuous:
        return action
    dtype = space.native_dtype if is_native else space.dtype
    wide = np.promote_types(np.float32, dtype)
    with np.errstate(over="ignore"):  # a bound that float32 cannot hold is none
        low, high = space.low.astype(wide), space.high.astype(wide)
    action = tf.minimum(tf.maximum(tf.cast(action, wide), low), high)
    return tf.cast(action if space.native_dtype.kind == "f" else tf.round(action), dtype)


def _batched(spec: NestedTensorSpec) -> NestedTensorSpec:
    return tf.nest.map_structure(lambda leaf: tf.TensorSpec([None, *leaf.shape], leaf.dtype), spec)
