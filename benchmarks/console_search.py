"""Finds a route deep into a game, by returning to saved states and playing on at random."""

import collections
import dataclasses
from typing import Any

import numpy as np

from tfa_ext.environments.atari.console.batch import Batch
from tfa_ext.environments.atari.console.settings import Settings

ROWS, LEGS, LEG_STEPS = 8, 6, 5  # each round plays this many rows, and saves after each leg
SCORES_KEPT = 24
NEW_ACTION_RATE = 0.2
PATIENCE = 25  # steps after which a picture that stands still, as during a tune, is a new place


@dataclasses.dataclass
class Place:
    state: np.ndarray
    score: int
    lives: int
    length: int
    path: Any  # None, or the path before and the actions after it
    visits: int = 0

    @property
    def merit(self) -> tuple[int, int]:
        """Where points can only be lost, the longest route is the best."""
        return max(self.score, 0), self.length


def _view(game: str, frame: np.ndarray, ram: np.ndarray, length: int) -> bytes:
    """What tells places apart. In Montezuma's Revenge it is the room, the spot and what is held."""
    if game == "montezuma_revenge":
        return bytes([ram[0x03], ram[0x2A] // 8, ram[0x2B] // 8, ram[0x41], ram[0x42]])
    return (frame >> 4).tobytes() + b"%d" % (length // PATIENCE)


def _choose(places: dict[int, dict[bytes, Place]], rng: np.random.Generator) -> list[Place]:
    """Prefers high scores, and places that were seldom tried, so that it leaves dead ends."""
    for score in sorted(places)[:-SCORES_KEPT]:
        del places[score]
    levels = [list(places[score].values()) for score in sorted(places, reverse=True)]
    weights = [
        0.25**rank / (1 + np.array([p.visits for p in level])) ** 2
        for rank, level in enumerate(levels)
    ]
    weights = np.concatenate([each / np.sqrt(len(each)) for each in weights])
    candidates = [place for level in levels for place in level]
    return [candidates[i] for i in rng.choice(len(weights), ROWS, p=weights / weights.sum())]


def find_route(settings: Settings, num_steps: int, seed: int) -> tuple[list[int], int]:
    """Returns the actions that led to the best score without losing a life, and that score."""
    rng, batch = (
        np.random.default_rng(seed),
        Batch(dataclasses.replace(settings, size=(10, 8)), range(ROWS)),
    )
    lives = batch.reset().lives[0]
    best = Place(batch.save(0), 0, lives, 0, None)
    places: dict[int, dict[bytes, Place]] = collections.defaultdict(dict, {0: {b"": best}})
    for _ in range(num_steps // (ROWS * LEGS * LEG_STEPS)):
        now = _choose(places, rng)
        for place in now:
            place.visits += 1
        batch.load(slice(None), np.vstack([place.state for place in now]))
        action, is_alive = rng.integers(batch.num_actions, size=ROWS), np.ones(ROWS, bool)
        for _ in range(LEGS):
            actions, gains, is_over = [], np.zeros(ROWS, int), np.zeros(ROWS, bool)
            for _ in range(LEG_STEPS):
                others = rng.integers(batch.num_actions, size=ROWS)
                action = np.where(rng.random(ROWS) < NEW_ACTION_RATE, others, action)
                steps = batch.step(action)
                actions.append(action)
                gains += steps.reward
                is_over |= steps.is_terminated | steps.is_truncated
            states, rams, legs = batch.save(), batch.ram(), np.transpose(actions)
            for row in np.flatnonzero(is_alive):
                last, lives = now[row], steps.lives[row]
                score, length = last.score + int(gains[row]), last.length + LEG_STEPS
                place = now[row] = Place(states[row], score, lives, length, (last.path, legs[row]))
                is_alive[row] = lives >= last.lives and not is_over[row]
                if lives >= last.lives and place.merit > best.merit:
                    best = place
                if is_alive[row]:
                    places[place.merit[0]].setdefault(
                        _view(settings.game, steps.frames[row], rams[row], length), place
                    )
    route, path = [], best.path
    while path:
        path, leg = path
        route[:0] = leg.tolist()
    return route, best.score
