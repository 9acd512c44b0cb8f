"""The numbers that size a step, and their defaults, which depend on the scaling and the use."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from tfa_ext import errors
from tfa_ext.keywords import Count, Keywords, Positive

_STEPS = (0, 1, 3, 10, 100, 1000, 10_000)  # at which a schedule is looked at
LEAST_NATURAL_RATE = 0.05  # no model trains at such a rate under Adam's scaling


@dataclasses.dataclass(kw_only=True)
class Tuning(Keywords):
    """None leaves a setting to the defaults."""

    owner = "Kfac"
    scaling: Literal["natural", "adam"] | None = None
    learning_rate: float | Callable[[tf.Tensor], Any] | None = None
    damping: Positive | None = None
    kl_clip: Positive | None = None
    momentum: float | None = None
    factor_decay: float | None = None
    inverse_period: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.learning_rate is None or callable(self.learning_rate)):
            self.learning_rate = errors.check_float("Kfac.learning_rate", self.learning_rate)
        for name in ("momentum", "factor_decay"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, errors.check_float(f"Kfac.{name}", value, 0, 1, high_open=True))
        for name in ("damping", "kl_clip"):
            if self.scaling == "adam" and getattr(self, name) is not None:
                wanted = "None under Kfac.scaling = 'adam', whose steps the learning rate sizes"
                raise errors.refuse(f"Kfac.{name}", getattr(self, name), wanted)

    @property
    def asked_scaling(self) -> str | None:
        """The scaling that is named, or else the only one that these settings suit."""
        if self.scaling or self.damping or self.kl_clip:
            return self.scaling or "natural"
        rate = self.learning_rate
        rates = [rate(tf.constant(x, tf.int64)) for x in _STEPS] if callable(rate) else [rate or 0]
        known = [tf.get_static_value(tf.cast(each, tf.float32)) or 0 for each in rates]
        return "natural" if max(known) >= np.float32(LEAST_NATURAL_RATE) else None

    def completed(self, preferred: "Tuning") -> "Tuning":
        """With the rest from `preferred`, unless another scaling than its own is asked for."""
        scaling = self.asked_scaling or preferred.scaling
        if scaling != preferred.scaling:
            preferred = NATURAL if scaling == "natural" else ADAM
        given = {name: value for name, value in vars(self).items() if value is not None}
        return dataclasses.replace(preferred, **given)


NATURAL = Tuning(
    scaling="natural",
    learning_rate=0.25,
    damping=0.01,
    kl_clip=0.001,
    momentum=0.9,
    factor_decay=0.99,
    inverse_period=10,
)
ADAM = Tuning(scaling="adam", learning_rate=5e-3, momentum=0.9, factor_decay=0.8, inverse_period=20)
FOR_PPO = dataclasses.replace(ADAM, learning_rate=1e-3)
FOR_ACKTR = Tuning(
    scaling="natural",
    learning_rate=1.0,
    damping=0.01,
    kl_clip=0.06,
    momentum=0.3,
    factor_decay=0.8,  # small networks change their features quickly
    inverse_period=2,
)
