"""What `import tfa_ext` does at once. None of it imports TensorFlow."""

import importlib
import os
import sys

from tfa_ext.configuration import gin_internals, gin_tf

_OUR_GIN_NAMES = frozenset(
    [
        "AcktrAgent",
        "ActorCriticNetwork",
        "Adam",
        "AtariProtocol",
        "BonusSum",
        "DqnAgent",
        "DqnNetwork",
        "EfficientZeroAgent",
        "FactoredCountBonus",
        "FirstVisitBonus",
        "Kfac",
        "MomentumSgd",
        "NetworkPair",
        "NovelDBonus",
        "Preprocessing",
        "RMSprop",
        "ReplayBuffer",
        "RndBonus",
        "RndPpoAgent",
        "RndPpoClipAgent",
        "SelfImitation",
        "StandardizedPixels",
        "WorldModel",
        "load_environment",
        "train_eval",
    ]
)


def select_backends() -> None:
    """Chooses Keras 2 and oneDNN, which TensorFlow reads from the environment on import."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # failures still arrive as exceptions
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow is not None and tensorflow.keras.layers.Layer.__module__.startswith("keras."):
        raise ImportError(
            "TensorFlow was loaded with Keras 3, and TF-Agents needs Keras 2. Put `import tfa_ext` "
            "before any import of tensorflow or keras, then restart Python or the notebook kernel."
        )


def register_with_gin_on_demand() -> None:
    """Makes our gin names resolve after a bare `import tfa_ext`, by loading them when asked for."""

    def load(selector: str) -> None:
        if selector.rpartition(".")[2] in _OUR_GIN_NAMES:
            importlib.import_module("tfa_ext._api")

    gin_internals.before_unknown_names(load)
    gin_tf.allow_import()
