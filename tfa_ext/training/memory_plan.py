"""The expected peak of resident memory, worked out before anything large is allocated."""

from collections.abc import Callable

from tfa_ext.agents.on_policy import OnPolicyAgent
from tfa_ext.compute.first_order import FirstOrder
from tfa_ext.console import format_bytes
from tfa_ext.environments.loading import EnvironmentInfo
from tfa_ext.errors import ConfigError
from tfa_ext.kfac.optimizer import Kfac
from tfa_ext.rollout.storage import rollout_bytes
from tfa_ext.state import size_in_bytes
from tfa_ext.supervision.memory import limits, usage
from tfa_ext.training.hardware import Hardware
from tfa_ext.training.settings import Settings

_MIB = 2**20
# These allowances come from measured runs. benchmarks/memory_plan.py checks them.
_GRAPHS_BYTES = 130 * _MIB  # compiled graphs, and library code that is paged in on first use
_XLA_BYTES_PER_VARIABLE = 19 * _MIB  # compiling a whole update takes a few kernels for each
_XLA_STEP_BYTES = 110 * _MIB  # compiling only the steps of first-order optimisers
_RECURRENT_BYTES = 64 * _MIB  # compiling the loop over time and its gradient
_STRATEGY_BYTES = 150 * _MIB
_BYTES_PER_THREAD = 8 * _MIB
_GPU_RUNTIME_BYTES = 2048 * _MIB  # CUDA's libraries in host memory; a guess, as GPUs are untested
_BYTES_PER_ROW = 256  # advantages, returns, shuffles and their temporaries
_GRADIENT_COPIES = 5  # a chunk's gradient, the running sum, and the optimiser's temporaries
_ACTIVATION_FACTOR = 0.85  # fused ops and reused buffers save more than the backward pass adds
_SMALLEST_CHUNK = 8
_ON_DEVICE = ("activations", "weights and optimiser", "K-FAC factors")


