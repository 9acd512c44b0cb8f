"""The K-FAC optimiser."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import gin
import tensorflow as tf
import tf_keras

from tfa_ext import console
from tfa_ext.compute.executor import Executor
from tfa_ext.errors import ConfigError, TrainingError, check_choice, check_float, check_int
from tfa_ext.kfac import inverses, trust_region
from tfa_ext.kfac.capture import record_calls
from tfa_ext.kfac.fisher import Recording, require_gradients
from tfa_ext.kfac.plan import Limits, make_plan
from tfa_ext.kfac.state import by_plain_name, create_state
from tfa_ext.kfac.stepping import Stepper
from tfa_ext.kfac.trust_region import dot
from tfa_ext.optimizers.interface import Batch, Objective, Step
from tfa_ext.supervision.memory.usage import require_memory

_COLD_GRADIENT_NORM = 0.5
_MAX_FAILURES_IN_A_ROW = 10
_SEED_STRIDE = 1_000_003  # between the default patch seeds of successive updates

# AutoGraph has nothing to do in the optimiser's own code, and would make tracing slow.
_plain_python = tf.autograph.experimental.do_not_convert


@gin.configurable
class Kfac(tf.Module):
    """Natural-gradient descent with Kronecker-factored curvature, in a trust region.

    `minimize` makes one update. It composes `factor_sums`, `update_factors`, `refresh_inverses`,
    `apply_gradients` and `raise_if_failing`, which a caller that works in chunks or on several
    devices runs in that order. Under `tf.distribute`, `factor_sums` runs in each replica and the
    others run in cross-replica context on reduced tensors. `correct_step` and `resize_step` then
    fit the step to the KL that it really caused. `step` does all of that for the agents. A Kfac is
    also an optimiser for the `compile` of the Keras model that it was made from.

    Args:
      model: A built Keras 2 model or layer, a TF-Agents network, or a list of these and of
        variables. The variables that are trainable now are the ones trained.
      learning_rate: A number, or a schedule or function of the update count.
      damping: Added to every eigenvalue of the Fisher matrix.
      kl_clip: Twice the largest KL divergence that a step is predicted to cause.
      momentum: Decay of the running average of steps.
      factor_decay: Decay of the running average of factors.
      inverse_period: Updates between two decompositions of a factor.
      max_factor_width: A layer's inputs or outputs get a cheaper structure if they are wider.
      wide_input: That structure for a flattened map or a patch: "kronecker" or "block_diagonal".
      wide_output_rank: A layer with a wide input keeps this many eigenvalues of its output
        factor and averages the others, if that saves work. None keeps all.
      patches_per_sample: Patches of each image that enter a convolution's input factor.
      input_spec: `tf.TensorSpec`s of one sample, for a model that has not recorded its input.
    """

    suits_xla = False  # a step's decompositions and skips have shapes and branches of their own

    def __init__(
        self,
        model: Any,
        *,
        learning_rate: float | Callable[[tf.Tensor], Any] = 0.25,
        damping: float = 0.01,
        kl_clip: float = 0.001,
        momentum: float = 0.9,
        factor_decay: float = 0.99,
        inverse_period: int = 10,
        max_factor_width: int = 1024,
        wide_input: str = "kronecker",
        wide_output_rank: int | None = 64,
        patches_per_sample: int = 4,
        input_spec: Any = None,
    ) -> None:
        super().__init__(name="kfac")
        if not callable(learning_rate):
            learning_rate = check_float("Kfac.learning_rate", learning_rate)
        self._learning_rate = learning_rate
        self._damping = check_float("Kfac.damping", damping, low_open=True)
        self._kl_clip = check_float("Kfac.kl_clip", kl_clip, low_open=True)
        self._momentum = check_float("Kfac.momentum", momentum, high=1, high_open=True)
        self._factor_decay = check_float("Kfac.factor_decay", factor_decay, high=1, high_open=True)
        self._inverse_period = check_int("Kfac.inverse_period", inverse_period)
        if wide_output_rank is not None:
            wide_output_rank = check_int("Kfac.wide_output_rank", wide_output_rank)
        limits = Limits(
            check_int("Kfac.max_factor_width", max_factor_width),
            check_choice("Kfac.wide_input", wide_input, ("kronecker", "block_diagonal")),
            wide_output_rank,
            check_int("Kfac.patches_per_sample", patches_per_sample),
        )
        self._plan = make_plan(model, input_spec, limits)
        require_memory(
            self.state_bytes + self.workspace_bytes(1),
            "K-FAC",
            "Lower Kfac.max_factor_width, or use a smaller model or input.",
            "Kfac.max_factor_width",
        )
        for block in self._plan.diagonal_blocks:
            if block.fallback_reason:
                console.warn(f"K-FAC trains {block.name} with a {block}.")
        # The keys of this attribute are those of users' `tf.train.Checkpoint` files.
        self._state = create_state(self._plan)
        self._stepper = functools.cache(functools.partial(Stepper, self))
        self._settings = types.SimpleNamespace(
            learning_rate=learning_rate,
            damping=self._damping,
            kl_clip=self._kl_clip,
            momentum=self._momentum,
            factor_decay=self._factor_decay,
            inverse_period=self._inverse_period,
            **vars(limits),
            input_spec=input_spec,
        )
        from tfa_ext.kfac.keras_fit import hook_model  # that module imports this one

        for member in tf.nest.flatten(model):
            if isinstance(member, tf_keras.Model):
                hook_model(member)

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that make a Kfac like this one."""
        return dict(vars(self._settings))

    @property
    def target_kl(self) -> float:
        """The KL that a step should not exceed: half of `kl_clip`."""
        return self._kl_clip / 2

    @property
    def learning_rate_scale(self) -> tf.Variable:
        """A float32 variable, at first 1, that multiplies the learning rate."""
        return self._state["learning_rate_scale"]

    @property
    def trained_variables(self) -> list[tf.Variable]:
        """The variables that a step moves."""
        return self._plan.variables

    @property
    def state_bytes(self) -> int:
        """The size of the factors, their eigenbases and the momentum."""
        return self._plan.state_bytes

    def workspace_bytes(self, chunk_size: int) -> int:
        """Returns an upper estimate of the temporaries, with `chunk_size` samples at a time."""
        return self._plan.workspace_bytes(chunk_size)

    def state_variables(self) -> dict[str, tf.Variable]:
        """Returns all that is needed to resume, under names that no layer's name affects."""
        return dict(self._state)

    def describe(self) -> str:
        """Returns the plan: each layer's structure and size, and every fallback."""
        return self._plan.describe()

    def step(self, executor: Executor, objective: Objective, batch: Batch) -> Step:
        """Takes one step and fits it to its KL: whole, or not at all if it fails or is stopped."""
        return self._stepper(executor, objective).step(batch)

    def minimize(self, fn: Callable[[], tuple[tf.Tensor, tf.Tensor]]) -> dict[str, tf.Tensor]:
        """Makes one update. Returns `loss` and the statistics of `apply_gradients`.

        Args:
          fn: Runs the model on a batch. Returns the mean loss, and the log-likelihood [N] of
            labels sampled from the model's own prediction (not the true labels).
        """
        self._refuse_replicas()
        with self.record() as recording:
            result = fn()
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ConfigError(
                "The function given to Kfac.minimize must return (loss, log_likelihood): the mean "
                "loss, and each sample's log-likelihood of a label drawn from the model."
            )
        loss, log_likelihood = result
        gradients = recording.gradients(loss)
        self.update_factors(recording.factor_sums(log_likelihood))
        self.refresh_inverses()
        stats = self.apply_gradients(zip(gradients, self.trained_variables, strict=True))
        self.raise_if_failing()
        return {"loss": tf.cast(loss, tf.float32), **stats}

    def factor_sums(
        self,
        log_likelihood_fn: Callable[[], tf.Tensor],
        weights: tf.Tensor | None = None,
        sample_seeds: tf.Tensor | None = None,
    ) -> dict[str, tf.Tensor]:
        """Returns one chunk's factors as float32 sums, which merge by addition. Writes nothing.

        Args:
          log_likelihood_fn: Runs the model on the chunk and returns the log-likelihood [N] of
            labels sampled from it.
          weights: [N]. A sample enters if its weight is not zero.
          sample_seeds: int32 [N], which choose each sample's patches. By default they come from
            the update count and the sample's place in the chunk.
        """
        with self.record() as recording:
            log_likelihood = log_likelihood_fn()
        return recording.factor_sums(log_likelihood, weights, sample_seeds)

    @contextlib.contextmanager
    def record(self) -> Iterator[Recording]:
        """Records the block's calls of the model, which then give gradients and factors."""
        layers = [block.layer for block in self._plan.layer_blocks]
        first_seed = tf.cast(self._held["step"] * _SEED_STRIDE % 2**30, tf.int32)
        with record_calls(layers) as calls, tf.GradientTape(persistent=True) as tape:
            yield Recording(self._plan, tape, calls, first_seed)

    @_plain_python
    def update_factors(self, sums: Mapping[str, tf.Tensor]) -> None:
        """Adds merged `factor_sums` to the running averages, unless empty or not finite."""
        self._refuse_replicas()
        state, count = self._held, sums["count"]
        totals = dict(sums)
        for diagonal in self._plan.diagonal_blocks:
            if diagonal.fallback_reason:
                totals[diagonal.factor_name] = tf.square(sums[diagonal.factor_name])
        checksums = [
            tf.add_n([tf.reduce_sum(totals[name]) for name in block.factor_shapes])
            for block in self._plan.blocks
        ]
        is_finite = tf.math.is_finite(tf.stack(checksums))

        def blend() -> tf.Tensor:
            updates = tf.cast(state["factor_updates"].assign_add(1), tf.float32)
            rate = tf.maximum(1.0 / updates, 1.0 - self._factor_decay)
            keep, add = 1.0 - rate, rate / count
            for name in self._plan.factor_shapes:
                state[name].assign(keep * state[name] + add * totals[name])
            state["factor_streak"].assign(0)
            return tf.constant(True)

        def skip() -> tf.Tensor:
            failed = tf.cast(count != 0, tf.int64)
            state["skipped_factor_updates"].assign_add(failed)
            state["factor_streak"].assign_add(failed)
            culprit = tf.where(count != 0, _first_false(is_finite), state["factor_culprit"])
            state["factor_culprit"].assign(culprit)
            return tf.constant(False)

        tf.cond(tf.reduce_all(is_finite) & (count > 0), blend, skip)

    @_plain_python
    def refresh_inverses(self) -> None:
        """Runs the decompositions that are due. Call it once per update."""
        self._refuse_replicas()
        jobs = inverses.list_jobs(self._plan.layer_blocks)
        inverses.refresh(jobs, self._inverse_period, self._held)

    @_plain_python
    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[tf.Tensor, tf.Variable]]
    ) -> dict[str, tf.Tensor]:
        """Steps along the natural gradient, given the mean loss's gradient for every variable.

        Returns:
          Float32 scalars: `trust_region_scale`, `predicted_kl` (0 until `is_preconditioned`),
          `learning_rate`, `damping`, `inverse_age` (updates since the oldest decomposition),
          `is_preconditioned`, and the totals `skipped_steps` and `skipped_factor_updates`.
        """
        self._refuse_replicas()
        state, blocks = self._held, self._plan.blocks
        gradients = self._gradients_by_block(grads_and_vars)
        rate, age, is_warm = self._outlook()

        def precondition() -> list[list[tf.Tensor]]:
            pairs = zip(blocks, gradients, strict=True)
            return [block.precondition(state, own, self._damping) for block, own in pairs]

        directions = tf.cond(is_warm, precondition, lambda: gradients)
        # A direction that is not finite makes its inner product so too.
        products = tf.stack([dot(*pair) for pair in zip(directions, gradients, strict=True)])
        product = tf.reduce_sum(tf.abs(products))
        length = tf.sqrt(product)
        limit = tf.where(is_warm, self._kl_clip**0.5 / tf.abs(rate), _COLD_GRADIENT_NORM)
        is_finite = tf.math.is_finite(product + rate)
        scale = tf.where(is_finite, tf.where(length > limit, limit / length, 1.0), 0.0)

        def skip() -> tf.Tensor:
            state["skipped_steps"].assign_add(1)
            state["step_streak"].assign_add(1)
            totals = tf.stack([tf.add_n([tf.reduce_sum(g) for g in own]) for own in gradients])
            suspects = tf.concat([totals, [rate], products, [product]], 0)  # as in _cause
            state["step_culprit"].assign(_first_false(tf.math.is_finite(suspects)))
            return tf.constant(False)

        tf.cond(is_finite, lambda: self._move(directions, scale, rate), skip)
        state["step"].assign_add(1)
        predicted_kl = tf.where(is_warm & is_finite, 0.5 * (scale * rate * length) ** 2, 0.0)
        return self._stats(scale, predicted_kl, rate, age, is_warm)

    def stats_of_no_step(self) -> dict[str, tf.Tensor]:
        """Like those of `apply_gradients`, for a step of length zero. Writes nothing."""
        return self._stats(tf.zeros([]), tf.zeros([]), *self._outlook())

    @_plain_python
    def correct_step(
        self, stats: Mapping[str, tf.Tensor], kl_gradients: Iterable[tuple[tf.Tensor, tf.Variable]]
    ) -> None:
        """Redoes the last step with the curvature that K-FAC missed, if that was nearly all of it.

        Args:
          stats: What `apply_gradients`, `minimize` or `resize_step` last returned for that step.
          kl_gradients: For every variable, the gradient of the mean KL from the model before the
            step to the model as it is now.
        """
        self._refuse_replicas()
        state, size = self._held, self._step_size(stats)
        own = self._gradients_by_block(kl_gradients)
        gradients = [gradient for each in own for gradient in each]
        exact = -size * dot(gradients, [momentum for _, momentum in self._momenta()])
        predicted = 2.0 * stats["predicted_kl"] * stats.get("step_scale", 1.0) ** 2

        def correct() -> tf.Tensor:
            pairs = zip(self._plan.blocks, own, strict=True)
            solved = [x for block, g in pairs for x in block.precondition(state, g, self._damping)]
            weight = trust_region.correction(predicted, exact, dot(gradients, solved))
            for (variable, momentum), direction in zip(self._momenta(), solved, strict=True):
                change = tf.math.multiply_no_nan(direction / size + momentum, weight)
                momentum.assign_add(_descend(variable, change, size))
            return tf.constant(True)

        has_moved = (stats["is_preconditioned"] > 0) & (size > 0)
        is_needed = has_moved & trust_region.needs_correction(predicted, exact)
        tf.cond(is_needed, correct, lambda: tf.constant(False))

    @_plain_python
    def resize_step(
        self, stats: Mapping[str, tf.Tensor], kl: tf.Tensor, target_kl: float | None = None
    ) -> dict[str, tf.Tensor]:
        """Scales the last step so that its KL is the target, but never past the learning rate.

        Args:
          stats: What `apply_gradients`, `minimize` or this method last returned for that step.
          kl: The mean KL from the model before the step to the model as it is now. If it is not
            finite, the step is taken back and counts as skipped.
          target_kl: None is half of `kl_clip`.

        Returns:
          `stats`, with the new `trust_region_scale`, with `target_kl`, and with `step_scale`, the
          product of the factors so far.
        """
        self._refuse_replicas()
        target = self.target_kl if target_kl is None else target_kl
        scale, size, kl = (
            stats["trust_region_scale"],
            self._step_size(stats),
            tf.cast(kl, tf.float32),
        )
        most = tf.where(stats["is_preconditioned"] > 0, tf.math.reciprocal_no_nan(scale), 1.0)
        factor = trust_region.stretch(kl, target, most)
        for variable, momentum in self._momenta():
            _descend(variable, momentum, (factor - 1.0) * size)
        is_taken_back = ~tf.math.is_finite(kl) & (scale > 0)
        skipped = self._held["skipped_steps"].assign_add(tf.cast(is_taken_back, tf.int64))
        return dict(stats) | {
            "trust_region_scale": scale * factor,
            "step_scale": stats.get("step_scale", 1.0) * factor,
            "target_kl": tf.constant(target),
            "skipped_steps": tf.cast(skipped, tf.float32),
        }

    @_plain_python
    def shorten_momentum(self, factor: tf.Tensor) -> None:
        """Multiplies the momentum by `factor`, if that is below 1.

        The momentum holds steps that were clipped to the trust region of their time. A region that
        has since shrunk would not contain it.
        """

        def shorten() -> None:
            for _, momentum in self._momenta():
                momentum.assign(factor * momentum)

        tf.cond(factor < 1, shorten, lambda: None)

    @_plain_python
    def raise_if_failing(self) -> None:
        """Stops the run after ten non-finite steps, factors or decompositions in a row.

        Raises:
          TrainingError: With the cause. Inside `tf.function` the same message comes as a
            `tf.errors.InvalidArgumentError`.
        """
        state = self._held
        streaks = [[state["step_streak"], state["factor_streak"]], state["decomposition_streaks"]]
        is_failing = tf.concat(streaks, 0) >= _MAX_FAILURES_IN_A_ROW
        if tf.executing_eagerly():
            if is_failing.numpy().any():
                raise TrainingError(self._cause(is_failing).numpy().decode())
        else:
            tf.cond(
                tf.reduce_any(is_failing),
                lambda: tf.debugging.Assert(False, [self._cause(is_failing)]),
                tf.no_op,
            )

    def _cause(self, is_failing: tf.Tensor) -> tf.Tensor:
        names = [block.name for block in self._plan.blocks]
        steps = [f"the gradient of {name} is not finite" for name in names]
        steps.append("the learning rate is not finite")
        steps += [f"the step of {name} overflows" for name in [*names, "the whole model"]]
        factors = [f"the Fisher factor of {name} is not finite" for name in names]
        jobs = inverses.list_jobs(self._plan.layer_blocks)
        causes = [
            tf.gather(steps, self._held["step_culprit"]),
            tf.gather(factors, self._held["factor_culprit"]),
            *(f"the Fisher factor of {job.block.name} cannot be decomposed" for job in jobs),
        ]
        return tf.strings.join(
            [
                f"K-FAC failed {_MAX_FAILURES_IN_A_ROW} times in a row: ",
                tf.gather(tf.stack(causes), _first_false(~is_failing)),
                ". Nothing that was not finite reached the weights. Look for NaN or huge values "
                "in the inputs and the loss, or lower Kfac.kl_clip or raise Kfac.damping.",
            ]
        )

    @property
    def _held(self) -> dict[str, tf.Variable]:
        return by_plain_name(self._state)

    def _outlook(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The next step's rate, the age of its oldest decomposition, and whether it has all."""
        state = self._held
        step = tf.convert_to_tensor(state["step"])
        rate = self._learning_rate(step) if callable(self._learning_rate) else self._learning_rate
        rate = tf.cast(rate, tf.float32) * self.learning_rate_scale
        oldest = tf.minimum(tf.reduce_min(state["decomposed_at"]), step + 1)  # 0 means never
        return rate, step + 1 - tf.maximum(oldest, 1), (oldest > 0) & (state["factor_updates"] > 0)

    def _stats(
        self, scale: tf.Tensor, kl: tf.Tensor, rate: tf.Tensor, age: tf.Tensor, is_warm: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        stats = {
            "trust_region_scale": scale,
            "predicted_kl": kl,
            "learning_rate": rate,
            "damping": self._damping,
            "inverse_age": age,
            "is_preconditioned": is_warm,
            "skipped_steps": self._held["skipped_steps"],
            "skipped_factor_updates": self._held["skipped_factor_updates"],
        }
        return {name: tf.cast(value, tf.float32) for name, value in stats.items()}

    def _gradients_by_block(
        self, grads_and_vars: Iterable[tuple[tf.Tensor, tf.Variable]]
    ) -> list[list[tf.Tensor]]:
        planned = {id(variable) for variable in self._plan.variables}
        given = {}
        for gradient, variable in grads_and_vars:
            if id(variable) not in planned:
                raise ConfigError(
                    f"Kfac was given a gradient for {variable.name}, which was not a trainable "
                    "variable of its model when it was built. Build a new Kfac that includes it."
                )
            if gradient is not None:
                dense = tf.cast(tf.convert_to_tensor(gradient), tf.float32)
                given[id(variable)] = tf.ensure_shape(dense, variable.shape)
        require_gradients([v for v in self._plan.variables if id(v) not in given])
        return [[given[id(v)] for v in block.variables] for block in self._plan.blocks]

    def _move(
        self, directions: Sequence[Sequence[tf.Tensor]], scale: tf.Tensor, rate: tf.Tensor
    ) -> tf.Tensor:
        step_size = (1.0 - self._momentum) * rate
        flat = [direction for own in directions for direction in own]
        for (variable, momentum), direction in zip(self._momenta(), flat, strict=True):
            velocity = self._momentum * momentum + scale * direction
            momentum.assign(_descend(variable, velocity, step_size))
        self._held["step_streak"].assign(0)
        return tf.constant(True)

    def _momenta(self) -> list[tuple[tf.Variable, tf.Variable]]:
        """Each variable with its momentum. The last step was −`_step_size` times that."""
        state = self._held
        return [
            (variable, state[f"{block.key}/momentum{index}"])
            for block in self._plan.blocks
            for index, variable in enumerate(block.variables)
        ]

    def _step_size(self, stats: Mapping[str, tf.Tensor]) -> tf.Tensor:
        size = (1.0 - self._momentum) * stats["learning_rate"] * stats.get("step_scale", 1.0)
        return tf.where(stats["trust_region_scale"] > 0, size, 0.0)

    def _refuse_replicas(self) -> None:
        replica = tf.distribute.get_replica_context()
        if replica is not None and replica.num_replicas_in_sync > 1:
            raise ConfigError(
                "Only Kfac.factor_sums may run inside strategy.run. Reduce its result and the "
                "gradients, then call update_factors, refresh_inverses and apply_gradients."
            )


def _descend(variable: tf.Variable, direction: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Moves by −size·direction. Returns what the variable's constraint leaves of the direction."""
    step = tf.cast(size * direction, variable.dtype)
    if getattr(variable, "constraint", None) is None:
        variable.assign_sub(step)
        return direction
    before = tf.convert_to_tensor(variable)
    after = variable.assign(variable.constraint(before - step))
    return tf.math.divide_no_nan(tf.cast(before - after, tf.float32), size)


def _first_false(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.math.cumprod(tf.cast(flags, tf.int64))) % tf.size(flags, tf.int64)
