"""All that a run sees of an agent."""

from typing import NamedTuple, Protocol

from tf_agents.agents.tf_agent import TFAgent
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.compute.executor import Executor
from tfa_ext.exploration.runner import BonusRunner
from tfa_ext.learning.cloning import Cloner
from tfa_ext.policies.policy import Mode, Policy
from tfa_ext.replay.buffer import ReplayBuffer
from tfa_ext.state import State


class RolloutShape(NamedTuple):
    """Of one worker's rollouts."""

    num_envs: int
    length: int


class Chunking(NamedTuple):
    """What a run trades for memory. Neither changes a result by more than rounding."""

    size: int  # samples that are floats at once
    has_room: bool  # for XLA where it saves only a few percent of the time


class MemoryItem(NamedTuple):
    """A line of the memory plan. Items of one name are added up."""

    name: str
    bytes: int
    setting: str | None = None  # the gin name that decides most of it
    on_device: bool = False  # in a GPU's memory, if there is one
    units: int = 0  # the value of `setting`, if the item is in proportion to it


class Algorithm(Protocol):
    """An agent together with whatever it keeps between rollouts."""

    agent: TFAgent
    executor: Executor  # its chunk size is the one wished for, until `allocate`
    bonus: BonusRunner | None
    replay: ReplayBuffer | None  # the run allocates it, and keeps it on disk
    warm_up_steps: int
    chunk_setting: str | None  # the gin name under which a run saves the chunk size that it took

    def policy(self, mode: Mode) -> Policy:
        """'sample' is for evaluation and export, and draws no random number that training does."""

    def memory(self, shape: RolloutShape, chunking: Chunking) -> list[MemoryItem]:
        """What learning takes, beside the rollout itself. It changes nothing."""

    def allocate(self, shape: RolloutShape, chunking: Chunking) -> None:
        """Settles on a shape that the plan fits. Raises `ConfigError` if it cannot learn so."""

    def warm_up(self, rollout: Trajectory) -> None:
        """Takes in a `[B, T + 1]` rollout of the warm-up policy, which the next one overwrites."""

    def learn(self, rollout: Trajectory, progress: float, annealing: float) -> dict[str, float]:
        """Learns from a rollout of the collect policy.

        `progress` rises from 0 to 1 over the budget. `annealing` is the factor on an annealed rate.
        """

    def cloner(self, seed: int) -> Cloner:
        """For a run with saved states. Raises `ConfigError` if it cannot learn a route."""

    def state_variables(self) -> State:
        """Everything needed to go on, by the names that checkpoints use."""

    def describe(self) -> str:
        """Says what is trained."""