class MemoryPlan:
    """Itemises the peak for one worker. `fit` must be called before the agent's first update."""

    def __init__(
        self, agent: OnPolicyAgent, info: EnvironmentInfo, settings: Settings, hardware: Hardware
    ) -> None:
        self._agent, self._info, self._settings, self._hardware = agent, info, settings, hardware
        self._workers = agent.executor.replicas.num_workers
        self._kfac = agent.optimizer if isinstance(agent.optimizer, Kfac) else None
        self._state_bytes = size_in_bytes(agent.state_variables().values())
        self._runtime = (
            usage.tree_rss()
            + _GRAPHS_BYTES
            + _XLA_BYTES_PER_VARIABLE * len(agent.learned_variables) * agent.suits_xla
            + _RECURRENT_BYTES * bool(agent.network.state_spec)
            + _STRATEGY_BYTES * agent.executor.replicas.is_distributed
            + _BYTES_PER_THREAD * hardware.num_threads
            + (_GPU_RUNTIME_BYTES if hardware.has_gpu else -self._state_bytes)
        )
        self.limit = limits.memory_limit(settings.memory_limit_gb)
        self.items: dict[str, int] = {}

    @property
    def total(self) -> int:
        return self._host_bytes(self.items)

    def fit(self) -> None:
        """Shrinks the agent's chunks until the plan fits, or refuses with overrides that do."""
        executor, settings = self._agent.executor, self._settings
        shape = (settings.num_parallel_environments, settings.rollout_length)
        wanted = executor.chunk_size
        self._afford_xla_steps(*shape, wanted)
        chunk = _halve_until(wanted, min(wanted, _SMALLEST_CHUNK), lambda c: self._fits(*shape, c))
        self.items = self._itemize(*shape, chunk or min(wanted, _SMALLEST_CHUNK))
        if chunk is None:
            raise ConfigError(
                f"The run does not fit in memory.\n{self.describe()}\n{self._advice(*shape)}",
                "train_eval.num_parallel_environments",
                "train_eval.rollout_length",
                "train_eval.memory_limit_gb",
            )
        executor.chunk_size = chunk

    def describe(self) -> str:
        lines = [
            f"Memory plan: a peak of {format_bytes(self.total)}. It may be "
            f"{format_bytes(self.limit.usable)}, of {self.limit}."
        ]
        for name, size in self.items.items():
            place = " on the GPU" if self._hardware.has_gpu and name in _ON_DEVICE else ""
            lines.append(f"  {name:<22}{format_bytes(size):>11}{place}")
        if self._hardware.gpu_free_bytes:
            lines.append(f"  The GPU has {format_bytes(self._hardware.gpu_free_bytes)} free.")
        return "\n".join(lines)

    def _afford_xla_steps(self, envs: int, length: int, chunk: int) -> None:
        """They save a few percent of the time, and so are the first thing to go without."""
        agent = self._agent
        optimizers = (agent.optimizer, agent.bonus and agent.bonus.optimizer)
        has_steps = any(isinstance(each, FirstOrder) and each.suits_xla for each in optimizers)
        if has_steps and not agent.suits_xla:
            self._runtime += _XLA_STEP_BYTES
            if not self._fits(envs, length, chunk):
                self._runtime -= _XLA_STEP_BYTES
                agent.executor.allows_xla = False

    def _itemize(self, total_envs: int, length: int, chunk: int) -> dict[str, int]:
        agent, envs = self._agent, total_envs // self._workers
        rows = envs * (length + 1)
        eval_envs = min(self._settings.num_eval_environments, total_envs)
        # A recurrent policy takes whole sequences, and collection takes every environment at once.
        chunk = min(max(chunk, length if agent.network.state_spec else 1), rows)
        samples = max(chunk * agent.executor.replicas.num_local, envs)
        features = 3 * 4 * agent.bonus.feature_size if agent.bonus else 0  # joined from chunks
        factors = self._kfac.state_bytes if self._kfac else 0
        activations = int(samples * agent.bytes_per_sample * _ACTIVATION_FACTOR)
        gradients = _GRADIENT_COPIES * size_in_bytes(agent.learned_variables)
        items = {
            "runtime": self._runtime,
            "environments": sum(self._info.resident_bytes(n) for n in (envs, eval_envs) if n),
            "rollout": rollout_bytes(agent.collect_data_spec, envs, length)
            + rows * (_BYTES_PER_ROW + features),
            "activations": activations,
            "weights and optimiser": agent.executor.replicas.num_local
            * (self._state_bytes - factors + gradients),
        }
        if self._kfac:
            # Its workspace counts gradients too, and comes after the main pass has freed its own.
            workspace = self._kfac.workspace_bytes(min(chunk, agent.fisher_samples or chunk))
            items["K-FAC factors"] = factors + max(0, workspace - activations - gradients)
        return items

    def _host_bytes(self, items: dict[str, int]) -> int:
        on_gpu = _ON_DEVICE if self._hardware.has_gpu else ()
        return sum(size for name, size in items.items() if name not in on_gpu)

    def _fits(self, envs: int, length: int, chunk: int) -> bool:
        items = self._itemize(envs, length, chunk)
        on_gpu = sum(items.get(name, 0) for name in _ON_DEVICE)
        free = self._hardware.gpu_free_bytes
        return self._host_bytes(items) <= self.limit.usable and (not free or on_gpu < 0.9 * free)

    def _advice(self, envs: int, length: int) -> str:
        def fits(envs: int, length: int) -> bool:
            # With room to spare, since the runtime measures a little differently each time.
            return self._fits(envs, length, 4 * _SMALLEST_CHUNK) and (
                self._host_bytes(self._itemize(envs, length, _SMALLEST_CHUNK))
                < self.limit.usable - 32 * _MIB
            )

        share, shortest = envs // self._workers, min(length, 8)
        fewer = _halve_until(share, 1, lambda n: fits(n * self._workers, length))
        shorter = _halve_until(length, shortest, lambda n: fits(envs, n))
        both = _halve_until(share, 1, lambda n: fits(n * self._workers, shortest))
        flag, binding = "--num_parallel_environments={}", "--gin_param=train_eval.rollout_length={}"
        options = [flag.format(fewer * self._workers)] if fewer else []
        options += [binding.format(shorter)] if shorter else []
        if not options and both:
            options = [f"{flag.format(both * self._workers)} {binding.format(shortest)}"]
        if options:
            return "Each of these fits:\n" + "\n".join(f"  {option}" for option in options)
        needed = self.total * 1.06 + limits.MIN_MARGIN_BYTES
        return (
            "No smaller rollout fits either. Free some memory, or raise the limit: "
            f"--gin_param=train_eval.memory_limit_gb={needed / 2**30 + 0.1:.1f}"
        )


def _halve_until(start: int, smallest: int, fits: Callable[[int], bool]) -> int | None:
    value = start
    while not fits(value):
        if value <= smallest:
            return None
        value = max(smallest, value // 2)
    return value
