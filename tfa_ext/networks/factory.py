"""Turns an agent's `network` argument into a built network with the right outputs."""

from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf
from tf_agents.networks.network import Network
from tf_agents.typing.types import NestedSpec

from tfa_ext import errors, specs
from tfa_ext.networks import distributions, encoder
from tfa_ext.networks.actor_critic import ActorCriticNetwork
from tfa_ext.normalization.pixels import StandardizedPixels

NetworkLike: TypeAlias = Network | Callable[[NestedSpec, NestedSpec, int], Network] | None


def make_network(
    setting: str,
    network: NetworkLike,
    observation_spec: NestedSpec,
    action_spec: NestedSpec,
    num_values: int,
    pixels: StandardizedPixels | None = None,
) -> Network:
    """`network` is a network, a callable that makes one, or None for the default."""
    is_keras = isinstance(network, Network) or hasattr(type(network), "trainable_weights")
    if network is None or (callable(network) and not is_keras):
        make = ActorCriticNetwork if network is None else network
        network = make(input_spec(observation_spec, pixels), action_spec, num_values)
    if not isinstance(network, Network):
        raise errors.ConfigError(
            f"{setting} must be a TF-Agents network, or a callable that makes one, and is a "
            f"{type(network).__name__}. To put our policy and value heads on a Keras model, set "
            "ActorCriticNetwork.encoder_fn to a function that makes it.",
            setting,
        )
    given = input_spec(observation_spec, pixels) if pixels else observation_spec
    outputs = network.create_variables(given)
    if pixels and _outline(network.input_tensor_spec) != _outline(given):
        raise errors.ConfigError(
            f"With standardised pixels, {setting} must take {given}. Give a callable that makes "
            "the network from the specs.",
            setting,
        )
    wanted = [[distributions.distribution_for(action_spec).num_parameters], [num_values]]
    if [getattr(output, "shape", None) for output in tf.nest.flatten(outputs)] != wanted:
        raise errors.ConfigError(
            f"{setting} must return (distribution parameters {wanted[0]}, values {wanted[1]}) per "
            f"observation, but returns {outputs}. Set its num_values to {num_values}, or wrap a "
            "stock actor and value network in NetworkPair.",
            setting,
        )
    return network


def _outline(spec: NestedSpec) -> list[tuple[tf.TensorShape, tf.DType]]:
    return [(leaf.shape, leaf.dtype) for leaf in tf.nest.flatten(spec)]


def input_spec(observation_spec: NestedSpec, pixels: StandardizedPixels | None) -> NestedSpec:
    """Masks, categories and unstandardised images stay as they are. The rest is float."""

    def convert(leaf: tf.TensorSpec) -> tf.TensorSpec:
        if specs.is_image(leaf):
            return pixels.reduced_spec(leaf) if pixels else leaf
        return encoder.float_spec(leaf)

    spec = tf.nest.map_structure(convert, observation_spec)
    if isinstance(spec, dict) and specs.ACTION_MASK in spec:
        spec[specs.ACTION_MASK] = observation_spec[specs.ACTION_MASK]
    return spec
