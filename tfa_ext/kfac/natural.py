"""The natural-gradient step in a trust region, and fitting it to the KL that it caused."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfa_ext.compute.executor import Metrics
from tfa_ext.kfac import inverses, trust_region
from tfa_ext.kfac.rule import Gradients, Rule, descend
from tfa_ext.kfac.trust_region import dot

_COLD_GRADIENT_NORM = 0.5


class NaturalRule(Rule):
    """`Core` documents the methods that it passes on."""

    stat_names = (
        *("trust_region_scale", "predicted_kl", "learning_rate", "damping", "inverse_age"),
        *("is_preconditioned", "skipped_steps", "skipped_factor_updates"),
    )

    @property
    def target_kl(self) -> float:
        return self.tuning.kl_clip / 2

    def refresh(self) -> None:
        inverses.refresh(self.plan.jobs, self.tuning.inverse_period, self.state)

    def apply(self, flat: Sequence[tf.Tensor]) -> Metrics:
        gradients = self.plan.by_block(flat)
        rate, age, is_warm = self._outlook()
        directions = tf.cond(is_warm, lambda: self._precondition(gradients), lambda: gradients)
        # A direction that is not finite makes its inner product so too.
        products = tf.stack([dot(*pair) for pair in zip(directions, gradients, strict=True)])
        product = tf.reduce_sum(tf.abs(products))
        length = tf.sqrt(product)
        limit = tf.where(is_warm, self.tuning.kl_clip**0.5 / tf.abs(rate), _COLD_GRADIENT_NORM)
        is_finite = tf.math.is_finite(product + rate)
        scale = tf.where(is_finite, tf.where(length > limit, limit / length, 1.0), 0.0)
        tf.cond(
            is_finite,
            lambda: self._move(directions, scale, rate),
            lambda: self.skip(gradients, rate, products),
        )
        self.state["step"].assign_add(1)
        predicted_kl = tf.where(is_warm & is_finite, 0.5 * (scale * rate * length) ** 2, 0.0)
        return self._stats(scale, predicted_kl, rate, age, is_warm)

    def stats_of_no_step(self) -> Metrics:
        return self._stats(tf.zeros([]), tf.zeros([]), *self._outlook())

    def correct(self, stats: Mapping[str, tf.Tensor], gradients: Sequence[tf.Tensor]) -> None:
        size = self._step_size(stats)
        exact = -size * dot(gradients, [momentum for _, momentum in self._momenta()])
        predicted = 2.0 * stats["predicted_kl"] * stats.get("step_scale", 1.0) ** 2

        def correct() -> None:
            solved = _flat(self._precondition(self.plan.by_block(gradients)))
            weight = trust_region.correction(predicted, exact, dot(gradients, solved))
            for (variable, momentum), direction in zip(self._momenta(), solved, strict=True):
                change = tf.math.multiply_no_nan(direction / size + momentum, weight)
                momentum.assign_add(descend(variable, change, size))

        has_moved = (stats["is_preconditioned"] > 0) & (size > 0)
        tf.cond(has_moved & trust_region.needs_correction(predicted, exact), correct, lambda: None)

    def resize(
        self, stats: Mapping[str, tf.Tensor], kl: tf.Tensor, target: tf.Tensor | float
    ) -> Metrics:
        scale, size = stats["trust_region_scale"], self._step_size(stats)
        most = tf.where(stats["is_preconditioned"] > 0, tf.math.reciprocal_no_nan(scale), 1.0)
        factor = trust_region.stretch(kl, target, most)
        for variable, momentum in self._momenta():
            descend(variable, momentum, (factor - 1.0) * size)
        is_taken_back = ~tf.math.is_finite(kl) & (scale > 0)
        skipped = self.state["skipped_steps"].assign_add(tf.cast(is_taken_back, tf.int64))
        return dict(stats) | {
            "trust_region_scale": scale * factor,
            "step_scale": stats.get("step_scale", 1.0) * factor,
            "target_kl": tf.cast(target, tf.float32),
            "skipped_steps": tf.cast(skipped, tf.float32),
        }

    def shorten_momentum(self, factor: tf.Tensor) -> None:
        """Multiplies the momentum by `factor`, if that is below 1.

        The momentum holds steps that were clipped to the trust region of their time. A region that
        has since shrunk would not contain it.
        """

        def shorten() -> None:
            for _, momentum in self._momenta():
                momentum.assign(factor * momentum)

        tf.cond(factor < 1, shorten, lambda: None)

    def _precondition(self, gradients: Gradients) -> list[list[tf.Tensor]]:
        pairs: Iterable[tuple[Any, Any]] = zip(self.plan.blocks, gradients, strict=True)
        return [block.precondition(self.state, own, self.tuning.damping) for block, own in pairs]

    def _outlook(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The next step's rate, the age of its oldest decomposition, and whether it has all."""
        state = self.state
        step = tf.convert_to_tensor(state["step"])
        oldest = tf.minimum(tf.reduce_min(state["decomposed_at"]), step + 1)  # 0 means never
        is_warm = (oldest > 0) & (state["factor_updates"] > 0)
        return self.rate(), step + 1 - tf.maximum(oldest, 1), is_warm

    def _stats(
        self, scale: tf.Tensor, kl: tf.Tensor, rate: tf.Tensor, age: tf.Tensor, is_warm: tf.Tensor
    ) -> Metrics:
        skipped = (self.state[name] for name in self.stat_names[-2:])
        values = (scale, kl, rate, self.tuning.damping, age, is_warm, *skipped)
        return {k: tf.cast(x, tf.float32) for k, x in zip(self.stat_names, values, strict=True)}

    def _move(self, directions: Gradients, scale: tf.Tensor, rate: tf.Tensor) -> None:
        memory = self.tuning.momentum
        for (variable, momentum), direction in zip(self._momenta(), _flat(directions), strict=True):
            velocity = memory * momentum + scale * direction
            momentum.assign(descend(variable, velocity, (1.0 - memory) * rate))
        self.state["step_streak"].assign(0)

    def _momenta(self) -> list[tuple[tf.Variable, tf.Variable]]:
        """Each variable with its momentum. The last step was −`_step_size` times that."""
        return [
            (variable, self.state[f"{block.key}/momentum{index}"])
            for block in self.plan.blocks
            for index, variable in enumerate(block.variables)
        ]

    def _step_size(self, stats: Mapping[str, tf.Tensor]) -> tf.Tensor:
        size = (1.0 - self.tuning.momentum) * stats["learning_rate"] * stats.get("step_scale", 1.0)
        return tf.where(stats["trust_region_scale"] > 0, size, 0.0)


def _flat(gradients: Sequence[Sequence[tf.Tensor]]) -> list[tf.Tensor]:
    return [gradient for own in gradients for gradient in own]
