"""An update in two halves, for a learner that shuffles a rollout's steps into its own batches.

`prepare` stores each step's targets in its `policy_info`, and `learn` takes steps in any order.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_agents.trajectories.time_step import StepType
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedTensor
from tf_agents.utils import nest_utils

from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Metrics
from tfa_ext.errors import ConfigError
from tfa_ext.exploration.bonus import Novelty
from tfa_ext.exploration.rnd_bonus import RndBonus
from tfa_ext.exploration.runner import BonusRunner
from tfa_ext.learning.on_policy_model import ActorCritic
from tfa_ext.learning.targets import TargetMaker, Targets
from tfa_ext.optimizers.epochs import Epochs


def spec(collected: Trajectory) -> Trajectory:
    """Of a prepared step."""
    number = tf.TensorSpec([])
    targets = Targets(number, number, collected.policy_info["values"], number)
    return _with_targets(collected, targets)


def starting_from(observation: NestedTensor) -> Trajectory:
    """A rollout with a transition from each of these `[B, T]` observations."""
    return _unbroken(tf.nest.map_structure(_last_again, observation))


def _arriving_at(observation: NestedTensor) -> Trajectory:
    return _unbroken(tf.nest.map_structure(lambda x: tf.concat([x[:, :1], x], 1), observation))


def _unbroken(observation: NestedTensor) -> Trajectory:
    first = tf.nest.flatten(observation)[0]
    step_type = tf.ensure_shape(tf.fill(tf.shape(first)[:2], StepType.MID), first.shape[:2])
    return Trajectory(step_type, observation, (), (), step_type, (), ())


class RowLearner:
    """`observe` takes a rollout into the moments of the inputs."""

    def __init__(
        self,
        model: ActorCritic,
        targets: TargetMaker,
        explorer: BonusRunner | None,
        epochs: Epochs,
        observe: Callable[[Trajectory], None],
    ) -> None:
        self._settings: Any = model.settings
        self._executor, self._targets, self._explorer = model.executor, targets, explorer
        self._epochs, self._observe = epochs, observe
        self._check()
        self._lock = tf.CriticalSection()  # a dataset may prepare several sequences at once
        self._compiled = tf.function(self._learn, autograph=False, jit_compile=True)

    def prepare(self, experience: Trajectory) -> Trajectory:
        """Takes `[B, T]` or `[T]` steps in order. The last is only bootstrapped from.

        It updates the scales of the rewards and of the bonus. `PPOLearner` prepares each sequence
        twice, which moves neither a mean nor a variance.
        """
        experience = tf.nest.map_structure(tf.convert_to_tensor, experience)
        if experience.step_type.shape.rank == 1:
            batched = self.prepare(nest_utils.batch_nested_tensors(experience))
            return nest_utils.unbatch_nested_tensors(batched)

        def estimate() -> Targets:
            self._targets.make_ready(experience)
            novelty = self._explorer.score(experience) if self._explorer else None
            return self._targets(experience, None, novelty, standardize=False)[0]

        if tf.executing_eagerly():
            self._executor.sizes.note_length(experience.step_type.shape[1])
            return _with_targets(experience, estimate())
        return _with_targets(experience, self._lock.execute(estimate, False))

    def learn(self, steps: Trajectory, weights: tf.Tensor | None) -> Metrics:
        self._epochs.prepare()
        is_small = self._executor.placement.compiles_networks and (
            0 < (steps.step_type.shape.num_elements() or 0) < self._executor.placement.most_fused
        )
        if is_small and not tf.executing_eagerly():
            return self._compiled(steps, weights)
        return self._executor.fused(self._learn, steps, weights)

    def unpack(self, steps: Trajectory, weights: tf.Tensor | None) -> tuple[Trajectory, Targets]:
        """As a rollout with a bootstrap column. Advantages are standardised over these steps."""
        rollout = tf.nest.map_structure(_last_again, steps)
        targets = Targets(**rollout.policy_info["targets"])
        if weights is not None and weights.shape.rank == 2:
            weights = _last_again(weights)
        kept = targets.weights[:, :-1] * minibatches.transition_weights(rollout, weights)
        targets = targets._replace(weights=minibatches.with_bootstrap_column(kept))
        return rollout, self._targets.standardize(targets, rollout)

    def _learn(self, steps: Trajectory, weights: tf.Tensor | None) -> Metrics:
        passes = (self._settings.num_epochs, self._settings.num_minibatches)
        rollout, targets = self._executor.call(self.unpack, steps, weights)
        metrics = self._epochs.run(*passes, rollout, targets)
        self._observe(rollout)
        if self._explorer:  # whose predictor needs only the observations
            unscored = Novelty(steps.reward, steps.reward)
            metrics |= self._explorer.train(_arriving_at(steps.observation), unscored, *passes)
        return metrics

    def _check(self) -> None:
        explorer = self._explorer
        needs_order = {
            "this bonus": explorer
            and (type(explorer.bonus) is not RndBonus or explorer.needs_whole_episodes),
            "self-imitation": self._settings.imitation,
            "a distribution strategy": self._executor.replicas.is_distributed,
        }
        for part in filter(needs_order.get, needs_order):
            raise ConfigError(
                f"With {part}, `train` must get whole rollouts. Remove "
                "compute_value_and_advantage_in_train=False, and PPOLearner's minibatch_size and "
                "num_epochs, and give the agent num_minibatches and num_epochs instead."
            )


def _with_targets(experience: Trajectory, targets: Targets) -> Trajectory:
    return experience._replace(policy_info={**experience.policy_info, "targets": targets._asdict()})


def _last_again(x: tf.Tensor) -> tf.Tensor:
    return tf.concat([x, x[:, -1:]], 1)
