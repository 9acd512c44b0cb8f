"""Makes a `TFAgent` of a model, an optimiser and any bonus."""

import abc
import re
import types
from typing import Any

import tensorflow as tf
from tf_agents.agents import data_converter, tf_agent
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import compat, errors
from tfa_ext.compute import placement
from tfa_ext.compute.executor import Metrics, fetched
from tfa_ext.compute.random_stream import RandomStream
from tfa_ext.configuration import successors
from tfa_ext.exploration.bonus import Bonus
from tfa_ext.exploration.runner import BonusRunner
from tfa_ext.learning.imitation import Imitator
from tfa_ext.learning.model import Model
from tfa_ext.learning.schedule import Schedule
from tfa_ext.networks.footprint import Footprint
from tfa_ext.run_folder import migrations
from tfa_ext.state import State, nest_state, numbered, own_state

_OUR_LAYERS = (
    r"tfa_ext\.|tf_keras\.src\.layers\.(core\.dense|(core\.)?activation|conv|normal|reshap|pooling)"
)


class Agent(compat.KnowsFormerNames, tf_agent.TFAgent):
    """A subclass gives `update` and `measure`, which are the only calls back into it.

    `cost` is that of one sample, and `passes` counts those that an update makes over it. The names
    of attributes that hold variables are the keys of users' `Checkpointer` files.

    Attributes:
        saved: The parts that a run's checkpoint holds, by name. A subclass adds its own.
        schedules: Those that follow the budget. A subclass adds its own.
    """

    former_names = migrations.FORMER_ATTRIBUTES
    imitator: Imitator | None = None
    fisher_samples: int | None = None  # the rows that enter K-FAC's factors, if not all

    def __new__(cls, *_: Any, **keywords: Any) -> Any:
        successors.refuse_keywords(cls, keywords)
        return super().__new__(cls)

    def __init__(
        self,
        model: Model,
        optimizer: Any,
        cost: Footprint,
        bonus: Bonus | None = None,
        passes: int = 1,
        sequence_length: int | None = None,
    ) -> None:
        settings, policies, executor = model.settings, model.policies, model.executor
        tf.Module.__init__(self, name=settings.owner)
        super().__init__(
            model.time_step_spec,
            policies["greedy"].action_spec,
            collect_policy=policies["collect"],
            train_sequence_length=sequence_length,
            train_step_counter=model.counter,
            **self._interface(model),
        )
        self.model, self.executor, self.optimizer, self.bonus = model, executor, optimizer, bonus
        self.network, self.normalizer = model.network, model.normalizer
        self.eval_policy, self.warm_up_policy = policies["sample"], policies["warm_up"]
        self._to_trajectory = data_converter.AsTrajectory(self.data_context, sequence_length)
        seen = model.time_step_spec.observation
        self.explorer = None
        if bonus is not None:
            self.explorer = BonusRunner(settings.name_of("bonus"), bonus, seen, executor)
        self._random = RandomStream()
        self._place(cost, passes)
        self.schedules: list[Schedule | None] = []
        self.saved = types.SimpleNamespace(
            network=numbered(self.network.weights),
            normalizer=self.normalizer,
            bonus=bonus,
            optimizer=optimizer,
            train_step=model.counter,
            update_random=self._random,
            action_random=policies["collect"].random,
            eval_random=policies["sample"].random,
            warm_up_random=policies["warm_up"].random,
        )

    @abc.abstractmethod
    def update(self, experience: Trajectory, weights: tf.Tensor | None = None) -> Metrics:
        """What `train` does. Called eagerly, it can be interrupted between its pieces."""

    @abc.abstractmethod
    def measure(self, experience: Trajectory, weights: tf.Tensor | None, training: bool) -> Metrics:
        """What `loss` returns. It changes no variable."""

    @property
    def optimizers(self) -> list[Any]:
        """Those of the agent's own network."""
        return [self.optimizer]

    def check_rollout_shape(self, num_envs: int, length: int) -> None:
        """Raises `ConfigError` if rollouts of this shape cannot be trained on."""

    def follow_budget(self, progress: float, annealing: float) -> dict[str, float]:
        """Moves the schedules as `Algorithm.learn` describes. Returns those to log."""
        is_annealed = self.model.settings.anneal_learning_rate
        for optimizer in self.optimizers:
            optimizer.learning_rate_scale.assign(annealing if is_annealed else 1.0)
        moved = [schedule.move_to(progress) for schedule in self.schedules if schedule]
        return {name: value for logged in moved for name, value in logged.items()}

    def conclude(self, metrics: dict[str, Any]) -> dict[str, float]:
        """Call it from Python after updates. Stops a failing run, and adds the bonus's metrics."""
        for optimizer in self.optimizers:
            optimizer.raise_if_failing()
        own = self.explorer.conclude() if self.explorer else {}
        if taken := sorted(own.keys() & metrics.keys()):
            raise errors.TrainingError(f"The agent logs {taken} itself. Rename the bonus's.")
        return fetched(metrics) | own

    def state_variables(self) -> State:
        """Everything needed to go on. The names are part of the checkpoint format."""
        listed = nest_state(**vars(self.saved))
        parts = (*self.optimizers, self.bonus, *self.schedules)
        derived = [variable for part in parts if part for variable in part.variables]
        return listed | own_state(self, known=[*listed.values(), *derived])

    def count_update(self) -> None:
        """Keep it outside XLA, since a GPU leaves a user's int32 counter on the host."""
        self.train_step_counter.assign_add(1)

    def _interface(self, model: Model) -> dict[str, Any]:
        """The arguments of `TFAgent` that a subclass may choose."""
        return {"policy": model.policies["greedy"]}

    def _place(self, cost: Footprint, passes: int) -> None:
        """From what a sample costs the network and any bonus."""
        model, explorer = self.model, self.explorer
        costs = [cost, *(explorer.costs if explorer else ())]
        others = explorer.optimizers if explorer else ()
        predictor = [x for each in others for x in each.trained_variables]
        self.learned_variables = weights = [*self.network.trainable_weights, *predictor]
        self.num_weights = sum(variable.shape.num_elements() for variable in weights)
        self.bytes_per_sample = max(each.bytes_per_sample for each in costs)
        self.work_per_sample = self.num_weights * passes
        layers = (self.network, *self.network.submodules)
        is_ours = all(re.match(_OUR_LAYERS, type(each).__module__) for each in layers)
        facts = (
            model.has_image,
            is_ours,
            self.executor.replicas.is_distributed,
            model.settings.chunk_size,
        )
        self.executor.placement = chosen = placement.choose(costs, weights, passes, *facts)
        for policy in model.policies.values():
            policy.is_compiled = chosen.compiles_networks

    @property
    def _uncentred(self) -> tf.Variable | None:
        """Prepares for a `Checkpointer` file whose critic learnt the rewards as they came."""
        if (centre := getattr(self.saved, "centre", None)) is not None:
            centre.assign(migrations.UNCENTRED)
        return centre

    def _checked(self, experience: Trajectory) -> Trajectory:
        """As tensors that fit the spec. Our replay buffer gives arrays."""
        experience = self._to_trajectory(tf.nest.map_structure(tf.convert_to_tensor, experience))
        if tf.executing_eagerly():
            self.executor.sizes.note_length(experience.step_type.shape[1])
        return experience

    @compat.not_rewritten
    def _loss(
        self, experience: Trajectory, weights: tf.Tensor | None, training: bool
    ) -> tf_agent.LossInfo:
        return self._loss_info(self.measure(self._checked(experience), weights, training))

    @compat.not_rewritten
    def _train(self, experience: Trajectory, weights: tf.Tensor | None) -> tf_agent.LossInfo:
        if scheduled := [each.logged for each in self.schedules if each and each.logged]:
            raise errors.ConfigError(
                f"{self.name} has a schedule for its {scheduled[0]}, and `train` knows no budget "
                "to follow. Remove the schedule, or train with tfa_ext.train_eval."
            )

        def update(whole: Trajectory, weights: tf.Tensor | None) -> Metrics:
            metrics = self.update(whole, weights)
            is_wanted = tf.summary.should_record_summaries()
            if tf.get_static_value(is_wanted) is None:
                tf.cond(is_wanted, lambda: self._summarize(whole, metrics), lambda: None)
            elif tf.get_static_value(is_wanted):
                self._summarize(whole, metrics)
            return metrics

        weights = None if weights is None else tf.convert_to_tensor(weights)
        as_one = self.executor.replicas.as_one
        return self._loss_info(as_one(update, self._checked(experience), weights))

    def _loss_info(self, metrics: Metrics) -> tf_agent.LossInfo:
        return tf_agent.LossInfo(metrics["loss"], metrics)

    def _summarize(self, experience: Trajectory, metrics: Metrics) -> None:
        """Writes to the default summary writer."""
        step = tf.cast(self.train_step_counter, tf.int64)
        with tf.name_scope("Losses/"):  # the slash leaves out the scopes around it
            for name, value in metrics.items():
                tf.summary.scalar(name, value, step)
