"""Makes the optimiser that an agent's setting names, or one for a part of its weights."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from tfa_ext import errors
from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.kfac.tuning import FOR_PPO, Tuning


def names_kfac(given: Any) -> bool:
    """Whether it is a `Kfac`, or a function of the network that makes one."""
    return isinstance(given, Kfac) or callable(given)


def kfac_from(given: Any, network: tf_keras.layers.Layer, setting: str, preferred: Tuning) -> Kfac:
    kfac = given(network) if callable(given) else given
    if not isinstance(kfac, Kfac):
        wanted = "@Kfac, or a Keras 2 optimiser such as @tfa_ext.Adam() or @tfa_ext.RMSprop()"
        raise errors.refuse(setting, kfac, wanted)
    if set(map(id, kfac.trained_variables)) != set(map(id, network.trainable_weights)):
        raise errors.refuse(setting, kfac, "a Kfac of the agent's own network")
    if kfac.has_keras_options:
        raise errors.refuse(setting, kfac, "a Kfac without weight decay, clipping or an average")
    kfac.settle(preferred)
    if kfac.scaling != preferred.scaling:
        raise errors.ConfigError(
            f"{setting} needs Kfac.scaling = {preferred.scaling!r}, and this Kfac has "
            f"{kfac.scaling!r}. Only 'natural' has a kl_clip or a damping.",
            setting,
            *(f"Kfac.{name}" for name in ("scaling", "kl_clip", "damping")),
        )
    return kfac


def kfac_for_part(
    model: tf_keras.layers.Layer, rate: float, variables: Sequence[tf.Variable]
) -> Kfac:
    """Tuned as for PPO. Gin's `Kfac` settings that size a step are for the agent's own."""
    tuning: dict[str, Any] = FOR_PPO.keywords | {"learning_rate": rate}
    kfac = Kfac(model, variables=variables, **tuning)
    kfac.settle(FOR_PPO)
    return kfac
