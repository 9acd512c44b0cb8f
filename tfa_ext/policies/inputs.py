"""From an observation to a network's input, and to the actions that it allows."""

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf
from tf_agents.typing.types import NestedTensor, NestedTensorSpec

from tfa_ext import errors, specs
from tfa_ext.errors import ConfigError
from tfa_ext.networks import distributions
from tfa_ext.normalization.observations import ObservationNormalizer

Splitter: TypeAlias = Callable[[Any], tuple[Any, Any]]
"""From an observation, or its spec, to what the network sees and the mask of allowed actions."""


def network_inputs(
    observation: NestedTensor, normalizer: ObservationNormalizer | None, spec: NestedTensorSpec
) -> NestedTensor:
    inputs = normalizer(observation) if normalizer else observation
    leaves = zip(tf.nest.flatten(inputs), tf.nest.flatten(spec), strict=True)
    return tf.nest.pack_sequence_as(spec, [tf.cast(x, leaf.dtype) for x, leaf in leaves])


def mask_of(observation: NestedTensor) -> tf.Tensor | None:
    return observation.get(specs.ACTION_MASK) if isinstance(observation, dict) else None


def with_mask(observation: NestedTensor) -> tuple[NestedTensor, tf.Tensor | None]:
    """The default `Splitter`."""
    return observation, mask_of(observation)


def checked_splitter(splitter: Splitter | None, observation_spec: NestedTensorSpec) -> Splitter:
    if splitter is None:
        return with_mask
    setting = "observation_and_action_constraint_splitter"
    wanted = "a function that picks (the network's input, the mask) from an observation or its spec"
    try:
        _, mask = splitter(observation_spec)
    except (TypeError, ValueError, KeyError) as error:
        raise errors.refuse(setting, splitter, wanted) from error
    if not hasattr(mask, "shape"):
        raise errors.refuse(setting, splitter, wanted)
    return splitter


def apply_mask(
    parameters: tf.Tensor, observation: NestedTensor, split: Splitter = with_mask
) -> tf.Tensor:
    _, mask = split(observation)
    return parameters if mask is None else distributions.Categoricals.forbid(parameters, mask)


def check_mask(
    observation_spec: NestedTensorSpec,
    actions: distributions.ActionDistribution,
    split: Splitter = with_mask,
) -> None:
    _, mask = split(observation_spec)
    if mask is None:
        return
    name, fix = f"'{specs.ACTION_MASK}'", "Rename that field."
    if split is not with_mask:
        name, fix = "The splitter's mask", "Remove observation_and_action_constraint_splitter."
    if not actions.num_choices:
        raise ConfigError(f"{name} needs discrete actions. {fix}")
    if mask.shape != [actions.num_choices]:
        raise ConfigError(
            f"{name} has shape {mask.shape}. Make it a flat vector with one entry "
            f"for each of the {actions.num_choices} choices."
        )


def single_choice(agent: str, action_spec: NestedTensorSpec) -> distributions.Categoricals:
    """Refuses any action but one choice among several."""
    actions = distributions.distribution_for(action_spec)
    if isinstance(actions, distributions.Composite):
        raise ConfigError(
            f"{agent} makes one choice a step, and this action is a Dict or a Tuple. Train with "
            "`tfa-ext rnd` or `tfa-ext acktr`, or make it one Discrete action with a wrapper.",
            "train_eval.env_name",
        )
    if not isinstance(actions, distributions.Categoricals):
        raise ConfigError(
            f"{agent} takes discrete actions, and these are continuous. Train with `tfa-ext rnd` "
            "or `tfa-ext acktr`, or make the actions discrete with a wrapper such as Gymnasium's "
            "DiscretizeAction.",
            "train_eval.env_name",
        )
    if actions.size != 1:
        raise ConfigError(
            f"{agent} makes one choice a step, and this action has {actions.size}. Train with "
            "`tfa-ext rnd` or `tfa-ext acktr`, or make them one Discrete action with a wrapper.",
            "train_eval.env_name",
        )
    return actions
