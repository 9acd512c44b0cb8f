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
from tfa_ext.errors import ConfigError, check_choice, check_int
from tfa_ext.kfac.adam import AdamRule
from tfa_ext.kfac.capture import record_calls
from tfa_ext.kfac.fisher import Recording, require_gradients
from tfa_ext.kfac.natural import NaturalRule
from tfa_ext.kfac.plan import Limits, make_plan
from tfa_ext.kfac.state import by_plain_name, create_state
from tfa_ext.kfac.stepping import AdamStepper, NaturalStepper
from tfa_ext.kfac.tuning import NATURAL, Tuning
from tfa_ext.optimizers.interface import Batch, Objective, Step
from tfa_ext.supervision import phases
from tfa_ext.supervision.memory.usage import require_memory

_SEED_STRIDE = 1_000_003  # between the default patch seeds of successive updates

# AutoGraph has nothing to do in the optimiser's own code, and would make tracing slow.
_plain_python = tf.autograph.experimental.do_not_convert


@gin.configurable(denylist=["variables"])
class Kfac(tf.Module):
    """Steps with Kronecker-factored curvature: natural ones in a trust region, or Adam's.

    `minimize` makes one update. It composes `factor_sums`, `update_factors`, `refresh_inverses`,
    `apply_gradients` and `raise_if_failing`, which a caller that works in chunks or on several
    devices runs in that order. Under `tf.distribute`, `factor_sums` runs in each replica and the
    others run in cross-replica context on reduced tensors. `correct_step` and `resize_step` then
    fit a natural step to the KL that it really caused. `step` does all of that for the agents. A
    Kfac is also an optimiser for the `compile` of the Keras model that it was made from.

    Args:
      model: A built Keras 2 model or layer, a TF-Agents network, or a list of these and of
        variables. The variables that are trainable now are the ones trained.
      scaling: "natural" divides by the factors' eigenvalues, and "adam" by the gradient's running
        size along their eigenvectors. docs/kfac.md says what None is for this and the next seven.
      learning_rate: A number, or a schedule or function of the update count.
      damping: Added to every eigenvalue of the Fisher matrix.
      kl_clip: Twice the largest KL divergence that a step is predicted to cause.
      momentum: Decay of the running average of steps, or of gradients under "adam".
      nesterov: Under "adam", whether a step takes that average as it will be one step on.
      factor_decay: Decay of the running average of factors.
      inverse_period: Updates between two decompositions of a factor.
      max_factor_width: A layer's inputs or outputs get a cheaper structure if they are wider.
      wide_input: That structure for a flattened map or a patch: "kronecker" or "block_diagonal".
      wide_output_rank: A layer with a wide input keeps this many eigenvalues of its output
        factor and averages the others, if that saves work. None keeps all.
      patches_per_sample: Patches of each image that enter a convolution's input factor.
      input_spec: `tf.TensorSpec`s of one sample, for a model that has not recorded its input.
      variables: Those of the model's that are trained, if not all.
    """

    def __init__(
        self,
        model: Any,
        *,
        scaling: Any = None,
        learning_rate: float | Callable[[tf.Tensor], Any] | None = None,
        damping: float | None = None,
        kl_clip: float | None = None,
        momentum: float | None = None,
        nesterov: bool | None = None,
        factor_decay: float | None = None,
        inverse_period: int | None = None,
        max_factor_width: int = 1024,
        wide_input: str = "kronecker",
        wide_output_rank: int | None = 64,
        patches_per_sample: int = 4,
        input_spec: Any = None,
        variables: Sequence[tf.Variable] | None = None,
    ) -> None:
        super().__init__(name="kfac")
        self._given = Tuning(
            scaling=scaling,
            learning_rate=learning_rate,
            damping=damping,
            kl_clip=kl_clip,
            momentum=momentum,
            nesterov=nesterov,
            factor_decay=factor_decay,
            inverse_period=inverse_period,
        )
        if wide_output_rank is not None:
            wide_output_rank = check_int("Kfac.wide_output_rank", wide_output_rank)
        limits = Limits(
            check_int("Kfac.max_factor_width", max_factor_width),
            check_choice("Kfac.wide_input", wide_input, ("kronecker", "block_diagonal")),
            wide_output_rank,
            check_int("Kfac.patches_per_sample", patches_per_sample),
        )
        self._natural_plan = make_plan(model, input_spec, limits, variables)
        self._of_the_plan = types.SimpleNamespace(**vars(limits), input_spec=input_spec)
        self._is_distributed, self._is_settled = tf.distribute.has_strategy(), False
        # The keys of this attribute are those of users' `tf.train.Checkpoint` files.
        self._state: dict[str, tf.Variable] = {}
        self._use(NATURAL)
        self._stepper = functools.cache(self._make_stepper)
        from tfa_ext.kfac.keras_fit import hook_model  # that module imports this one

        for member in tf.nest.flatten(model):
            if isinstance(member, tf_keras.Model):
                hook_model(member)

    def settle(self, preferred: Tuning) -> None:
        """Takes the settings that were left at None from what its use prefers, on its first use."""
        if self._is_settled:
            return
        with tf.init_scope():
            is_restored = tf.executing_eagerly() and bool(self._rule.state["factor_updates"] > 0)
            if not (is_restored and preferred.scaling != self.scaling):
                self._use(preferred)
        self._is_settled = True
        for block in self._rule.plan.diagonal_blocks:
            if block.fallback_reason:
                console.warn(f"K-FAC trains {block.name} with a {block}.")

    @property
    def scaling(self) -> str:
        return self._rule.tuning.scaling

    @property
    def names_its_scaling(self) -> bool:
        return self._given.scaling is not None

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that make a Kfac like this one."""
        return vars(self._rule.tuning) | vars(self._of_the_plan)

    @property
    def suits_xla(self) -> bool:
        """A natural step decomposes, which XLA does slowly. A user's schedule may not compile."""
        is_plain = not (self._is_distributed or callable(self._rule.tuning.learning_rate))
        return self.scaling == "adam" and is_plain

    @property
    def stat_names(self) -> tuple[str, ...]:
        return self._rule.stat_names

    @property
    def target_kl(self) -> float:
        """The KL that a step should not exceed: half of `kl_clip`."""
        return self._natural("target_kl").tuning.kl_clip / 2

    @property
    def learning_rate_scale(self) -> tf.Variable:
        """A float32 variable, at first 1, that multiplies the learning rate."""
        return self._state["learning_rate_scale"]

    @property
    def trained_variables(self) -> list[tf.Variable]:
        """The variables that a step moves."""
        return self._rule.plan.variables

    @property
    def state_bytes(self) -> int:
        """The size of the factors, their eigenbases and the momentum."""
        return self._rule.plan.state_bytes

    def workspace_bytes(self, chunk_size: int) -> int:
        """Returns an upper estimate of the temporaries, with `chunk_size` samples at a time."""
        return self._rule.plan.workspace_bytes(chunk_size)

    def state_variables(self) -> dict[str, tf.Variable]:
        """Returns all that is needed to resume, under names that no layer's name affects."""
        return dict(self._state)

    def describe(self) -> str:
        """Returns the plan: each layer's structure and size, and every fallback."""
        return self._rule.plan.describe()

    def prepare(self, executor: Executor) -> None:
        """Under "adam", `step` leaves the decompositions to this, so that XLA can compile it."""
        if self.scaling == "adam":
            with phases.phase("invert"):
                executor.call(self.refresh_inverses)

    def step(self, executor: Executor, objective: Objective, batch: Batch) -> Step:
        """Takes one step: whole, or not at all if it fails or is stopped."""
        return self._stepper(executor, objective).step(batch)

    def minimize(self, fn: Callable[[], Any]) -> dict[str, tf.Tensor]:
        """Makes one update. Returns `loss` and the statistics of `apply_gradients`.

        Args:
          fn: Runs the model on a batch. Returns the mean loss, and the log-likelihood [N] of
            labels sampled from the model's own prediction (not the true labels). Under "adam",
            the loss alone is enough.
        """
        self._refuse_replicas()
        with self.record() as recording:
            result = fn()
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        loss = result[0] if is_pair else result
        if isinstance(self._rule, AdamRule):
            wanted = self._rule.wants_factors()
            gradients, factors = recording.gradients_and_factors(loss, wanted, tf.range(1))
            self.refresh_inverses()
            self.update_factors(factors)
        elif is_pair:
            gradients = recording.gradients(loss)
            self.update_factors(recording.factor_sums(result[1]))
            self.refresh_inverses()
        else:
            raise ConfigError(
                "The function given to Kfac.minimize must return (loss, log_likelihood): the mean "
                "loss, and each sample's log-likelihood of a label drawn from the model. With "
                "scaling='adam', the loss is enough."
            )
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
            labels sampled from it. Under "adam", it returns each sample's loss.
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
        self.settle(NATURAL)
        layers = [block.layer for block in self._rule.plan.layer_blocks]
        first_seed = tf.cast(self._state["step"] * _SEED_STRIDE % 2**30, tf.int32)
        with record_calls(layers) as calls, tf.GradientTape(persistent=True) as tape:
            yield Recording(self._rule.plan, tape, calls, first_seed)

    @_plain_python
    def update_factors(self, sums: Mapping[str, tf.Tensor]) -> None:
        """Adds merged `factor_sums` to the running averages, unless empty or not finite."""
        self._refuse_replicas()
        self._rule.update_factors(sums)

    @_plain_python
    def refresh_inverses(self) -> None:
        """Runs the decompositions that are due. Call it once per update."""
        self._refuse_replicas()
        self._rule.refresh()

    @_plain_python
    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[tf.Tensor, tf.Variable]]
    ) -> dict[str, tf.Tensor]:
        """Steps, given the mean loss's gradient for every variable. Returns `stat_names`."""
        self._refuse_replicas()
        return self._rule.apply(self._gradients_by_block(grads_and_vars))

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
        self._natural("correct_step").correct(stats, self._gradients_by_block(kl_gradients))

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
        rule = self._natural("resize_step")
        target = self.target_kl if target_kl is None else target_kl
        return rule.resize(stats, tf.cast(kl, tf.float32), target)

    @_plain_python
    def shorten_momentum(self, factor: tf.Tensor) -> None:
        """Keeps a natural step's momentum inside a trust region that has shrunk by `factor`."""
        if isinstance(self._rule, NaturalRule):
            self._rule.shorten_momentum(factor)

    @_plain_python
    def raise_if_failing(self) -> None:
        """Stops the run after ten non-finite steps, factors or decompositions in a row.

        Raises:
          TrainingError: With the cause. Inside `tf.function` the same message comes as a
            `tf.errors.InvalidArgumentError`.
        """
        self._rule.raise_if_failing()

    def _use(self, preferred: Tuning) -> None:
        """Makes the state, unless this scaling has it already."""
        tuning = self._given.completed(preferred, self._natural_plan.variables)
        if self._state and tuning.scaling == self.scaling:
            self._rule.tuning = tuning
            return
        is_natural = tuning.scaling == "natural"
        plan = self._natural_plan if is_natural else self._natural_plan.for_adam()
        require_memory(
            plan.state_bytes + plan.workspace_bytes(1),
            "K-FAC",
            "Lower Kfac.max_factor_width, or use a smaller model or input.",
            "Kfac.max_factor_width",
        )
        state = create_state(plan, self._state)
        for name in list(self._state):  # in place, since a checkpoint may be waiting to fill it
            del self._state[name]
        for name, variable in state.items():
            self._state[name] = variable
        rule = NaturalRule if is_natural else AdamRule
        self._rule: NaturalRule | AdamRule = rule(plan, by_plain_name(state), tuning)

    def _make_stepper(
        self, executor: Executor, objective: Objective
    ) -> AdamStepper | NaturalStepper:
        self.settle(NATURAL)
        if isinstance(self._rule, AdamRule):
            return AdamStepper(self, self._rule, executor, objective)
        return NaturalStepper(self, self._rule, executor, objective)

    def _natural(self, name: str) -> NaturalRule:
        if not isinstance(self._rule, NaturalRule):
            raise ConfigError(f"Kfac.{name} needs a trust region. Set Kfac.scaling = 'natural'.")
        return self._rule

    def _gradients_by_block(
        self, grads_and_vars: Iterable[tuple[tf.Tensor, tf.Variable]]
    ) -> list[list[tf.Tensor]]:
        planned = {id(variable) for variable in self._rule.plan.variables}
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
        require_gradients([v for v in self._rule.plan.variables if id(v) not in given])
        return [[given[id(v)] for v in block.variables] for block in self._rule.plan.blocks]

    def _refuse_replicas(self) -> None:
        replica = tf.distribute.get_replica_context()
        if replica is not None and replica.num_replicas_in_sync > 1:
            raise ConfigError(
                "Only Kfac.factor_sums may run inside strategy.run. Reduce its result and the "
                "gradients, then call update_factors, refresh_inverses and apply_gradients."
            )
