"""A network with the moments of its inputs, its policies, and the executor of its passes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tf_agents.specs import tensor_spec
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedSpec, NestedTensor

from tfa_ext import errors, specs
from tfa_ext.acting.frames import drop_older
from tfa_ext.compute import minibatches
from tfa_ext.compute.executor import Executor
from tfa_ext.configuration import unused
from tfa_ext.learning.settings import AgentSettings
from tfa_ext.networks.factory import input_spec
from tfa_ext.networks.footprint import Footprint, measure_footprint
from tfa_ext.normalization.observations import ObservationNormalizer
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.policies import inputs
from tfa_ext.policies.choice import ChoicePolicy
from tfa_ext.policies.policy import Mode, Policy

_USUAL_STACK = 4  # frames


class Model:
    """`make_network` gets the spec of an observation, before any standardising."""

    policies: dict[Mode, Policy]

    def __init__(
        self,
        settings: AgentSettings,
        time_step_spec: TimeStep,
        make_network: Callable[..., Any],
        split: inputs.Splitter = inputs.with_mask,
    ) -> None:
        self.settings, self.time_step_spec = settings, tensor_spec.from_spec(time_step_spec)
        self._split = split
        seen, pixels, setting = split(self.time_step_spec.observation)[0], settings.pixels, "pixels"
        self.has_image = any(map(specs.is_image, tf.nest.flatten(seen)))
        if not isinstance(pixels, StandardizedPixels | None):
            raise errors.refuse(settings.name_of(setting), pixels, "None, or @StandardizedPixels()")
        if pixels and not self.has_image:
            wanted = "None, since the observations hold no image"
            raise errors.refuse(settings.name_of(setting), pixels, wanted)
        if pixels and pixels.frames and all(map(specs.is_image, tf.nest.flatten(seen))):
            depth = max(map(specs.stack_depth, tf.nest.flatten(seen)))
            if depth > max(pixels.frames, _USUAL_STACK):
                why = f"StandardizedPixels.frames keeps only {pixels.frames}"
                unused.declare(why, "Preprocessing.frame_stack")
        self.network = make_network(seen)
        limit, given = (
            10.0 if settings.normalize_observations else None,
            self.network.input_tensor_spec,
        )
        normalizer = ObservationNormalizer(given, limit, pixels, seen, spares_constants=True)
        self.normalizer = normalizer if normalizer.state_variables() else None
        self.executor = Executor()
        self.counter: Any = settings.train_step_counter
        if self.counter is None:
            self.counter = tf.Variable(0, dtype=tf.int64, trainable=False, name="train_step")

    @property
    def acting_variables(self) -> list[tf.Variable]:
        moments = self.normalizer.state_variables().values() if self.normalizer else ()
        return [*self.network.weights, *moments]

    def penalties(self) -> list[tf.Tensor]:
        """The regularisers of a user's layers, after a pass."""
        return self.network.losses

    def inputs(self, observation: NestedTensor) -> NestedTensor:
        return inputs.network_inputs(observation, self.normalizer, self.network.input_tensor_spec)

    def footprint(self, forward: Callable[[Any], Any], spec: NestedSpec) -> Footprint:
        """What `forward` costs. It must read no variable that the network does not own."""
        footprint = measure_footprint(forward, spec)
        copies = self.executor.replicas.strategy.experimental_local_results  # one for each device
        owned = {id(copy.handle) for each in self.acting_variables for copy in copies(each)}
        if strays := [each.name for each in footprint.variables if id(each.handle) not in owned]:
            raise errors.ConfigError(
                f"The network reads {strays[0]}, which is not among its weights, so it would be "
                "neither trained nor saved. Make every layer with `tf_keras`, since `import keras` "
                "gives Keras 3, and keep each as an attribute of the layer that calls it."
            )
        return footprint

    def observe(self, experience: Trajectory) -> None:
        """Takes a rollout into the moments of the inputs."""
        if self.normalizer is not None:
            self.executor.fused(self._merge, self.executor.put(experience))

    def pick_observations(self, experience: Trajectory, rows: tf.Tensor) -> NestedTensor:
        """As `[N, ...]`, for the policy alone: frames that it does not look at may be missing."""
        leaves = tf.nest.flatten(experience.observation)
        if self.normalizer is not None:
            leaves = [drop_older(x, self.normalizer.frames_read(i)) for i, x in enumerate(leaves)]
        return minibatches.pick(tf.nest.pack_sequence_as(experience.observation, leaves), rows)

    def _merge(self, experience: Trajectory) -> None:
        assert self.normalizer is not None
        rows = self.executor.call(minibatches.flat_rows, experience.step_type)
        self.executor.call(self.normalizer.merge, self.executor.sum(self._sums, rows, experience))

    def _sums(self, rows: tf.Tensor, experience: Trajectory) -> dict[str, Any]:
        assert self.normalizer is not None
        seen, _ = self._split(self.pick_observations(experience, rows))
        return self.normalizer.sums(seen, rows >= 0)


class ChoiceModel(Model):
    """For one choice among several. `make_network` gets the input's spec and their number."""

    def __init__(
        self,
        settings: AgentSettings,
        time_step_spec: TimeStep,
        action_spec: NestedSpec,
        make_network: Callable[[NestedSpec, int], Any],
    ) -> None:
        self.actions = inputs.single_choice(settings.owner, tensor_spec.from_spec(action_spec))
        count = self.actions.num_parameters
        super().__init__(
            settings, time_step_spec, lambda x: make_network(input_spec(x, settings.pixels), count)
        )
        inputs.check_mask(self.time_step_spec.observation, self.actions)

    def make_policies(
        self, choose: Callable[..., Any], scheduled: Sequence[tf.Variable], info_spec: Any = ()
    ) -> None:
        """From `choose(mode, observation, seed)`, which reads `scheduled` only to collect."""
        self.policies = {}
        for mode in ("greedy", "collect", "sample", "warm_up"):
            self.policies[mode] = ChoicePolicy(
                self.time_step_spec,
                self.actions,
                functools.partial(choose, mode),
                [*self.acting_variables, *(scheduled if mode == "collect" else ())],
                mode != "greedy",
                self.executor.replicas.worker_index,
                info_spec if mode in ("collect", "warm_up") else (),
            )

    def choices(self, actions: tf.Tensor) -> tf.Tensor:
        """From `[N, T]` actions of the spec to their numbers, from 0."""
        flat = tf.reshape(tf.cast(actions, tf.int32), tf.shape(actions)[:2])
        return flat - int(self.actions.low[0])
