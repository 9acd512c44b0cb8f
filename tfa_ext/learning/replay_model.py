"""A network with its target, and their inputs from `[N, T]` windows of replayed steps."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedSpec, NestedTensor

from tfa_ext import errors
from tfa_ext.compute import minibatches
from tfa_ext.compute.augmentation import augment
from tfa_ext.compute.executor import dim
from tfa_ext.compute.random_stream import substream
from tfa_ext.learning.model import ChoiceModel
from tfa_ext.learning.settings import ReplaySettings


class ReplayModel(ChoiceModel):
    settings: ReplaySettings

    def __init__(
        self,
        settings: ReplaySettings,
        time_step_spec: TimeStep,
        action_spec: NestedSpec,
        make_network: Callable[[NestedSpec, int], Any],
    ) -> None:
        super().__init__(settings, time_step_spec, action_spec, make_network)
        if settings.augment and not self.has_image:
            raise errors.refuse(settings.name_of("augment"), True, "False, since there is no image")
        self.target = make_network(self.network.input_tensor_spec, self.actions.num_parameters)
        if set(map(id, self.network.trainable_weights)) & set(map(id, self.target.weights)):
            raise errors.ConfigError(
                "encoder_fn returned the same trainable layer twice, and the target network needs "
                "its own. Make a new layer in each call."
            )
        self.target_weights = self.target.weights  # in the network's order, which freezing changes
        self.target.trainable = False

    def copy_to_target(self) -> None:
        for theirs, ours in zip(self.target_weights, self.network.weights, strict=True):
            theirs.assign(ours)

    def positions(self, rows: tf.Tensor) -> tf.Tensor:
        """Each row's number among those of all workers, which its random numbers follow from."""
        replicas = self.executor.replicas
        return rows * replicas.num_workers + replicas.worker_index

    def observations(self, experience: Trajectory, rows: tf.Tensor, columns: Any) -> NestedTensor:
        """Those of `columns` `[k]` or `[n, k]` of each row, as `[n × k, ...]`."""
        width = dim(experience.step_type, 1)
        return minibatches.pick(experience.observation, rows[:, None] * width + columns)

    def training_inputs(
        self, experience: Trajectory, rows: tf.Tensor, columns: Any, seed: tf.Tensor
    ) -> NestedTensor:
        """The network's inputs for those observations, augmented if the agent does so."""
        given = self.inputs(self.observations(experience, rows, columns))
        if not self.settings.augment:
            return given
        width = dim(experience.step_type, 1)
        places = tf.reshape(self.positions(rows)[:, None] * width + columns, [-1])
        return augment(given, self.time_step_spec.observation, substream(seed, 7), places)
