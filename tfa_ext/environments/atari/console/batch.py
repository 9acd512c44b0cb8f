"""Many consoles that play one game, and step together."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfa_ext import errors
from tfa_ext.environments.atari.console import boot, cpu, episodes, palette, processor, records
from tfa_ext.environments.atari.console.records import HEIGHT, PITCH, STATE_WORDS, WIDTH
from tfa_ext.environments.atari.console.settings import Settings

BACKENDS = ("cpu", "cuda")
Rows = int | slice | Sequence[int] | np.ndarray
_ALL = slice(None)
_MACHINE, _TELEVISION, _POOLED = range(3)  # the parts of an engine's memory


def _field(dtype: Any, name: str) -> slice:
    """The words of a record that hold one field."""
    kind, offset = dtype.fields[name][:2]
    return slice(offset // 8, (offset + kind.itemsize) // 8)


_RAM, _RANDOM, _STAMP, _MUST_START, _PICTURE = (
    _field(records.MACHINE, name) for name in ("ram", "random", "stamp", "must_start", "picture")
)
_PALETTE = _field(records.TELEVISION, "palette")
_TELEVISION_WORDS, _PICTURE_WORDS = records.TELEVISION.itemsize // 8, records.PICTURE_BYTES // 8


class Steps(NamedTuple):
    """What each row did. After a row's episode ends, its next step starts another."""

    frames: Any  # uint8 [B, H, W, C], on the backend's device
    reward: np.ndarray  # int64 [B], unclipped
    lives: np.ndarray  # int64 [B]
    is_first: np.ndarray  # bool [B]: the row started an episode, and its action was not used
    is_terminated: np.ndarray  # bool [B]
    is_truncated: np.ndarray  # bool [B]


def row_bytes(settings: Settings) -> int:
    """Returns the memory that each row of a batch takes."""
    pooled = settings.frame_shape[-1] * HEIGHT * WIDTH
    return records.MACHINE.itemsize + records.TELEVISION.itemsize + pooled


