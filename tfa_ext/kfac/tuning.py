"""The numbers that size a step, and their defaults, which depend on the scaling and the use."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import tensorflow as tf

from tfa_ext import errors
from tfa_ext.keywords import Count, Keywords, Positive

_NARROW, _RATE_WHEN_NARROW = 64, 0.01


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
    nesterov: bool = False  # it goes with the use, and is no setting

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
    def keywords(self) -> dict[str, Any]:
        """As `Kfac` takes them."""
        return {name: value for name, value in vars(self).items() if name != "nesterov"}

    def completed(self, preferred: "Tuning", variables: Sequence[tf.Variable]) -> "Tuning":
        """With the rest from `preferred`, unless another scaling than its own is asked for."""
        has_trust_region = self.damping or self.kl_clip
        scaling = self.scaling or ("natural" if has_trust_region else preferred.scaling)
        if scaling != preferred.scaling:
            preferred = NATURAL if scaling == "natural" else ADAM
        given = {name: value for name, value in self.keywords.items() if value is not None}
        given.setdefault("learning_rate", preferred.learning_rate or _rate_for(variables))
        return dataclasses.replace(preferred, **given)


def _rate_for(variables: Sequence[tf.Variable]) -> float:
    """Adam's steps of one size change a wider layer's output more. A width is the shorter side."""
    sides = [(x.shape[:-1].num_elements(), x.shape[-1]) for x in variables if x.shape.rank > 1]
    width = max([_NARROW, *map(min, sides)])
    return _RATE_WHEN_NARROW * (_NARROW / width) ** 0.5


NATURAL = Tuning(
    scaling="natural",
    learning_rate=0.25,
    damping=0.01,
    kl_clip=0.001,
    momentum=0.9,
    factor_decay=0.99,
    inverse_period=10,
)
ADAM = Tuning(scaling="adam", momentum=0.9, nesterov=True, factor_decay=0.8, inverse_period=20)
FOR_PPO = dataclasses.replace(ADAM, learning_rate=1e-3, nesterov=False)
FOR_ACKTR = Tuning(
    scaling="natural",
    learning_rate=1.0,
    damping=0.01,
    kl_clip=0.06,
    momentum=0.3,
    factor_decay=0.8,  # small networks change their features quickly
    inverse_period=2,
)
