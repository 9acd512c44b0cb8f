"""The `Algorithm` of the agents that learn from each rollout once and keep none."""

from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.agents.agent import Agent
from tfa_ext.agents.algorithm import Chunking, MemoryItem, RolloutShape
from tfa_ext.agents.algorithm_base import MIB, AlgorithmBase
from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.state import size_in_bytes

# These allowances come from measured runs. benchmarks/memory_plan.py checks them.
_RECURRENT_BYTES = 64 * MIB  # compiling the loop over time and its gradient
_XLA_KFAC_BYTES = 24 * MIB  # for each variable: compiling its factors and its rotations
_BYTES_PER_ROW = 512  # advantages, returns, shuffles and their temporaries


class OnPolicy(AlgorithmBase):
    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self._kfacs = [each for each in agent.optimizers if isinstance(each, Kfac)]

    def memory(self, shape: RolloutShape, chunking: Chunking) -> list[MemoryItem]:
        agent, devices = self.agent, self.executor.replicas.num_local
        rows, is_recurrent = shape.num_envs * (shape.length + 1), bool(agent.network.state_spec)
        # A recurrent policy takes whole sequences, and collection takes every environment at once.
        chunk = min(max(chunking.size, shape.length if is_recurrent else 1), rows)
        activations = self._activations(max(chunk * devices, shape.num_envs))
        factors = sum(kfac.state_bytes for kfac in self._kfacs)
        imitator = agent.imitator
        clips = size_in_bytes(imitator.clips.state_variables().values()) if imitator else 0
        loops = is_recurrent * (1 + 2 * len(self._kfacs))  # also for the factors, and for the KL
        compiler = self._compiler_bytes(chunking.has_room) + _RECURRENT_BYTES * loops
        adams = [kfac for kfac in self._kfacs if kfac.suits_xla]
        compiler += sum(_XLA_KFAC_BYTES * len(kfac.trained_variables) for kfac in adams)
        items = [
            MemoryItem("runtime", compiler),
            MemoryItem("rollout", rows * _BYTES_PER_ROW),
            activations,
            self._weights(listed_elsewhere=factors + clips),
        ]
        if self._kfacs:
            # A workspace counts gradients too, and each comes after the last has been freed.
            fewer = chunk if is_recurrent else min(chunk, agent.fisher_samples or chunk)
            sizes = [
                x.workspace_bytes(chunk if x.scaling == "adam" else fewer) for x in self._kfacs
            ]
            extra = max(0, max(sizes) - activations.bytes - self._gradient_bytes)
            items.append(MemoryItem("K-FAC factors", factors + extra, None, True))
        if self.bonus:
            items.append(MemoryItem("bonus", self.bonus.host_bytes(*shape), f"{agent.name}.bonus"))
        if imitator:
            size = clips + imitator.working_bytes(shape.num_envs)
            items.append(MemoryItem("self-imitation", size, imitator.setting))
        return items

    def learn(self, rollout: Trajectory, progress: float, annealing: float) -> dict[str, float]:
        scheduled = self.agent.follow_budget(progress, annealing)
        return self.agent.conclude(scheduled | self.agent.update(rollout))

    def describe(self) -> str:
        own = [self.agent.optimizer.describe()] if self.agent.optimizer in self._kfacs else []
        return "\n".join([super().describe(), *own])
