"""Steps Atari games on our own console."""

from collections.abc import Mapping

import numpy as np

from tfa_ext.environments import source
from tfa_ext.environments.atari import protocol, vector
from tfa_ext.environments.atari.console import batch
from tfa_ext.environments.atari.console.settings import Settings
from tfa_ext.environments.spaces import layout as layout_lib
from tfa_ext.supervision import phases

_RULES = (
    *("game", "frame_skip", "sticky_action_probability", "noop_max", "max_episode_frames"),
    *("full_action_space", "fire_on_reset"),
)


class ConsoleSource:
    """A `Simulator`. With the backend 'cuda', each step's frames come back to the host.

    Attributes:
        target: Where the next step's frames go, if not into a new array.
    """

    def __init__(
        self,
        rules: protocol.Rules,
        layout: layout_lib.Layout,
        seeds: Mapping[int, int],
        num_threads: int,
        backend: str,
        keeps_screens: bool = False,
    ) -> None:
        height, width, channels = layout.leaves[0].shape
        own = {name: getattr(rules, name) for name in _RULES}
        settings = Settings(
            **own, size=(height, width), grayscale=channels == 1, keeps_screens=keeps_screens
        )
        self.layout, self._is_on_gpu = layout, backend == "cuda"
        self.row_bytes = batch.row_bytes(settings)
        self.target: np.ndarray | None = None
        self._outcomes = vector.Outcomes(rules)
        with phases.phase("compile"):
            kind = "cuda" if self._is_on_gpu else "cpu"
            self._batch = batch.Batch(settings, list(seeds.values()), num_threads, kind)

    def reset(self) -> source.Steps:
        steps = self._batch.reset()
        return self._outcomes.first(self._frames(steps), steps.lives)

    def send(self, actions: np.ndarray) -> None:
        self._batch.send(actions, None if self._is_on_gpu else self.target)

    def recv(self) -> source.Steps:
        steps = self._batch.recv()
        ends = (steps.is_terminated, steps.is_truncated)
        return self._outcomes.next(self._frames(steps), steps.reward, *ends, steps.lives)

    def save(self, row: int) -> tuple[np.ndarray, int]:
        return self._batch.save(row), self._outcomes.lives[row]

    def load(self, row: int, state: tuple[np.ndarray, int], seed: int | None = None) -> None:
        self._batch.load(row, state[0], with_random=seed is None)  # else the row's own goes on
        self._outcomes.lives[row], self._outcomes.was_last[row] = state[1], False

    def restart(self, row: int, seed: int) -> None:
        self._batch.restart(row)  # the row's own generator goes on
        self._outcomes.was_last[row] = True

    def screen(self) -> np.ndarray:
        """Of row 0, if it keeps screens."""
        return self._batch.screen(0)

    def close(self) -> None:
        self._batch.close()

    def _frames(self, steps: batch.Steps) -> np.ndarray:
        return steps.frames.copy_to_host() if self._is_on_gpu else steps.frames
