"""The public names that need TensorFlow. Importing this registers every gin configurable."""

import tfa_ext.compat  # noqa: F401
from tfa_ext.agents.acktr import AcktrAgent
from tfa_ext.agents.dqn import DqnAgent
from tfa_ext.agents.efficientzero import EfficientZeroAgent
from tfa_ext.agents.rnd_ppo import RndPpoAgent
from tfa_ext.agents.rnd_ppo_clip import RndPpoClipAgent
from tfa_ext.environments.atari.protocol import AtariProtocol
from tfa_ext.environments.loading import load_environment
from tfa_ext.environments.spaces.preprocessing import Preprocessing
from tfa_ext.exploration.bonus import Bonus
from tfa_ext.exploration.count_bonuses import FactoredCountBonus, FirstVisitBonus
from tfa_ext.exploration.rnd_bonus import NovelDBonus, RndBonus
from tfa_ext.exploration.sum import BonusSum
from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.learning.imitation import SelfImitation
from tfa_ext.networks.actor_critic import ActorCriticNetwork
from tfa_ext.networks.pair import NetworkPair
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.replay.buffer import ReplayBuffer
from tfa_ext.training.from_specs import make_agent
from tfa_ext.training.load import load
from tfa_ext.training.play import evaluate
from tfa_ext.training.search_run import search
from tfa_ext.training.train_eval import RunResult, train_eval

__all__ = [
    "AcktrAgent",
    "ActorCriticNetwork",
    "AtariProtocol",
    "Bonus",
    "BonusSum",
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
    "evaluate",
    "load",
    "load_environment",
    "make_agent",
    "search",
    "train_eval",
]
