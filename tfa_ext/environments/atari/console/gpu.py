"""Steps a batch of consoles with CUDA, from the same source as on the CPU."""

import functools
import importlib
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tfa_ext import console, errors
from tfa_ext.environments.atari.console import compiling, episodes, observations, records
from tfa_ext.environments.atari.console.observations import BLENDED_LENGTH
from tfa_ext.environments.atari.console.records import HEIGHT, WIDTH

_USE_CPU = "Use the CPU's backend instead."
try:
    importlib.import_module("numba_cuda")  # or `numba.cuda` would be an older one of Numba's own
    cuda, extending, types = (
        importlib.import_module(f"numba.cuda{name}") for name in ("", ".extending", ".types")
    )
    _IS_SIMULATED = bool(cuda.config.ENABLE_CUDASIM)
except (ImportError, AttributeError) as error:
    raise errors.ConfigError(
        f"The Atari console cannot load numba-cuda ({error}). Run: pip install 'tfa-ext[cuda]'"
    ) from error

PROBE_SECS, STEP_SECS = 30.0, 120.0  # deadlines for the driver's first answer, and for one step
_POLL_SECS = 1e-4
_BLOCK_THREADS, _WARP_THREADS = 64, 32
_RESIDENT_THREADS = 2**16  # about as many as a large GPU runs at once


