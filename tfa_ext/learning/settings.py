"""The keywords that agents share. docs/configuration.md explains each."""

import dataclasses
from typing import Any, Literal

import tensorflow as tf

from tfa_ext.exploration.bonus import Bonus
from tfa_ext.keywords import Count, Keywords, Positive, Share, Switch, Weight, Whole
from tfa_ext.learning.schedule import Points
from tfa_ext.networks.factory import NetworkLike
from tfa_ext.normalization.pixels import StandardizedPixels
from tfa_ext.policies.inputs import Splitter


@dataclasses.dataclass(kw_only=True)
class AgentSettings(Keywords):
    optimizer: Any = None
    gamma: Share = 0.99
    normalize_observations: Switch = True
    pixels: StandardizedPixels | None = None
    anneal_learning_rate: Switch = False
    chunk_size: Count | None = None
    train_step_counter: tf.Variable | None = None


@dataclasses.dataclass(kw_only=True)
class ActorCriticSettings(AgentSettings):
    use_rnns: Switch = False
    network: NetworkLike = None
    bonus: Bonus | None = None
    gae_lambda: Share = 0.95
    entropy_coefficient: Weight = 0.001
    value_coefficient: Weight = 0.5
    normalize_advantages: Switch = True
    advantage_floor: Weight = 2.0
    reward_transform: Literal["none", "sign", "scale", "bound"] = "none"
    entropy_schedule: Points = None
    bonus_schedule: Points = None
    observation_and_action_constraint_splitter: Splitter | None = None


@dataclasses.dataclass(kw_only=True)
class ReplaySettings(AgentSettings):
    bonus: Bonus | None = None
    bonus_refresh: Count = 16
    batch_size: Count = 64
    updates_per_step: Positive = 0.25
    target_period: Count = 100
    warm_up_steps: Whole = 1024
    augment: Switch = False
    reward_transform: Literal["none", "sign"] = "none"
    clip_returns: Switch = False
