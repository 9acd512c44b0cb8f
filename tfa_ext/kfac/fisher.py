"""Turns one recorded forward pass into gradients and sums of Fisher factors."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from tfa_ext.errors import ConfigError
from tfa_ext.kfac.blocks import DiagonalBlock, Samples
from tfa_ext.kfac.capture import Call, kernel_of, record_calls
from tfa_ext.kfac.plan import Plan

_SEED_STRIDE = 1_000_003  # between the default patch seeds of successive updates


@dataclass(frozen=True)
class Recording:
    """A forward pass: its persistent tape, and the calls of the plan's layers."""

    plan: Plan
    tape: tf.GradientTape
    calls: Mapping[int, Sequence[Call]]
    first_seed: tf.Tensor

    def gradients(self, loss: tf.Tensor) -> list[tf.Tensor]:
        """Dense, for each of the plan's variables."""
        return require_gradients(self.tape.gradient(loss, self.plan.variables), self.plan.variables)

    def gradients_and_factors(
        self, loss: tf.Tensor, wanted: tf.Tensor, rows: tf.Tensor
    ) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
        """For SOAP-style steps: both from one backward pass, with G from the loss's derivatives.

        Args:
          loss: A scalar.
          wanted: Whether to sum the factors. If not, they and their `count` are zero.
          rows: int32, which number the samples, and are negative for padding.
        """
        plan, rows = self.plan, tf.reshape(rows, [-1])
        gradients, derivatives = self.tape.gradient(loss, (plan.variables, self._sources()))
        gradients = require_gradients(gradients, plan.variables)
        mask = tf.cast(rows >= 0, tf.float32)
        seeds = self.first_seed + tf.maximum(rows, 0)
        samples = Samples(tf.size(rows), None, tf.reduce_sum(mask), seeds, mask)
        factors = tf.cond(
            wanted,
            lambda: self._all_sums(self._layer_sums(derivatives, samples), samples.count),
            lambda: self._all_sums({}, tf.zeros([])),
        )
        return gradients, factors

    @tf.autograph.experimental.do_not_convert
    def factor_sums(
        self,
        log_likelihood: tf.Tensor,
        weights: tf.Tensor | None = None,
        seeds: tf.Tensor | None = None,
    ) -> dict[str, tf.Tensor]:
        """Returns `count` and every factor's sum over the samples whose weight is not zero.

        Args:
          log_likelihood: Of labels sampled from the model, [N].
          weights: [N], or None for all ones.
          seeds: [N], which choose each sample's patches. None counts up from `first_seed`.
        """
        if not tf.is_tensor(log_likelihood) or log_likelihood.shape.rank not in (1, None):
            raise ConfigError(
                "Kfac needs one log-likelihood per sample, a tensor of shape [N], and got "
                f"{getattr(log_likelihood, 'shape', type(log_likelihood).__name__)}. "
                "Sum over a sample's outputs, but not over the batch."
            )
        plan, tape, size = self.plan, self.tape, tf.size(log_likelihood)
        seeds = self.first_seed + tf.range(size) if seeds is None else tf.cast(seeds, tf.int32)
        if weights is None:
            mask = tf.ones_like(log_likelihood)
            samples = Samples(size, None, tf.cast(size, tf.float32), seeds)
        else:
            counts = tf.reshape(tf.cast(weights, tf.bool), [size])
            mask = tf.cast(counts, log_likelihood.dtype)
            kept = tf.cast(tf.reshape(tf.where(counts), [-1]), tf.int32)
            samples = Samples(size, kept, tf.cast(tf.size(kept), tf.float32), seeds)

        sources = self._sources()
        fallbacks = [block for block in plan.diagonal_blocks if block.fallback_reason]
        sources.update({block.key: [block.variable] for block in fallbacks})
        derivatives = (
            tape.gradient(log_likelihood, sources, output_gradients=mask) if sources else {}
        )

        sums = self._layer_sums(derivatives, samples)
        for fallback in fallbacks:
            (total,) = derivatives[fallback.key]
            if total is not None:  # squared only once all the chunks are merged
                sums[fallback.factor_name] = tf.cast(tf.convert_to_tensor(total), tf.float32)
        exact = [block for block in plan.diagonal_blocks if not block.fallback_reason]
        if exact:
            sums.update(_squared_gradients(exact, tape, log_likelihood, samples))
        if not sums:
            raise ConfigError(
                "The log-likelihood given to Kfac depends on none of the model's variables. "
                "Run the model inside the function that returns it."
            )
        return self._all_sums(sums, samples.count)

    def _sources(self) -> dict[str, list[tf.Tensor]]:
        """Each layer's pre-activations. Its kernel tells whether a layer without any was used."""
        return {
            block.key: [call.preactivations for call in self.calls[id(block.layer)]]
            or [kernel_of(block.layer)]
            for block in self.plan.layer_blocks
        }

    def _layer_sums(
        self, derivatives: Mapping[str, Sequence[tf.Tensor | None]], samples: Samples
    ) -> dict[str, tf.Tensor]:
        sums = {}
        for block in self.plan.layer_blocks:
            seen = self.calls[id(block.layer)]
            used = [i for i, delta in enumerate(derivatives[block.key]) if delta is not None]
            if used and not seen:
                raise ConfigError(
                    f"Kfac cannot see the calls of layer {block.name}: it runs inside a nested "
                    "tf.function, tf.cond or tf.while_loop, or on ragged input. Call the model "
                    "directly, and put tf.function around the whole step."
                )
            if used:
                deltas = [tf.convert_to_tensor(derivatives[block.key][i]) for i in used]
                sums.update(block.sums([seen[i] for i in used], deltas, samples))
        return sums

    def _all_sums(self, sums: Mapping[str, tf.Tensor], count: tf.Tensor) -> dict[str, tf.Tensor]:
        """What has no sum has no curvature, and is left to the damping."""
        return {"count": count} | {
            name: tf.ensure_shape(sums[name], shape) if name in sums else tf.zeros(shape)
            for name, shape in self.plan.factor_shapes.items()
        }


