"""The `Algorithm` of the agents that learn from each rollout once and keep none."""

from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.agents.agent import Agent
from tfa_ext.agents.algorithm import Chunking, MemoryItem, RolloutShape
from tfa_ext.agents.algorithm_base import MIB, AlgorithmBase
from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.state import size_in_bytes

# These allowances come from measured runs. benchmarks/memory_plan.py checks them.
_RECURRENT_BYTES = 64 * MIB  # compiling the loop over time and its gradient
_BYTES_PER_ROW = 256  # advantages, returns, shuffles and their temporaries


class OnPolicy(AlgorithmBase):
    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self._kfac = agent.optimizer if isinstance(agent.optimizer, Kfac) else None

    def memory(self, shape: RolloutShape, chunking: Chunking) -> list[MemoryItem]:
        agent, devices = self.agent, self.executor.replicas.num_local
        rows, is_recurrent = shape.num_envs * (shape.length + 1), bool(agent.network.state_spec)
        # A recurrent policy takes whole sequences, and collection takes every environment at once.
        chunk = min(max(chunking.size, shape.length if is_recurrent else 1), rows)
        activations = self._activations(max(chunk * devices, shape.num_envs))
        factors = self._kfac.state_bytes if self._kfac else 0
        imitator = agent.imitator
        clips = size_in_bytes(imitator.clips.state_variables().values()) if imitator else 0
        loops = is_recurrent * (3 if self._kfac else 1)  # also for the factors, and for the KL
        compiler = self._compiler_bytes(chunking.allows_xla) + _RECURRENT_BYTES * loops
        items = [
            MemoryItem("runtime", compiler),
            MemoryItem("rollout", rows * _BYTES_PER_ROW),
            activations,
            self._weights(listed_elsewhere=factors + clips),
        ]
        if self._kfac:
            # Its workspace counts gradients too, and comes after the main pass has freed its own.
            samples = chunk if is_recurrent else min(chunk, agent.fisher_samples or chunk)
            freed = activations.bytes + self._gradient_bytes
            extra = max(0, self._kfac.workspace_bytes(samples) - freed)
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
        text = super().describe()
        return f"{text}\n{self._kfac.describe()}" if self._kfac else text