def _register() -> None:
    """Lets CUDA call the marked functions. With all of them inlined, it compiles for a minute."""

    @extending.intrinsic
    def stay_apart(typing: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            builder.function.attributes.add("noinline")

        return types.void(), generate

    def keep_apart(function: Callable[..., Any]) -> None:
        inner = cuda.jit(device=True)(function)

        def outer(*args: Any) -> Any:
            stay_apart()
            return inner(*args)

        extending.overload(function, strict=False)(lambda *args: outer)

    for function, is_apart in compiling.MARKED.items():
        (keep_apart if is_apart else extending.register_jitable)(function)


if not _IS_SIMULATED:
    _register()


@cuda.jit
def advance(
    machines: Any, televisions: Any, games: Any, actions: Any, spread: int, results: Any
) -> None:
    """One thread in `spread` has a row, since those of a warp wait for each other's branches."""
    row = cuda.grid(1) // max(spread, 1)
    if spread and cuda.grid(1) == row * spread and row < len(actions):
        m, tv = machines[row, 0], televisions[row, 0]
        episodes.advance(m, tv, games[0, 0], actions[row], results[row])


@cuda.jit
def pool(machines: Any, televisions: Any, games: Any, pooled: Any) -> None:
    """A thread for each line of each row."""
    row, y = cuda.grid(1) // HEIGHT, cuda.grid(1) % HEIGHT
    if row < len(pooled):
        m, tv = machines[row, 0], televisions[row, 0]
        observations.pool(m, tv, games[0, 0], pooled[row], y, y + 1)


@cuda.jit
def shrink(games: Any, pooled: Any, out: Any) -> None:
    """A thread for each line of each observation."""
    blended, sums = cuda.local.array(BLENDED_LENGTH, np.uint16), cuda.local.array(WIDTH, np.uint32)
    row, y = cuda.grid(1) // out.shape[1], cuda.grid(1) % out.shape[1]
    if row < len(out):
        for channel in range(out.shape[3]):
            line = out[row, y, :, channel]
            observations.shrink(games[0, 0], pooled[row, channel], y, blended, sums, line)


@cuda.jit
def exchange(memory: Any, rows: Any, first: int, values: Any, writes: bool) -> None:
    """Copies `values` to or from the words of these rows that begin at `first`."""
    for index in range(cuda.grid(1), len(rows) * values.shape[1], cuda.gridsize(1)):
        at, word = index // values.shape[1], index % values.shape[1]
        if writes:
            memory[rows[at], first + word] = values[at % len(values), word]
        else:
            values[at, word] = memory[rows[at], first + word]


def _launch(kernel: Any, num_threads: int, *args: Any) -> None:
    kernel[max(1, -(-num_threads // _BLOCK_THREADS)), _BLOCK_THREADS](*args)


def _within(secs: float, work: Callable[[], Any]) -> Any:
    """Returns what `work` returns or raises what it raises, unless a driver never answers."""
    outcome: list[Any] = []

    def attempt() -> None:
        try:
            outcome.append(work())
        except Exception as error:  # raised again below
            outcome.append(error)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(secs)
    if not outcome:
        raise TimeoutError(f"its driver gave no answer in {secs:g} s")
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def _describe_gpu() -> str:
    device = cuda.current_context().device
    name = getattr(device, "name", "Numba's simulator")
    return name.decode() if isinstance(name, bytes) else name


@functools.cache
def find_gpu() -> str:
    """Returns the GPU's name, or refuses."""
    try:
        _within(PROBE_SECS, lambda: len(cuda.gpus))
        return _describe_gpu()
    except Exception as error:
        reason = " ".join(str(error).split())
        message = f"The Atari console found no GPU that works: {reason}. {_USE_CPU}"
        raise errors.ConfigError(message) from error


class Engine:
    """The memory of a batch, on the GPU. It has the methods of `cpu.Engine`."""

    def __init__(self, game: np.ndarray, count: int, channels: int) -> None:
        self._name, self._count = find_gpu(), count
        if not (_IS_SIMULATED or advance.overloads):
            console.warn(f"Compiling the Atari console for {self._name}, in under a minute.")
        try:
            self._allocate(game, channels)
            # With no rows, so that a GPU which cannot load the kernel is named now.
            _launch(advance, 1, *self._consoles, cuda.device_array(1, np.int64), 0, self._results)
            self._wait()
        except Exception as error:
            raise errors.ConfigError(
                f"{self._name} cannot run {count} Atari consoles: {error}. {_USE_CPU}"
            ) from error

    def _allocate(self, game: np.ndarray, channels: int) -> None:
        sizes = records.MACHINE.itemsize, records.TELEVISION.itemsize, channels * HEIGHT * WIDTH
        self._parts = [cuda.device_array((self._count, size // 8), np.int64) for size in sizes]
        for part in range(len(sizes)):
            zeros = np.zeros(sizes[part] // 8, np.int64)
            self.write(part, np.arange(self._count), slice(None), zeros)
        machines, televisions, pooled = self._parts
        self._consoles = (
            machines.view(records.MACHINE),
            televisions.view(records.TELEVISION),
            cuda.to_device(game.view(np.int64)[None]).view(records.GAME),
        )
        self._pooled = pooled.view(np.uint8).reshape(self._count, channels, HEIGHT, WIDTH)
        self._results = cuda.device_array((self._count, episodes.NUM_RESULTS), np.int64)

    def new_frames(self, shape: tuple[int, ...]) -> Any:
        return cuda.device_array(shape, np.uint8)

    def as_frames(self, out: Any) -> Any:
        """Takes Numba's arrays, and any with `__cuda_array_interface__`, such as PyTorch's."""
        if hasattr(out, "copy_to_host"):
            return out
        return cuda.as_cuda_array(out) if hasattr(out, "__cuda_array_interface__") else None

    def start(self, actions: np.ndarray, out: Any, helps: bool) -> None:
        spread = min(max(_RESIDENT_THREADS // self._count, 1), _WARP_THREADS)
        on_device = cuda.to_device(actions)
        _launch(advance, self._count * spread, *self._consoles, on_device, spread, self._results)
        _launch(pool, self._count * HEIGHT, *self._consoles, self._pooled)
        _launch(shrink, self._count * out.shape[1], self._consoles[-1], self._pooled, out)

    def finish(self) -> np.ndarray:
        self._wait()
        return self._results.copy_to_host()

    def read(self, part: int, rows: np.ndarray, words: slice) -> np.ndarray:
        first, end, _ = words.indices(self._parts[part].shape[1])
        values = cuda.device_array((len(rows), end - first), np.int64)
        self._exchange(part, rows, first, values, writes=False)
        return values.copy_to_host()

    def write(self, part: int, rows: np.ndarray, words: slice, values: np.ndarray) -> None:
        on_device = cuda.to_device(np.ascontiguousarray(np.atleast_2d(values)))
        self._exchange(part, rows, words.start or 0, on_device, writes=True)

    def close(self) -> None:
        """The GPU's memory is freed with this object."""

    def _exchange(self, part: int, rows: np.ndarray, first: int, values: Any, writes: bool) -> None:
        threads = min(len(rows) * _BLOCK_THREADS, _RESIDENT_THREADS)
        _launch(exchange, threads, self._parts[part], cuda.to_device(rows), first, values, writes)
        self._wait()

    def _wait(self) -> None:
        """Polls, since a blocking call could neither time out nor be interrupted."""
        if _IS_SIMULATED:  # its launches return when they are done
            return
        done, deadline = cuda.event(), time.monotonic() + STEP_SECS
        done.record()
        while not done.query():
            if time.monotonic() > deadline:
                raise errors.TrainingError(
                    f"{self._name} did not finish a step of the Atari console in {STEP_SECS:g} s. "
                    + _USE_CPU
                )
            time.sleep(_POLL_SECS)
