"""The public names that need TensorFlow. Importing this registers every gin configurable."""

import tfa_ext.compat  # noqa: F401  (first, so that TensorFlow loads quietly)
from tfa_ext.agents.acktr import AcktrAgent
from tfa_ext.agents.rnd_ppo import RndPpoAgent
from tfa_ext.bonuses.base import Bonus
from tfa_ext.bonuses.factored_count import FactoredCountBonus
from tfa_ext.bonuses.first_visits import FirstVisitBonus
from tfa_ext.bonuses.noveld import NovelDBonus
from tfa_ext.bonuses.rnd import RndBonus
from tfa_ext.bonuses.sum import BonusSum
from tfa_ext.environments.atari.protocol import AtariProtocol
from tfa_ext.environments.loading import load_environment
from tfa_ext.environments.spaces.preprocessing import Preprocessing
from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.networks.actor_critic import ActorCriticNetwork
from tfa_ext.networks.pair import NetworkPair
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.training.load import load
from tfa_ext.training.train_eval import RunResult, train_eval

__all__ = [
    "AcktrAgent",
    "ActorCriticNetwork",
    "AtariProtocol",
    "Bonus",
    "BonusSum",
    "FactoredCountBonus",
    "FirstVisitBonus",
    "Kfac",
    "NetworkPair",
    "NovelDBonus",
    "Preprocessing",
    "RndBonus",
    "RndPpoAgent",
    "RunResult",
    "StandardizedPixels",
    "load",
    "load_environment",
    "train_eval",
]
