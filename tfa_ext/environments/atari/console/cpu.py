"""Steps a batch of consoles on threads that do not hold the GIL."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

import filelock
import numba
import numpy as np
from numba import extending, types
from numba.core import event

from tfa_ext import console
from tfa_ext.environments import notices
from tfa_ext.environments.atari.console import compiling, episodes, observations, opcodes, records

_SECS_TO_WAIT = 300
_SIGNATURE = types.void(
    numba.from_dtype(records.MACHINE)[::1],
    numba.from_dtype(records.TELEVISION)[::1],
    types.uint8[:, :, :, ::1],
    numba.from_dtype(records.GAME)[::1],
    types.int64[::1],
    types.uint8[:, :, :, :],
    types.int64[:, ::1],
    types.int64[::1],
    types.uint16[::1],
    types.uint32[::1],
)


@extending.intrinsic
def _take_next(typing: Any, counter: Any) -> Any:
    """Returns `counter[0]` and adds one to it, atomically."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", pointer, context.get_constant(types.int64, 1), "monotonic")

    return types.int64(counter), generate


class _Announcer(event.Listener):
    """Says so if Numba finds nothing in its cache."""

    has_spoken = False

    def on_start(self, event: Any) -> None:
        if not self.has_spoken:
            self.has_spoken = True
            console.warn("Compiling the Atari console, once. This takes under a minute.")

    def on_end(self, event: Any) -> None:
        pass


@functools.cache
def load_kernel() -> Callable[..., None]:
    """Returns the compiled code, from Numba's cache if it is there."""
    files = {Path(each.__code__.co_filename) for each in compiling.MARKED}
    sources = sorted(files | {Path(records.__file__), Path(opcodes.__file__)})
    version = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()

    def step_rows(  # type: ignore[no-untyped-def]
        machines, televisions, pooled, games, actions, out, results, counter, blended, sums
    ):
        """Steps rows until none is left, so that a reset holds up no other thread."""
        # Numba's cache watches only this file, and the values that this function closes over.
        _ = version
        game, row = games[0], _take_next(counter)
        while row < len(actions):
            m, tv = machines[row], televisions[row]
            episodes.advance(m, tv, game, actions[row], results[row])
            observations.pool(m, tv, game, pooled[row], 0, records.HEIGHT)
            for channel in range(out.shape[3]):
                plane = pooled[row, channel]
                for y in range(out.shape[1]):
                    observations.shrink(game, plane, y, blended, sums, out[row, y, :, channel])
            row = _take_next(counter)
        compiling.link()

    kernel = numba.njit(nogil=True, **compiling.OPTIONS)(step_rows)
    try:
        kernel.enable_caching()
    except RuntimeError:
        notices.notify(
            "Numba can write to no cache folder, so the Atari console is compiled in every run. "
            "Set the variable NUMBA_CACHE_DIR to a folder that you can write to."
        )
        guard: Any = contextlib.nullcontext()
    else:
        guard = _only_if_whole(Path(kernel.stats.cache_path))
    with guard, event.install_listener("numba:compile", _Announcer()):
        return kernel.compile(_SIGNATURE)


@contextlib.contextmanager
def _only_if_whole(folder: Path) -> Iterator[None]:
    """Numba would run damaged machine code, and fail for ever on a damaged index."""
    record = folder / "step_rows.sha256"

    def stored() -> list[Path]:
        return sorted(folder.glob("*step_rows*.nb[ic]"))

    def digest() -> bytes:
        return hashlib.sha256(b"".join(path.read_bytes() for path in stored())).digest()

    with filelock.FileLock(folder / "step_rows.lock", _SECS_TO_WAIT):  # others compile it for us
        if not record.exists() or record.read_bytes() != digest():
            for path in stored():
                path.unlink()
        yield
        record.write_bytes(digest())


class Engine:
    """The memory of a batch, and the threads that step it."""

    def __init__(self, game: np.ndarray, count: int, channels: int, num_threads: int) -> None:
        self._kernel, self._game = load_kernel(), game
        self.machines = records.zeros(count, records.MACHINE)
        self.televisions = records.zeros(count, records.TELEVISION)
        self._pooled = np.zeros((count, channels, records.HEIGHT, records.WIDTH), np.uint8)
        self._parts = [
            each.reshape(-1).view(np.int64).reshape(count, -1)
            for each in (self.machines, self.televisions, self._pooled)
        ]
        self._results = np.zeros((count, episodes.NUM_RESULTS), np.int64)
        self._scratch = [
            (np.zeros(observations.BLENDED_LENGTH, np.uint16), np.zeros(records.WIDTH, np.uint32))
            for _ in range(min(num_threads, count))
        ]
        self._threads = futures.ThreadPoolExecutor(len(self._scratch), "console")
        self._pending: Sequence[futures.Future] = ()

    def new_frames(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.empty(shape, np.uint8)

    def as_frames(self, out: Any) -> Any:
        """Returns `out` if this engine can write to it, and else None."""
        return out if isinstance(out, np.ndarray) and out.flags.writeable else None

    def start(self, actions: np.ndarray, out: np.ndarray, helps: bool) -> None:
        """Starts a step. If the caller `helps`, it takes the place of one thread."""
        memory = self.machines, self.televisions, self._pooled, self._game
        counter = np.zeros(1, np.int64)
        work = functools.partial(self._kernel, *memory, actions, out, self._results, counter)
        self._pending = [self._threads.submit(work, *each) for each in self._scratch[helps:]]
        if helps:
            work(*self._scratch[0])

    def finish(self) -> np.ndarray:
        """Waits for the step, and returns its results. Every frame has a budget, so it ends."""
        for each in self._pending:
            each.result()
        return self._results.copy()

    def read(self, part: int, rows: np.ndarray, words: slice) -> np.ndarray:
        """Returns words of these rows' machines (0), televisions (1) or pooled pictures (2)."""
        return self._parts[part][rows, words]

    def write(self, part: int, rows: np.ndarray, words: slice, values: np.ndarray) -> None:
        self._parts[part][rows, words] = values

    def close(self) -> None:
        self._threads.shutdown()
