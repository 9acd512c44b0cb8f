"""From an observation to a network's input, and to the actions that it allows."""

import tensorflow as tf
from tf_agents.typing.types import NestedTensor, NestedTensorSpec

from tfa_ext import specs
from tfa_ext.errors import ConfigError
from tfa_ext.networks import distributions
from tfa_ext.normalization.observations import ObservationNormalizer


def network_inputs(
    observation: NestedTensor, normalizer: ObservationNormalizer | None, spec: NestedTensorSpec
) -> NestedTensor:
    inputs = normalizer(observation) if normalizer else observation
    leaves = zip(tf.nest.flatten(inputs), tf.nest.flatten(spec), strict=True)
    return tf.nest.pack_sequence_as(spec, [tf.cast(x, leaf.dtype) for x, leaf in leaves])


def mask_of(observation: NestedTensor) -> tf.Tensor | None:
    return observation.get(specs.ACTION_MASK) if isinstance(observation, dict) else None


def apply_mask(parameters: tf.Tensor, observation: NestedTensor) -> tf.Tensor:
    mask = mask_of(observation)
    return parameters if mask is None else distributions.Categoricals.forbid(parameters, mask)


def check_mask(
    observation_spec: NestedTensorSpec, actions: distributions.ActionDistribution
) -> None:
    mask = mask_of(observation_spec)
    if mask is None:
        return
    if not actions.num_choices:
        raise ConfigError(f"'{specs.ACTION_MASK}' needs discrete actions. Rename that field.")
    if mask.shape != [actions.num_choices]:
        raise ConfigError(
            f"'{specs.ACTION_MASK}' has shape {mask.shape}. Make it a flat vector with one entry "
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