@contextlib.contextmanager
def record(plan: Plan, step: tf.Variable) -> Iterator[Recording]:
    """Records the block's calls of the model, which then give gradients and factors."""
    first_seed = tf.cast(step * _SEED_STRIDE % 2**30, tf.int32)
    layers = [block.layer for block in plan.layer_blocks]
    with record_calls(layers) as calls, tf.GradientTape(persistent=True) as tape:
        yield Recording(plan, tape, calls, first_seed)


def require_gradients(
    gradients: Sequence[tf.Tensor | tf.IndexedSlices | None], variables: Sequence[tf.Variable]
) -> list[tf.Tensor]:
    """Returns them dense and in float32, as all of K-FAC's state is."""
    pairs = list(zip(gradients, variables, strict=True))
    if missing := [variable for gradient, variable in pairs if gradient is None]:
        raise ConfigError(
            f"Kfac has no gradient for {', '.join(variable.name for variable in missing)}. Make "
            "the loss depend on every trainable variable, or freeze the unused ones before "
            "building Kfac."
        )
    return [tf.ensure_shape(tf.cast(tf.convert_to_tensor(x), "float32"), v.shape) for x, v in pairs]


def _squared_gradients(
    blocks: Sequence[DiagonalBlock],
    tape: tf.GradientTape,
    log_likelihood: tf.Tensor,
    samples: Samples,
) -> dict[str, tf.Tensor]:
    """Sums squared per-sample gradients.

    The gradient of Σ uᵢ·ℓᵢ is linear in u, so the derivative of one of its elements with respect
    to u holds that element's gradient for every sample.
    """
    mix = tf.ones_like(log_likelihood)
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as outer:
        outer.watch(mix)
        totals = tape.gradient(log_likelihood, [b.variable for b in blocks], output_gradients=mix)
        elements = {
            block: tf.unstack(tf.reshape(total, [block.variable.shape.num_elements()]))
            for block, total in zip(blocks, totals, strict=True)
            if total is not None
        }
    sums = {}
    for block, scalars in elements.items():
        columns = [outer.gradient(one, mix, unconnected_gradients="zero") for one in scalars]
        rows = samples.select(tf.stack(columns, 1), len(columns))
        sums[block.factor_name] = tf.reshape(tf.reduce_sum(rows**2, 0), block.variable.shape)
    return sums
