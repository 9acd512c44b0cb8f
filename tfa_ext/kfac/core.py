"""K-FAC's state, and the pieces that an update is made of."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from tfa_ext import compat, console
from tfa_ext.compute.executor import Executor, Metrics
from tfa_ext.errors import ConfigError
from tfa_ext.kfac.adam import AdamRule
from tfa_ext.kfac.fisher import record, require_gradients
from tfa_ext.kfac.natural import NaturalRule
from tfa_ext.kfac.plan import Plan
from tfa_ext.kfac.state import by_plain_name, create_state
from tfa_ext.kfac.stepping import AdamStepper, NaturalStepper, WholeBatch
from tfa_ext.kfac.tuning import NATURAL, Tuning
from tfa_ext.optimizers.interface import Batch, Objective, Sampled, Step
from tfa_ext.supervision import phases
from tfa_ext.supervision.memory.usage import require_memory

Pairs = Iterable[tuple[tf.Tensor, tf.Variable]]

# AutoGraph has nothing to do in the optimiser's own code, and would make tracing slow.
_plain_python = tf.autograph.experimental.do_not_convert


class Core(tf.Module):
    """All of `Kfac` that does not concern Keras. docs/kfac.md explains the public methods."""

    def __init__(self, plan: Plan, given: Tuning) -> None:
        super().__init__(name="kfac")
        self._natural_plan, self._given = plan, given
        self._is_distributed, self._is_settled = tf.distribute.has_strategy(), False
        # The keys of this attribute are those of users' `tf.train.Checkpoint` files.
        self._state: dict[str, tf.Variable] = {}
        self._use(NATURAL)
        self._stepper = functools.cache(self._make_stepper)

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

    def replace_learning_rate(self, rate: Any) -> None:
        """A function that has been traced keeps the rate that it was traced with."""
        self._given = dataclasses.replace(self._given, learning_rate=rate)
        self._rule.tuning = dataclasses.replace(self._rule.tuning, learning_rate=rate)
        self.learning_rate_scale.assign(1.0)

    @property
    def scaling(self) -> str:
        return self._rule.tuning.scaling

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that make a Kfac like this one."""
        plan = self._rule.plan
        of_the_plan = {"max_factor_width": plan.max_width, "input_spec": plan.input_spec}
        return self._rule.tuning.keywords | of_the_plan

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
        return self._natural("target_kl").target_kl

    @property
    def learning_rate_scale(self) -> tf.Variable:
        """A float32 variable, at first 1, that multiplies the learning rate."""
        return self._state["learning_rate_scale"]

    @property
    def trained_variables(self) -> list[tf.Variable]:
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
                executor.call(self._rule.refresh)

    def step(self, executor: Executor, objective: Objective, batch: Batch) -> Step:
        """Takes one step: whole, or not at all if it fails or is stopped."""
        return self._stepper(executor, objective).step(batch)

    def minimize(self, fn: Callable[[], Any]) -> Metrics:
        """Makes one update. Returns `loss` and the statistics of `apply_gradients`.

        Args:
          fn: Runs the model on a batch. Returns the mean loss, and the log-likelihood [N] of
            labels sampled from the model's own prediction (not the true labels). Under "adam",
            the loss alone is enough.
        """
        autograph = tf.__internal__.autograph  # it rewrites `fn` only where it rewrites the caller
        return self._minimize(autograph.tf_convert(fn, autograph.control_status_ctx(), False))

    @compat.not_rewritten
    def _minimize(self, fn: Callable[[], Any]) -> Metrics:
        self._refuse_replicas()
        returned: list[tf.Tensor] = []

        def loss(_: tf.Tensor) -> Metrics:
            result = fn()
            returned.extend(result if isinstance(result, tuple | list) else [result])
            return {"loss": returned[0], "weight": tf.ones([])}

        def log_likelihood(_: tf.Tensor) -> Sampled:
            if len(returned) != 2:
                raise ConfigError(
                    "The function given to Kfac.minimize must return (loss, log_likelihood): the "
                    "mean loss, and each sample's log-likelihood of a label drawn from the model. "
                    "With scaling='adam', the loss is enough."
                )
            return Sampled(returned[1])

        executor = WholeBatch()
        stepper = self._make_stepper(executor, Objective(loss, log_likelihood=log_likelihood))
        self.prepare(executor)
        sums, stats = stepper.step(Batch(tf.range(1), ()))
        self.raise_if_failing()
        return {"loss": tf.cast(sums["loss"], tf.float32), **stats}

    def factor_sums(
        self,
        log_likelihood_fn: Callable[[], tf.Tensor],
        weights: tf.Tensor | None = None,
        sample_seeds: tf.Tensor | None = None,
    ) -> Metrics:
        """Returns one chunk's factors as float32 sums, which merge by addition. Writes nothing.

        Args:
          log_likelihood_fn: Runs the model on the chunk and returns the log-likelihood [N] of
            labels sampled from it. Under "adam", it returns each sample's loss.
          weights: [N]. A sample of weight zero is left out, but still costs its pass.
          sample_seeds: int32 [N], which choose each sample's patches. By default they come from
            the update count and the sample's place in the chunk.
        """
        self.settle(NATURAL)
        with record(self._rule.plan, self._state["step"]) as recording:
            log_likelihood = log_likelihood_fn()
        return recording.factor_sums(log_likelihood, weights, sample_seeds)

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
    def apply_gradients(self, grads_and_vars: Pairs) -> Metrics:
        """Steps, given the mean loss's gradient for every variable. Returns `stat_names`."""
        self._refuse_replicas()
        return self._apply(self._in_order(grads_and_vars))

    @_plain_python
    def correct_step(self, stats: Mapping[str, tf.Tensor], kl_gradients: Pairs) -> None:
        """Redoes the last step with the curvature that K-FAC missed, if that was nearly all of it.

        Args:
          stats: What `apply_gradients`, `minimize` or `resize_step` last returned for that step.
          kl_gradients: For every variable, the gradient of the mean KL from the model before the
            step to the model as it is now.
        """
        self._refuse_replicas()
        self._natural("correct_step").correct(stats, self._in_order(kl_gradients))

    @_plain_python
    def resize_step(
        self, stats: Mapping[str, tf.Tensor], kl: tf.Tensor, target_kl: float | None = None
    ) -> Metrics:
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
        target = rule.target_kl if target_kl is None else target_kl
        return rule.resize(stats, tf.cast(kl, tf.float32), target)

    def shorten_momentum(self, factor: tf.Tensor) -> None:
        """Keeps a natural step's momentum inside a trust region that has shrunk by `factor`."""
        if isinstance(self._rule, NaturalRule):
            self._rule.shorten_momentum(factor)

    @_plain_python
    def raise_if_failing(self) -> None:
        """Raises a `TrainingError` after ten non-finite steps, factors or decompositions in a row.

        Inside `tf.function` the same message comes as a `tf.errors.InvalidArgumentError`.
        """
        self._rule.raise_if_failing()

    def _apply(self, gradients: list[tf.Tensor]) -> Metrics:
        """Every step passes through here, with float32 gradients of `trained_variables`."""
        return self._rule.apply(gradients)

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
            return AdamStepper(self._rule, self._apply, executor, objective, self.suits_xla)
        return NaturalStepper(self._rule, self._apply, executor, objective)

    def _natural(self, name: str) -> NaturalRule:
        if not isinstance(self._rule, NaturalRule):
            raise ConfigError(f"Kfac.{name} needs a trust region. Set Kfac.scaling = 'natural'.")
        return self._rule

    def _in_order(self, grads_and_vars: Pairs) -> list[tf.Tensor]:
        variables, given = self.trained_variables, {}
        planned = set(map(id, variables))
        for gradient, variable in grads_and_vars:
            if id(variable) not in planned:
                raise ConfigError(
                    f"Kfac was given a gradient for {variable.name}, which was not a trainable "
                    "variable of its model when it was built. Build a new Kfac that includes it."
                )
            given[id(variable)] = gradient
        return require_gradients([given.get(id(variable)) for variable in variables], variables)

    def _refuse_replicas(self) -> None:
        replica = tf.distribute.get_replica_context()
        if replica is not None and replica.num_replicas_in_sync > 1:
            raise ConfigError(
                "Only Kfac.factor_sums may run inside strategy.run. Reduce its result and the "
                "gradients, then call update_factors, refresh_inverses and apply_gradients."
            )
