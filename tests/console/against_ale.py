"""Plays the same actions on the console and on ALE, and finds the first difference."""

import dataclasses
from collections.abc import Iterable, Iterator

import ale_py
import numpy as np
from ale_py import roms

from tfa_ext.environments.atari.console import records
from tfa_ext.environments.atari.console.batch import Batch
from tfa_ext.environments.atari.console.settings import Settings

SKIP = 4
RAM = 0x80  # its first address


def load_ale(rom):
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.setFloat("repeat_action_probability", 0.0)
    ale.loadROM(rom)
    return ale


def exact(game: str, **changes) -> Settings:
    """Settings under which nothing is left to chance."""
    fixed = {"sticky_action_probability": 0, "noop_max": 0, "full_action_space": True}
    return Settings(game, **fixed | changes)


def random_actions(game: str, seed: int) -> Iterator[int]:
    """Each is held for 1 to 4 steps, which gets further than a new one in every step."""
    rng, count = np.random.default_rng([seed, *game.encode()]), len(exact(game).actions)
    while True:
        yield from [int(rng.integers(count))] * rng.integers(1, 5)


@dataclasses.dataclass
class Outcome:
    frames: int = 0
    game_overs: int = 0
    truncations: int = 0
    rewards: int = 0  # how many frames had one
    score: int = 0
    difference: str | None = None


class Duel:
    """ALE beside two consoles: one shows every frame, and one skips frames as in training."""

    def __init__(self, game: str, max_episode_frames: int = 108_000, rom=None) -> None:
        self.ale, self.outcome = load_ale(rom or roms.get_rom_path(game)), Outcome()
        rules = exact(game, max_episode_frames=max_episode_frames, size=(210, 160))
        every_frame = dataclasses.replace(rules, frame_skip=1, keeps_screens=True, size=(1, 160))
        self.fine, self.coarse = Batch(every_frame, [0]), Batch(rules, [0])
        self.fine._engine._game["needs_lookup"] = 0  # its observations are unused, and take time
        self._actions, self._cap, self._has_ended = rules.actions, max_episode_frames, True

    def play(self, actions: Iterable[int], max_frames: float = np.inf) -> Outcome:
        """Takes each action for four frames, and starts new episodes as needed."""
        for action in actions:
            if self._has_ended:
                self._start()
            self._step(action)
            if self.outcome.difference or self.outcome.frames >= max_frames:
                break
        return self.outcome

    def end_episode(self) -> None:
        self._has_ended = True
        self.fine.restart(0)
        self.coarse.restart(0)

    def poke(self, address: int, value: int) -> None:
        """Sets a byte of RAM in all three."""
        self.ale.setRAM(address & 127, value)
        for batch in (self.fine, self.coarse):
            state = batch.save()
            state.view(records.MACHINE)["ram"][..., address & 127] = value
            batch.load(0, state)

    def run_from_ram(self, program: list[int]) -> None:
        """Makes all three leave the game for a program at the start of RAM."""
        for address, value in enumerate(program):
            self.poke(address, value)
        state = bytearray(self.ale.cloneState().serialize())
        at = state.index(b"M6502Low") + 8 + 5 * 4  # after the processor's name and five registers
        state[at : at + 4] = RAM.to_bytes(4, "little")
        self.ale.restoreState(ale_py.ALEState(bytes(state)))
        for batch in (self.fine, self.coarse):
            saved = batch.save()
            saved.view(records.MACHINE)["pc"] = RAM
            batch.load(0, saved)

    def _start(self) -> None:
        self.ale.reset_game()
        self._has_ended, self._episode_frames = False, 0
        self.pooled = self.ale.getScreenGrayscale()
        self._check(self.fine, 0, 0, is_first=True)
        self._check(self.coarse, 0, 0, is_first=True)

    def _step(self, action: int) -> None:
        total, captured = 0, []
        for frames_left in reversed(range(SKIP)):
            reward = self.ale.act(self._actions[action])
            total += reward
            self._episode_frames += 1
            self.outcome.frames += 1
            self.outcome.rewards += reward != 0
            self._has_ended = self.ale.game_over() or self._episode_frames == self._cap
            self._check(self.fine, action, reward)
            if self._has_ended:
                captured.append(self.pooled)  # as ALE's vector environment does
                self.outcome.game_overs += self.ale.game_over()
                self.outcome.truncations += not self.ale.game_over()
                break
            if frames_left < 2:
                captured.append(self.ale.getScreenGrayscale())
        self.pooled = np.maximum(captured[0], captured[-1])
        self.outcome.score += total
        self._check(self.coarse, action, total)

    def _check(self, batch: Batch, action: int, reward: int, is_first: bool = False) -> None:
        steps, is_over = batch.step(np.array([action])), self.ale.game_over()
        is_fine = batch is self.fine
        pixels = batch.colours(0) if is_fine else steps.frames
        expected = self.ale.getScreen() if is_fine else self.pooled
        agreements = {
            "RAM": batch.ram().tobytes() == self.ale.getRAM().tobytes(),
            "pixels": pixels.tobytes() == expected.tobytes(),
            "reward": steps.reward[0] == reward,
            "lives": steps.lives[0] == self.ale.lives(),
            "start": steps.is_first[0] == is_first,
            "ending": steps.is_terminated[0] == is_over,
            "truncation": steps.is_truncated[0] == (self._has_ended and not is_over),
        }
        if not (self.outcome.difference or all(agreements.values())):
            names = ", ".join(name for name, agrees in agreements.items() if not agrees)
            skipping = "" if is_fine else ", when skipping frames"
            self.outcome.difference = f"{names} at frame {self.outcome.frames}{skipping}"
            self.pixels, self.expected = pixels.reshape(expected.shape), expected
