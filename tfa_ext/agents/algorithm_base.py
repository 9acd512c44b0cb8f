"""What the `Algorithm`s of our agents have in common."""

from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.agents.agent import Agent
from tfa_ext.agents.algorithm import Chunking, MemoryItem, RolloutShape
from tfa_ext.learning.cloning import Cloner
from tfa_ext.policies.policy import Mode, Policy
from tfa_ext.replay.buffer import ReplayBuffer
from tfa_ext.state import State, size_in_bytes

MIB = 2**20
# These allowances come from measured runs. benchmarks/memory_plan.py checks them.
_XLA_BYTES_PER_VARIABLE = 19 * MIB  # compiling a whole update takes a few kernels for each
_XLA_IMAGE_BYTES = 130 * MIB  # and more where it stacks, pools and standardises frames
_XLA_STEP_BYTES = 110 * MIB  # compiling only the steps of first-order optimisers
_GRADIENT_COPIES = 5  # a chunk's gradient, the running sum, and the optimiser's temporaries
_ACTIVATION_FACTOR = 0.85  # fused ops and reused buffers save more than the backward pass adds


class AlgorithmBase:
    replay: ReplayBuffer | None = None

    def __init__(self, agent: Agent) -> None:
        self.agent, self.executor, self.bonus = agent, agent.executor, agent.explorer
        parts = (agent.bonus, agent.model.settings.pixels)
        self.warm_up_steps = max(part.warm_up_steps if part else 0 for part in parts)
        self.chunk_setting = f"{agent.name}.chunk_size"
        self._gradient_bytes = _GRADIENT_COPIES * size_in_bytes(agent.learned_variables)

    def policy(self, mode: Mode) -> Policy:
        return self.agent.model.policies[mode]

    def allocate(self, shape: RolloutShape, chunking: Chunking) -> None:
        self.agent.check_rollout_shape(*shape)
        self.executor.placement = self.executor.placement.within(*chunking)

    def warm_up(self, rollout: Trajectory) -> None:
        self.agent.model.observe(rollout)
        if self.bonus:
            self.bonus.bonus.warm_up(rollout)

    def cloner(self, seed: int) -> Cloner:
        return Cloner(self.agent.model, seed)

    def state_variables(self) -> State:
        return self.agent.state_variables()

    def describe(self) -> str:
        bonus = f" with {self.bonus.name}{self.bonus.bonus.variant}" if self.bonus else ""
        return f"{type(self.agent).__name__}{bonus}: {self.agent.num_weights:,} weights"

    def _activations(self, samples: int) -> MemoryItem:
        size = int(samples * self.agent.bytes_per_sample * _ACTIVATION_FACTOR)
        return MemoryItem("activations", size, self.chunk_setting, True)

    def _weights(self, listed_elsewhere: int = 0) -> MemoryItem:
        listed_elsewhere += self.bonus.own_bytes if self.bonus else 0
        weights = size_in_bytes(self.state_variables().values()) - listed_elsewhere
        size = self.executor.replicas.num_local * (weights + self._gradient_bytes)
        return MemoryItem("weights and optimiser", size, None, True)

    def _compiler_bytes(self, has_room: bool) -> int:
        agent = self.agent
        if self.executor.placement.compiles_networks:
            size = _XLA_IMAGE_BYTES * agent.model.has_image
            return size + _XLA_BYTES_PER_VARIABLE * len(agent.learned_variables)
        optimizers = (*agent.optimizers, *(self.bonus.optimizers if self.bonus else ()))
        return _XLA_STEP_BYTES * (has_room and any(each.suits_xla for each in optimizers))
