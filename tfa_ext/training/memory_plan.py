"""The expected peak of resident memory, worked out before anything large is allocated."""

from collections.abc import Callable, Sequence

from tfa_ext.acting.storage import rollout_bytes
from tfa_ext.agents.algorithm import Algorithm, Chunking, MemoryItem, RolloutShape
from tfa_ext.console import format_bytes, rounded_down
from tfa_ext.environments.loading import EnvironmentInfo
from tfa_ext.errors import ConfigError
from tfa_ext.state import ArrayState, size_in_bytes
from tfa_ext.supervision.memory import limits, usage
from tfa_ext.training.hardware import Hardware
from tfa_ext.training.settings import Settings

_MIB = 2**20
# These allowances come from measured runs. benchmarks/memory_plan.py checks them.
_GRAPHS_BYTES = 130 * _MIB  # compiled graphs, and library code that is paged in on first use
_STRATEGY_BYTES = 150 * _MIB
_BYTES_PER_THREAD = 8 * _MIB
_GPU_RUNTIME_BYTES = 2048 * _MIB  # CUDA's libraries in host memory; a guess, as GPUs are untested
_COPIES_IN_TRANSIT = 2  # of one TensorFlow variable, as a checkpoint is written or read
_SMALLEST_CHUNK = 8


class MemoryPlan:
    """Itemises the peak for one worker, with the fastest `chunking` that fits.

    Raises:
        ConfigError: If none fits. It lists overrides that do.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        info: EnvironmentInfo,
        settings: Settings,
        hardware: Hardware,
        eval_info: EnvironmentInfo | None = None,
        others: Sequence[MemoryItem] = (),
    ) -> None:
        self._others = others
        self._algorithm, self._infos = algorithm, (info, eval_info or info)
        self._settings, self._hardware = settings, hardware
        replicas = algorithm.executor.replicas
        self._workers = replicas.num_workers
        # An item counts these. A NumPy array is left in, since its zeros take no memory until used.
        state = algorithm.state_variables().values()
        sizes = [size_in_bytes([each]) for each in state if not isinstance(each, ArrayState)]
        resident_state, self._in_transit = sum(sizes), _COPIES_IN_TRANSIT * max(sizes, default=0)
        # An evaluation keeps a copy of the policy's weights, and sets another aside for the best's.
        weights = size_in_bytes(algorithm.policy("greedy").variables())
        self._in_transit += 2 * weights * bool(settings.num_eval_episodes)
        self._runtime = (
            usage.tree_rss()
            + _GRAPHS_BYTES
            + _STRATEGY_BYTES * replicas.is_distributed
            + _BYTES_PER_THREAD * hardware.num_threads
            + (_GPU_RUNTIME_BYTES if hardware.has_gpu else -resident_state)
        )
        self.limit = limits.memory_limit(settings.memory_limit_gb)

        shape = (settings.num_parallel_environments, settings.rollout_length)
        wanted = algorithm.executor.placement.chunk_size
        smallest = min(wanted, _SMALLEST_CHUNK)
        size = _halve_until(wanted, smallest, lambda size: self._fits(*shape, size))
        self.chunking = Chunking(size or smallest, self._fits(*shape, wanted, has_room=True))
        self._items = self._itemize(*shape, self.chunking)
        if size is None:
            raise ConfigError(
                f"{limits.DOES_NOT_FIT}\n{self.describe()}\n{self._advice(*shape)}",
                "train_eval.num_parallel_environments",
                "train_eval.rollout_length",
                "train_eval.memory_limit_gb",
                *(item.setting for item in self._items if item.setting),
            )

    @property
    def total(self) -> int:
        return self._host_bytes(self._items)

    @property
    def items(self) -> dict[str, int]:
        return {item.name: item.bytes for item in self._items}

    def describe(self) -> str:
        lines = [
            f"Memory plan: this run needs up to {format_bytes(self.total)}. There is room for "
            f"{format_bytes(self.limit.usable)}, out of {self.limit}."
        ]
        for item in self._items:
            place = " on the GPU" if self._hardware.has_gpu and item.on_device else ""
            lines.append(f"  {item.name:<22}{format_bytes(item.bytes):>11}{place}")
        if self._hardware.gpu_free_bytes:
            lines.append(f"  The GPU has {format_bytes(self._hardware.gpu_free_bytes)} free.")
        return "\n".join(lines)

    def _itemize(self, total_envs: int, length: int, chunking: Chunking) -> list[MemoryItem]:
        shape = RolloutShape(total_envs // self._workers, length)
        counts = (shape.num_envs, min(self._settings.num_eval_environments, total_envs))
        batches = [x.resident_bytes(n) for x, n in zip(self._infos, counts, strict=True) if n]
        rollout = rollout_bytes(self._algorithm.agent.collect_data_spec, *shape)
        is_copied = self._algorithm.executor.placement.is_accelerator
        merged: dict[str, MemoryItem] = {}
        for item in (
            MemoryItem("runtime", self._runtime + self._in_transit),
            MemoryItem("environments", sum(batches)),
            MemoryItem("rollout", rollout),
            *[MemoryItem("its copy", rollout, on_device=True)] * is_copied,
            *self._algorithm.memory(shape, chunking),
            *self._others,
        ):
            earlier = merged[item.name].bytes if item.name in merged else 0
            merged[item.name] = item._replace(bytes=earlier + item.bytes)
        return list(merged.values())

    def _host_bytes(self, items: list[MemoryItem]) -> int:
        return sum(item.bytes for item in items if not (item.on_device and self._hardware.has_gpu))

    def _fits(self, envs: int, length: int, chunk: int, has_room: bool = False) -> bool:
        items = self._itemize(envs, length, Chunking(chunk, has_room))
        on_gpu = sum(item.bytes for item in items if item.on_device)
        free = self._hardware.gpu_free_bytes
        return self._host_bytes(items) <= self.limit.usable and (not free or on_gpu < 0.9 * free)

    def _advice(self, envs: int, length: int) -> str:
        def fits(envs: int, length: int) -> bool:
            # With room to spare, since the runtime measures a little differently each time.
            return self._fits(envs, length, 4 * _SMALLEST_CHUNK) and (
                self._host_bytes(self._itemize(envs, length, Chunking(_SMALLEST_CHUNK, False)))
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
        excess = self.total + 64 * _MIB - self.limit.usable
        for item in self._items:
            if item.units and item.bytes > excess:
                fitting = rounded_down(item.units * (item.bytes - excess) / item.bytes)
                options.insert(0, f"--gin_param={item.setting}={fitting}")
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
