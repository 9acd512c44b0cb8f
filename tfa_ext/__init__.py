"""RND-PPO, ACKTR (K-FAC), DQN and EfficientZero for TF-Agents.

Names load on first use, so that the command line and environment workers, which import this
package too, do not pay for TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tfa_ext import _startup
from tfa_ext.errors import ConfigError, TrainingError

if TYPE_CHECKING:
    from tfa_ext._api import *  # noqa: F403

__version__ = "0.4.0"
__all__ = [  # noqa: F405
    "AcktrAgent",
    "ActorCriticNetwork",
    "AtariProtocol",
    "Bonus",
    "BonusSum",
    "ConfigError",
    "DqnAgent",
    "EfficientZeroAgent",
    "FactoredCountBonus",
    "FirstVisitBonus",
    "Kfac",
    "NetworkPair",
    "NovelDBonus",
    "Preprocessing",
    "ReplayBuffer",
    "RndBonus",
    "RndPpoAgent",
    "RndPpoClipAgent",
    "RunResult",
    "SelfImitation",
    "StandardizedPixels",
    "TrainingError",
    "evaluate",
    "load",
    "load_environment",
    "make_agent",
    "search",
    "train_eval",
]

_startup.select_backends()
_startup.register_with_gin_on_demand()


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module("tfa_ext._api"), name)
    raise AttributeError(f"module 'tfa_ext' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
