"""The default network of RND-PPO and ACKTR."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import gin
import tensorflow as tf
import tf_keras
from tf_agents.networks import network, utils
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import time_step
from tf_agents.typing.types import NestedSpec, NestedTensor
from tf_agents.utils import nest_utils

from tfa_ext import errors
from tfa_ext.networks import distributions, encoder, layers
from tfa_ext.networks.gru import Gru

_ACTIVATIONS = ("relu", "tanh", "elu")


@gin.configurable(denylist=["input_tensor_spec", "action_spec", "num_values"])
class ActorCriticNetwork(network.Network):
    """Maps observations to `(distribution parameters [..., P], values [..., num_values])`.

    Settings left at None follow the observation: a shared 512-unit ReLU layer above the Nature CNN
    for images, and separate actor and critic towers of two 64-unit tanh layers for the rest.

    Args:
        input_tensor_spec: The observation spec.
        action_spec: A bounded integer spec, a float spec, or a nest of those.
        num_values: Value heads: 2 with the RND bonus, else 1.
        hidden_sizes: Units in each dense layer above the encoder.
        activation: 'relu', 'tanh' or 'elu', for the dense layers. Convolutions use ReLU.
        shared: Whether the actor and the critic share one tower.
        conv_layers: `(filters, kernel, stride)` of each convolution on images. With none, images
            and grids go straight to the dense layers.
        residual_heads: Whether actor and critic each add `h + ReLU(Wh)`, as in the RND paper.
        recurrent: Whether a GRU replaces the last dense layer. It has at most 256 units.
        initial_log_std: For continuous actions, in units of half the action range.
        layer_norm: Whether the first dense layer is normalised before its activation.
        value_gain: Of the value heads' first weights. None is 1, or 0.01 with `residual_heads`.
        balance_fields: Whether each field of an observation weighs the same, whatever its size.
        encoder_fn: Makes a Keras layer from observations to `[N, F]`, in place of our encoder.
    """

    def __init__(
        self,
        input_tensor_spec: NestedSpec,
        action_spec: NestedSpec,
        num_values: int = 1,
        *,
        hidden_sizes: Sequence[int] | None = None,
        activation: Any = None,
        shared: bool | None = None,
        conv_layers: encoder.ConvLayers = encoder.NATURE_CONVOLUTIONS,
        residual_heads: bool = False,
        recurrent: bool = False,
        initial_log_std: float = 0.0,
        layer_norm: bool = False,
        value_gain: float | None = None,
        balance_fields: bool = False,
        encoder_fn: Callable[[], tf_keras.layers.Layer] | None = None,
    ) -> None:
        spec = tensor_spec.from_spec(input_tensor_spec)
        pixels = encoder.has_picture(spec)
        sizes = layers.check_sizes(
            "ActorCriticNetwork.hidden_sizes", _or(hidden_sizes, (512,) if pixels else (64, 64))
        )
        activation = _or(activation, "relu" if pixels else "tanh")
        for name in _ACTIVATIONS if callable(activation) else ():  # such as gin's @tf.nn.relu
            if inspect.unwrap(activation) is inspect.unwrap(getattr(tf.nn, name)):
                activation = name
                break
        errors.check_choice("ActorCriticNetwork.activation", activation, _ACTIVATIONS)
        shared = errors.check_bool("ActorCriticNetwork.shared", _or(shared, pixels))
        errors.check_bool("ActorCriticNetwork.residual_heads", residual_heads)
        errors.check_bool("ActorCriticNetwork.recurrent", recurrent)
        errors.check_float("ActorCriticNetwork.initial_log_std", initial_log_std, -10, 10)
        errors.check_bool("ActorCriticNetwork.layer_norm", layer_norm)
        errors.check_bool("ActorCriticNetwork.balance_fields", balance_fields)
        value_gain = _or(value_gain, 0.01 if residual_heads else 1.0)
        errors.check_float("ActorCriticNetwork.value_gain", value_gain, low_open=True)
        convolutions = layers.check_convolutions("ActorCriticNetwork.conv_layers", conv_layers)

        gru_units = min(sizes[-1], 256) if recurrent else 0
        num_towers = 1 if shared else 2
        state_spec = (tf.TensorSpec([gru_units]),) * num_towers if recurrent else ()
        super().__init__(spec, state_spec, name="actor_critic")
        self._autocast = False  # under mixed precision, the layers inside cast for themselves

        def make_encoder() -> tf_keras.layers.Layer:
            if encoder_fn is not None:
                return encoder_fn()
            return encoder.Encoder(
                encoder.without_mask(spec), convolutions, tf.nn.relu, balance_fields
            )

        dense_sizes = sizes[:-1] if recurrent else sizes
        if layer_norm and not dense_sizes:
            wanted = "two sizes or more, since the GRU takes the last and layer_norm needs another"
            raise errors.refuse("ActorCriticNetwork.hidden_sizes", hidden_sizes, wanted)
        self._towers = [
            [make_encoder(), *layers.dense_stack(dense_sizes, activation, layer_norm)]
            for _ in range(num_towers)
        ]
        self._cells = [Gru(gru_units, dtype="float32") for _ in state_spec]
        self._residuals = [
            encoder.dense(gru_units or sizes[-1], "relu", 0.1, dtype="float32")
            for _ in range(2 if residual_heads else 0)
        ]
        self._actions = distributions.distribution_for(action_spec)
        self._log_std = None
        outputs = self._actions.num_parameters - self._actions.num_deviations
        if self._actions.num_deviations:
            self._log_std = self.add_weight(
                "log_std",
                [self._actions.num_deviations],
                initializer=tf_keras.initializers.Constant(initial_log_std),
                experimental_autocast=False,
            )
        start = tf_keras.initializers.Constant(self._actions.first_outputs()[:outputs].tolist())
        self._actor_head = encoder.dense(
            outputs, gain=0.01, bias_initializer=start, dtype="float32"
        )
        self._value_head = encoder.dense(num_values, gain=value_gain, dtype="float32")

    def call(
        self,
        observation: NestedTensor,
        step_type: tf.Tensor | None = None,
        network_state: NestedTensor = (),
        training: bool = False,
    ) -> tuple[tuple[tf.Tensor, tf.Tensor], NestedTensor]:
        outer_rank = nest_utils.get_outer_rank(observation, self.input_tensor_spec)
        squash = utils.BatchSquash(outer_rank)
        flat = encoder.without_mask(tf.nest.map_structure(squash.flatten, observation))

        features, states = [], []
        for index, tower in enumerate(self._towers):
            x = flat
            for layer in tower:
                x = layer(x)
            x = tf.cast(x, tf.float32)
            if self._cells:
                starts = tf.equal(step_type, time_step.StepType.FIRST)
                x, state = self._cells[index](x, network_state[index], starts)
                states.append(state)
            features.append(x)

        actor, critic = features[0], features[-1]
        if self._residuals:
            actor, critic = actor + self._residuals[0](actor), critic + self._residuals[1](critic)
        parameters = self._actor_head(actor)
        if self._log_std is not None:
            choices = self._actions.num_choices
            means = parameters[:, choices:] if choices else parameters
            parameters = tf.concat([parameters, tf.zeros_like(means) + self._log_std], -1)
        parameters = self._actions.from_unit_scale(parameters)
        outputs = (squash.unflatten(parameters), squash.unflatten(self._value_head(critic)))
        return outputs, tuple(states)


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value
