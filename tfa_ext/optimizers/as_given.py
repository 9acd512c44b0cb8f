"""Any optimiser that TF-Agents' own agents take, with the members that `FirstOrder` uses."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from tfa_ext import errors

_KINDS = (
    tf_keras.optimizers.Optimizer,
    tf_keras.optimizers.legacy.Optimizer,
    tf.compat.v1.train.Optimizer,
)


class AsGiven(tf.Module):
    """Clips the gradients' global norm. The learning rate stays the user's to change."""

    def __init__(self, optimizer: Any, max_norm: float | None, setting: str) -> None:
        super().__init__(name="as_given")
        if not isinstance(optimizer, _KINDS):
            wanted = "an optimiser from tf_keras.optimizers or tf.compat.v1.train"
            raise errors.refuse(setting, optimizer, wanted)
        self._optimizer, self._max_norm = optimizer, max_norm

    def build(self, variables: Sequence[tf.Variable]) -> None:
        """Traces a step without running it, which is how every kind creates its slots."""

        def step() -> None:
            self._optimizer.apply_gradients([(tf.zeros_like(x), x) for x in variables])

        run = tf.distribute.get_strategy().run
        tf.function(lambda: run(step), autograph=False).get_concrete_function()

    def apply_gradients(
        self, pairs: Sequence[tuple[tf.Tensor, tf.Variable]], skip_gradients_aggregation: bool
    ) -> None:
        """Every replica has the whole gradient, and the optimiser adds theirs up."""
        gradients, variables = zip(*pairs, strict=True)
        if self._max_norm:
            gradients, _ = tf.clip_by_global_norm(gradients, self._max_norm)
        if (replicas := tf.distribute.get_strategy().num_replicas_in_sync) > 1:
            gradients = tuple(gradient / replicas for gradient in gradients)
        self._optimizer.apply_gradients(list(zip(gradients, variables, strict=True)))

    @property
    def variables(self) -> list[tf.Variable]:
        return self._optimizer.variables()
