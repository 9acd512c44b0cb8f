"""Writes the policy as a SavedModel that needs nothing but TensorFlow."""

from pathlib import Path
from typing import Any

import tensorflow as tf
from tf_agents.trajectories import time_step as ts

from tfa_ext.agents.actor_critic_policy import ActorCriticPolicy
from tfa_ext.run_folder import atomic

_GRAPH_FILE = "saved_model.pb"


class PolicyExporter:
    """Traces and serialises the graph once. Later exports only write new values beside it.

    The model has `greedy(observation)` and `sample(observation)`, which return a batch of actions
    within the action spec. With a recurrent policy both also take and return a list of state
    tensors, which `initial_state(batch_size)` makes at the start of an episode.
    """

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self._policy = policy
        self._graph: bytes | None = None
        self._model = tf.Module()
        self._checkpoint = tf.train.Checkpoint(self._model)

    def export(self, path: Path) -> None:
        with atomic.atomic_folder(path) as folder:
            if self._graph is None:
                self._trace()
                tf.saved_model.save(self._model, str(folder))
                self._graph = (folder / _GRAPH_FILE).read_bytes()
            else:
                (folder / _GRAPH_FILE).write_bytes(self._graph)
                (folder / "variables").mkdir()
                self._checkpoint.write(str(folder / "variables" / "variables"))

    def _trace(self) -> None:
        policy, model, actions = self._policy, self._model, self._policy.actions
        state_spec = policy.policy_state_spec

        def sample(parameters: tf.Tensor) -> tf.Tensor:
            action = actions.sample(parameters, tf.random.uniform([2], 0, 2**62, tf.int64))
            return tf.clip_by_value(action, actions.spec.minimum, actions.spec.maximum)

        def compiled(choose: Any) -> Any:
            def step(observation: Any, state: Any) -> tuple[tf.Tensor, Any]:
                step_type = tf.fill(tf.shape(tf.nest.flatten(observation)[0])[:1], ts.StepType.MID)
                state = tf.nest.pack_sequence_as(state_spec, state)
                parameters, _, state = policy.forward(observation, step_type, state)
                return choose(parameters), tf.nest.flatten(state)

            inputs = _batched((policy.time_step_spec.observation, tf.nest.flatten(state_spec)))
            if state_spec:
                return tf.function(step, inputs, autograph=False)
            return tf.function(
                lambda observation: step(observation, [])[0], inputs[:1], autograph=False
            )

        model.greedy, model.sample = compiled(actions.mode), compiled(sample)
        if state_spec:
            model.initial_state = tf.function(
                lambda batch_size: tf.nest.flatten(policy.get_initial_state(batch_size)),
                [tf.TensorSpec([], tf.int32)],
                autograph=False,
            )
        # Only variables are attached: saving the Keras layers would trace each of them again.
        model.weights = list(policy.variables())


def _batched(spec: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: tf.TensorSpec([None, *leaf.shape], leaf.dtype), spec)
