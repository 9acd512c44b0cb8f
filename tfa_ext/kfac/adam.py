"""Adam's step, taken in the eigenbases of the Kronecker factors."""

import collections
from collections.abc import Sequence

import tensorflow as tf

from tfa_ext.compute.executor import Metrics
from tfa_ext.kfac import inverses, units
from tfa_ext.kfac.blocks import GradientBlock
from tfa_ext.kfac.frames import Frame, frames_of
from tfa_ext.kfac.rule import Rule, descend
from tfa_ext.kfac.trust_region import dot

SECOND_DECAY = 0.99
FACTOR_PERIOD = 4  # steps; the factors only choose the bases, so a sample of the steps is enough
WARM_UP_STEPS = 10
# Of a matrix's mean second moment. Without it, rounding errors in the directions that no input
# takes would become steps of full size.
FLOOR = 1e-4


class AdamRule(Rule):
    """Both of Adam's moments are kept in the eigenbases, and are carried over when those change."""

    stat_names = ("gradient_norm", "skipped_steps")

    @property
    def frames(self) -> list[Frame]:
        return [frame for block in self.plan.blocks for frame in frames_of(block)]

    def wants_factors(self) -> tf.Tensor:
        moves = self.state["moves"].read_value()
        return (moves < self.tuning.inverse_period) | (moves % FACTOR_PERIOD == 0)

    def refresh(self) -> None:
        """At first the bases change quickly, so the wait doubles until it is the period."""
        state = self.state
        last = state["refreshed_at"].read_value()
        wait = tf.clip_by_value(last, 1, self.tuning.inverse_period)
        tf.cond(state["moves"] - last >= wait, self._change_bases, lambda: None)

    def apply(self, flat: Sequence[tf.Tensor]) -> Metrics:
        rate, gradients = self.rate(), self.plan.by_block(flat)
        squares = tf.stack([dot(own, own) for own in gradients])
        total = tf.reduce_sum(squares)
        tf.cond(
            tf.math.is_finite(total + rate),
            lambda: self._move(flat, rate),
            lambda: self.skip(gradients, rate, squares),
        )
        self.state["step"].assign_add(1)
        return self.stats_of_no_step() | {"gradient_norm": tf.sqrt(total)}

    def stats_of_no_step(self) -> Metrics:
        skipped = tf.cast(self.state["skipped_steps"], tf.float32)
        return {"gradient_norm": tf.zeros([]), "skipped_steps": skipped}

    def _bases(self) -> dict[str, tf.Tensor]:
        names = [name for block in self.plan.blocks for name in block.matrix_shapes]
        return {name: self.state[f"{name}/vectors"].read_value() for name in names}

    def _change_bases(self) -> None:
        state, old = self.state, self._bases()
        inverses.run_all(self.plan.jobs, state, units.of_inputs(self.plan.layer_blocks, state))
        overlaps = {name: units.overlap(old[name], new) for name, new in self._bases().items()}
        squared = {name: tf.square(overlap) for name, overlap in overlaps.items()}
        for frame in self.frames:
            for name, change in (
                (f"{frame.key}/first", overlaps),
                (f"{frame.key}/second", squared),
            ):
                state[name].assign(frame.rotate(change, state[name].read_value()))
        state["refreshed_at"].assign(state["moves"])

    def _move(self, flat: Sequence[tf.Tensor], rate: tf.Tensor) -> None:
        state, memory = self.state, self.tuning.momentum
        given = dict(zip(map(id, self.plan.variables), flat, strict=True))
        own = [x for x in self.plan.blocks if isinstance(x, GradientBlock) and x.sides]
        if own:
            tf.cond(self.wants_factors(), lambda: self._follow(own, given), lambda: None)
        count = tf.cast(state["moves"].assign_add(1), tf.float32)
        size = rate * tf.minimum(count / WARM_UP_STEPS, 1.0)
        size *= tf.sqrt(1 - SECOND_DECAY**count) / (1 - memory**count)
        bases, steps = self._bases(), collections.defaultdict(list)
        for frame in self.frames:
            rotated = frame.rotate(bases, frame.gather(given))
            first, second = (state[f"{frame.key}/{name}"] for name in ("first", "second"))
            mean = first.assign(memory * first + (1 - memory) * rotated)
            if self.tuning.nesterov:
                mean = memory * mean + (1 - memory) * rotated
            square = second.assign(SECOND_DECAY * second + (1 - SECOND_DECAY) * rotated * rotated)
            scaled = mean * tf.math.rsqrt(square + (FLOOR * tf.reduce_mean(square) + 1e-36))
            parts = frame.scatter(frame.unrotate(bases, scaled))
            for piece, part in zip(frame.pieces, parts, strict=True):
                steps[id(piece.variable)].append(part)
        for variable in self.plan.variables:
            parts = steps[id(variable)]
            descend(variable, parts[0] if len(parts) == 1 else tf.stack(parts), size)
        state["step_streak"].assign(0)

    def _follow(self, blocks: Sequence[GradientBlock], given: dict[int, tf.Tensor]) -> None:
        """Their factors come from the whole batch's gradient, so that chunks change nothing."""
        decay = self.tuning.factor_decay
        for block in blocks:
            for name, moment in block.moments(given[id(block.variable)]).items():
                self.state[name].assign(decay * self.state[name] + (1 - decay) * moment)