class Batch:
    """A console for each seed. A row's episodes depend only on its own seed and actions.

    Args:
        settings: The game, its rules and its observations.
        seeds: One for each row. They decide the no-ops and the sticky actions.
        num_threads: How many threads step the rows on the CPU.
        backend: `cpu`, or `cuda`, where frames stay on the GPU.
    """

    def __init__(
        self, settings: Settings, seeds: Sequence[int], num_threads: int = 1, backend: str = "cpu"
    ) -> None:
        num_threads = errors.check_int("num_threads", num_threads)
        errors.check_choice("backend", backend, BACKENDS)
        generators = _generators(seeds)
        self.settings, self.num_rows = settings, len(generators)
        self.num_actions = len(settings.actions)
        self.shape = (self.num_rows, *settings.frame_shape)
        make_engine: Callable[..., Any] = functools.partial(cpu.Engine, num_threads=num_threads)
        if backend == "cuda":
            from tfa_ext.environments.atari.console import gpu  # an extra, and slow to import

            gpu.find_gpu()  # before anything is compiled
            make_engine = gpu.Engine
        game, self._loaded, television = boot.prepare(settings)
        self._engine = make_engine(game, self.num_rows, self.shape[-1])
        self._rows = np.arange(self.num_rows)
        self._palette = television[_PALETTE]
        self._engine.write(_TELEVISION, self._rows, _PALETTE, self._palette)
        self._load_game(generators)
        self._frames: Any = None  # those of the step that has been sent
        self._is_closed = False

    def reset(self, out: Any = None, seeds: Sequence[int] | None = None) -> Steps:
        """Starts an episode in every row. With `seeds`, the batch is as if it were new."""
        self._check_idle()
        if seeds is not None:
            generators = _generators(seeds)
            if len(generators) != self.num_rows:
                raise errors.refuse("seeds", seeds, f"{self.num_rows} seeds, one for each row")
            self._load_game(generators)
        self.restart(_ALL)
        return self.step(np.zeros(self.num_rows, np.int64), out)

    def restart(self, rows: Rows) -> None:
        """Ends these rows' episodes, so that their next step starts another."""
        self._engine.write(_MACHINE, self._select(rows), _MUST_START, np.ones(1, np.int64))

    def step(self, actions: np.ndarray, out: Any = None) -> Steps:
        """Takes an action in each row. Frames go into `out`, which may have any strides."""
        self._start(actions, out, helps=True)
        return self.recv()

    def send(self, actions: np.ndarray, out: Any = None) -> None:
        """Starts `step` in the background. Leave `out` alone until `recv` has returned."""
        self._start(actions, out, helps=False)

    def recv(self) -> Steps:
        """Waits for the step that was sent."""
        if self._frames is None:
            raise RuntimeError("No step has been sent. Call send before recv.")
        results = self._engine.finish().T
        frames, self._frames = self._frames, None
        if (faults := results[episodes.FAULT]).any():
            row = faults.argmax()
            raise errors.TrainingError(
                f"In row {row}, {self.settings.game} reached the opcode "
                f"{faults[row] - processor.FAULT:#04x}, which the console cannot run. Use ALE."
            )
        flags = results[episodes.IS_FIRST : episodes.FAULT].astype(bool)
        return Steps(frames, results[episodes.REWARD], results[episodes.LIVES], *flags)

    def save(self, rows: Rows = _ALL, *, with_screens: bool = False) -> np.ndarray:
        """Returns these rows' states, as int64 [len(rows), words].

        A state decides all later RAM, rewards and frames, except what ALE takes from earlier
        frames: an episode's last observation, and lines that a short frame leaves undrawn.
        `with_screens` saves those too, and is a hundred times as large.
        """
        chosen = self._select(rows)
        if not with_screens:
            return self._engine.read(_MACHINE, chosen, _ALL)
        parts = (_MACHINE, _TELEVISION, _POOLED)
        return np.hstack([self._engine.read(part, chosen, _ALL) for part in parts])

    def load(self, rows: Rows, states: np.ndarray, *, with_random: bool = True) -> None:
        """Puts saved states, or one for them all, into these rows.

        They must be as `save` returned them. Without `with_random`, each row keeps its own
        generator of sticky actions and no-ops.
        """
        chosen = self._select(rows)
        machines, televisions, pooled = self._split(states, len(chosen))
        words = _ALL if with_random else slice(_RANDOM.start)
        self._engine.write(_MACHINE, chosen, words, machines[:, words])
        if televisions.size:
            self._engine.write(_TELEVISION, chosen, _ALL, televisions)
            self._engine.write(_POOLED, chosen, _ALL, pooled)

    def copy(
        self, sources: Rows, targets: Rows, *, with_screens: bool = False, with_random: bool = True
    ) -> None:
        """Loads the states of the rows `sources` into the rows `targets`."""
        self.load(targets, self.save(sources, with_screens=with_screens), with_random=with_random)

    def ram(self, rows: Rows = _ALL) -> np.ndarray:
        """Returns uint8 [len(rows), 128]."""
        return self._engine.read(_MACHINE, self._select(rows), _RAM).view(np.uint8)

    def screen(self, row: int) -> np.ndarray:
        """Returns the last frame that a row played, as RGB [210, 160, 3]."""
        return palette.RGB[self.colours(row)]

    def colours(self, row: int) -> np.ndarray:
        """Returns that frame in the console's own colours, as uint8 [210, 160]."""
        if not self.settings.keeps_screens:
            raise RuntimeError("This batch keeps no screens. Make it with keeps_screens=True.")
        chosen = self._select(operator.index(row))
        first = self._engine.read(_MACHINE, chosen, _PICTURE).item() * _PICTURE_WORDS
        picture = self._engine.read(_TELEVISION, chosen, slice(first, first + _PICTURE_WORDS))
        return picture.view(np.uint8).reshape(HEIGHT, PITCH)[:, :WIDTH]

    def close(self) -> None:
        """Waits for any step in progress, and ends the threads."""
        self._is_closed = True
        self._engine.close()

    def _load_game(self, generators: np.ndarray) -> None:
        self._engine.write(_MACHINE, self._rows, _ALL, self._loaded)
        self._engine.write(_MACHINE, self._rows, _RANDOM, generators)

    def _check_idle(self) -> None:
        if self._is_closed:
            raise RuntimeError("This batch of consoles is closed. Make another.")
        if self._frames is not None:
            raise RuntimeError("A step is in progress. Call recv first.")

    def _select(self, rows: Rows) -> np.ndarray:
        self._check_idle()
        return self._rows[list(rows) if isinstance(rows, tuple) else rows].reshape(-1)

    def _start(self, actions: np.ndarray, out: Any, helps: bool) -> None:
        """Compiled code checks no bounds, so everything is checked here."""
        self._check_idle()
        actions = np.asarray(actions)
        if actions.shape != (self.num_rows,) or actions.dtype.kind not in "iu":
            raise ValueError(
                f"Expected {self.num_rows} whole numbers as actions, got {actions.dtype} "
                f"of the shape {actions.shape}."
            )
        if actions.min() < 0 or actions.max() >= self.num_actions:
            raise ValueError(f"Expected actions from 0 to {self.num_actions - 1}, got {actions}.")
        frames = self._engine.new_frames(self.shape) if out is None else self._engine.as_frames(out)
        if frames is None or frames.shape != self.shape or frames.dtype != np.uint8:
            raise ValueError(
                f"`out` must be a writable uint8 array of the shape {self.shape}, on the backend's "
                f"device. It is a {type(out).__name__} of {getattr(out, 'dtype', 'no dtype')} and "
                f"{getattr(out, 'shape', 'no shape')}."
            )
        self._frames = frames
        self._engine.start(actions.astype(np.int64), frames, helps)

    def _split(self, states: np.ndarray, count: int) -> list[np.ndarray]:
        """Returns the parts of saved states, once it is sure that they fit this batch."""
        states = np.atleast_2d(states)
        whole = row_bytes(self.settings) // 8
        if states.dtype != np.int64 or states.shape[1:] not in ((STATE_WORDS,), (whole,)):
            raise ValueError(
                f"These are not states that fit this batch: {states.dtype} of the shape "
                f"{states.shape}. Pass what `save` returned, in this version and these colours."
            )
        if len(states) not in (1, count):
            raise ValueError(f"Got {len(states)} states for {count} rows. Pass one, or one each.")
        parts = np.hsplit(states, [STATE_WORDS, STATE_WORDS + _TELEVISION_WORDS])
        if (parts[_MACHINE][:, _STAMP] != self._loaded[_STAMP]).any():
            raise ValueError(
                f"These states are not of {self.settings.game}, or are from another version of the "
                "console. Play the actions that led to them again."
            )
        if parts[_TELEVISION].size and (parts[_TELEVISION][:, _PALETTE] != self._palette).any():
            raise ValueError(
                "These screens were saved under another `keeps_screens`. Save without screens."
            )
        return parts


def _generators(seeds: Sequence[int]) -> np.ndarray:
    """Returns a state [B, 1] for each row's generator, which must not be 0."""
    if np.ndim(seeds) != 1 or not len(seeds):
        raise errors.refuse("seeds", seeds, "a list with a seed for each row")
    sequences = [np.random.SeedSequence(errors.check_int("seeds", each, 0)) for each in seeds]
    return np.array([each.generate_state(1, np.uint64) for each in sequences]).view(np.int64) | 1
