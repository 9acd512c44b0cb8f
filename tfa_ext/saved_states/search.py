"""A best-first search over saved states. No policy is trained."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfa_ext.environments import source
from tfa_ext.environments.simulator import Sampler, Simulators, play_at_random, step
from tfa_ext.saved_states import archive as archive_lib
from tfa_ext.saved_states.archive import BURST, Archive
from tfa_ext.saved_states.judge import Judge
from tfa_ext.saved_states.route import Rewards, Route, horizon

ROWS = 32
_WARM_UP = 128  # steps of each row
MOST_EXTRA_STEPS = ROWS * _WARM_UP  # by which a search may pass its budget
_TREE = ("parents", "lengths", "actions")
_ROWS_PER_STATE = 2
_HOLD = 0.85  # the chance that a step repeats the last action
_FEW = 4  # new observations in a round
_DEATH = 2  # further tries that a burst counts as, if it ends its episode
_RANK, _DELAY, _NOISE = 3.0, 0.002, 0.25  # weights in the log priority


def search_bytes(simulators: Simulators, budget: int) -> int:
    """The memory that a search of this many steps takes, with its environments."""
    layout, size = simulators.info.layout, simulators.state_bytes
    action = _blank_action(Sampler(layout, np.random.default_rng())).nbytes
    log = 2 * _most_bursts(simulators, budget) * (5 + BURST * action)  # twice, as it is loaded
    states = 2 * archive_lib.capacity_for(size) * (size + 256)
    tables = 96 * 2**20 + 3 * ROWS * _WARM_UP * layout.frame_bytes
    return simulators.info.resident_bytes(ROWS) + log + states + tables


class Search:
    """Each round restores the states of the highest priority, and plays a burst from each.

    Attributes:
        steps: All that it has taken.
        best_gain: Of the best route: its return, less that of as many usual rewards.
    """

    def __init__(
        self, simulators: Simulators, seed: int, budget: int, judge: Callable[..., Judge] = Judge
    ) -> None:
        self._simulators, self._seed, self._horizon = simulators, seed, horizon(simulators)
        self._rng = np.random.default_rng(seed)
        self._simulator = simulators.open(
            [seed, *self._rng.integers(2**31, size=ROWS - 1).tolist()]
        )
        layout = self._simulator.layout
        self._sampler, self.judge = Sampler(layout, self._rng), judge(layout)
        capacity = archive_lib.capacity_for(simulators.state_bytes)
        bursts = _most_bursts(simulators, budget)
        self._archive = Archive(capacity, bursts, _blank_action(self._sampler))
        self.steps, self.best_gain, self._best = 0, 0.0, (-1, 0)  # a burst, and the route's length
        self._rewards, self._best_return = Rewards.of(simulators), 0.0
        self._first = self._simulator.reset()
        start = Archive.blank(1)
        start["burst"] = -1
        self._archive.put(0, start[0], self._saved(0, self._first))

    @property
    def route(self) -> Route:
        """The best so far. It has no actions until a reward has been above the usual one."""
        burst, length = self._best
        return Route(self._seed, self._archive.path(burst)[:length].astype(self._sampler.dtype))

    def warm_up(self) -> None:
        """Plays at random from the true start, which gives numbers their scales."""
        self.judge.calibrate(*play_at_random(self._simulator, self._sampler, self._first, _WARM_UP))
        self.judge.count(self._first, np.zeros(1, int), self._archive.entries)
        self.steps += ROWS * _WARM_UP

    def follow(self, route: Route) -> None:
        """Takes in the states along a route from the search's own seed."""
        slot = 0
        for start in range(0, len(route.actions), BURST):
            kept, _ = self._expand(np.full(ROWS, slot), BURST, route.actions[start : start + BURST])
            slot = kept.get(0, -1)
            if slot < 0:
                break

    def advance(self) -> None:
        """One round. If its bursts find little, as where most actions kill, single steps follow."""
        if self._round(BURST) < _FEW:
            self._round(1)

    def _round(self, length: int) -> int:
        is_short = length == 1
        priority = self._priority(self._archive.entries, self._rng.random(), is_short)
        priority += _NOISE * self._rng.gumbel(size=len(priority))
        count = min(len(priority), ROWS // _ROWS_PER_STATE)
        slots = np.resize(np.argpartition(-priority, count - 1)[:count], ROWS)
        return self._expand(slots, length)[1]

    def metrics(self) -> dict[str, float]:
        own = {"best_return": self._best_return, "route_length": self._best[1]}
        return own | {"saved_states": len(self._archive.states)} | self.judge.metrics()

    def arrays(self) -> dict[str, Any]:
        """Everything needed to go on. It holds no saved state, only the actions that led to it."""
        archive = self._archive
        numbers = [self.steps, self.best_gain, self._best, self._best_return]
        judged = {f"judge/{name}": x.numpy() for name, x in self.judge.state_variables().items()}
        return judged | {
            "numbers": json.dumps([*numbers, self._rng.bit_generator.state]),
            "entries": archive.entries,
            **{name: getattr(archive, name)[: archive.num_bursts] for name in _TREE},
        }

    def restore(self, arrays: Mapping[str, Any]) -> None:
        """Plays the archive's actions again, one generation of bursts after another."""
        archive, numbers = self._archive, json.loads(str(arrays["numbers"]))
        self.steps, self.best_gain, self._best, self._best_return, rng = numbers
        self._rng.bit_generator.state = rng
        for name, variable in self.judge.state_variables().items():
            variable.assign(arrays[f"judge/{name}"])
        archive.num_bursts = len(arrays["parents"])
        for name in _TREE:
            getattr(archive, name)[: archive.num_bursts] = arrays[name]
        states = {-1: archive.states[0]}
        for slot, entry in enumerate(arrays["entries"]):
            archive.put(slot, entry, states.get(entry["burst"]))
        slots = {burst: slot for slot, burst in enumerate(archive.entries["burst"])}
        for generation in archive.generations():
            before, states = states, {}
            for bursts in archive.batches(generation, ROWS):
                self._load([before[parent] for parent in archive.parents[bursts]])
                for actions in archive.actions[bursts, : archive.lengths[bursts[0]]].swapaxes(0, 1):
                    steps = step(self._simulator, actions.astype(self._sampler.dtype))
                states |= {x: self._saved(row, steps) for row, x in enumerate(bursts)}
            for burst in states.keys() & slots.keys():
                archive.states[slots[burst]] = states[burst]

    def close(self) -> None:
        self._simulator.close()

    def _priority(
        self, entries: np.ndarray, greed: float = 0.5, is_short: bool = False
    ) -> np.ndarray:
        """As a logarithm. A state is late by the steps that it took beyond its stage's quickest."""
        stages, ranks = np.unique(-entries["stage"], return_inverse=True)
        quickest = np.full(len(stages), self._horizon, np.int32)
        np.minimum.at(quickest, ranks, entries["depth"])
        return (
            np.log(self.judge.novelty(entries, 1 - greed))
            - np.log1p(entries["tries"][:, int(is_short)])
            - _RANK * greed * np.log1p(ranks)
            - _DELAY * (entries["depth"] - quickest[ranks])
        )

    def _expand(
        self, slots: np.ndarray, length: int, given: Any = ()
    ) -> tuple[dict[int, int], int]:
        """Plays a burst from each slot, which begins with any `given` actions.

        Returns the slots that the rows' new states took, and how many observations were new.
        """
        archive = self._archive
        frames, held, played = self._load([archive.states[slot] for slot in slots]), None, []
        for t in range(length):
            held = self._sampler.draw(frames, held, _HOLD if t else 0.0)
            if t < len(given):
                held[:] = given[t]
            steps = step(self._simulator, held)
            played.append((held, steps.reward, steps.discount == 0, steps.step_type == source.LAST))
            frames = steps.frames
        actions, rewards, is_lost, is_last = (np.stack(x, 1) for x in zip(*played, strict=True))
        children = archive.entries[slots]
        depths = children["depth"][:, None] + np.arange(1, length + 1)
        stops = is_last | (depths >= self._horizon) | (is_lost & (len(given) == 0))
        is_taken = np.cumsum(stops, 1) == stops  # up to the first stop, and that too
        gains = children["gain"][:, None] + np.cumsum((rewards - self._rewards.usual) * is_taken, 1)
        children["stage"] += self._rewards.excess(rewards).sum(1)
        children["gain"], children["depth"], children["tries"] = gains[:, -1], depths[:, -1], 0
        children["generation"] += 1
        self.steps += ROWS * length
        # A termination spares the rest of the episode's usual costs.
        spared = (self._horizon - depths) * (is_last & is_lost)
        gains = np.where(is_taken, gains - self._rewards.usual * spared, -np.inf)
        row, t = np.unravel_index(np.lexsort((depths.ravel(), -gains.ravel()))[0], gains.shape)
        if (gains[row, t], -depths[row, t]) > (self.best_gain, -self._best[1]):  # or is shorter
            self._best = archive.log(children["burst"][row], actions[row]), int(depths[row, t])
            self.best_gain = float(gains[row, t])
            self._best_return = self.best_gain + self._rewards.usual * int(
                (depths + spared)[row, t]
            )
        rows = np.flatnonzero(~stops.any(1))[: 1 if len(given) else ROWS]
        np.add.at(archive.entries["tries"][:, int(length == 1)], slots, 1 + _DEATH * stops.any(1))
        if not len(rows):
            return {}, 0
        children = children[rows]
        num_new = self.judge.count(steps, rows, children)
        kept = self._make_room(children, is_forced=len(given) > 0)
        for child, slot in kept.items():
            children["burst"][child] = archive.log(children["burst"][child], actions[rows[child]])
            archive.put(slot, children[child], self._saved(rows[child], steps))
        return {rows[child]: slot for child, slot in kept.items()}, num_new

    def _make_room(self, children: np.ndarray, is_forced: bool) -> dict[int, int]:
        """The slot of each child that is kept. In a full archive, the lowest priorities go."""
        archive, size = self._archive, len(self._archive.states)
        if archive.room >= len(children):
            return {child: size + child for child in range(len(children))}
        priority = self._priority(np.concatenate([archive.entries, children]))
        priority[0], priority[size:] = np.inf, np.inf if is_forced else priority[size:]
        dropped = np.argpartition(priority, len(children) - 1)[: len(children)]
        kept = np.setdiff1d(np.arange(len(children)), dropped - size)
        return dict(zip(kept.tolist(), np.sort(dropped[dropped < size]).tolist(), strict=True))

    def _saved(self, row: int, steps: source.Steps) -> tuple[Any, np.ndarray]:
        """A state, and the last leaf of its observation if that may be a mask."""
        mask = steps.frames[-1][row].copy() if self._sampler.has_mask else np.zeros(0)
        return self._simulator.save(row), mask

    def _load(self, saved: list[tuple[Any, np.ndarray]]) -> list[np.ndarray]:
        """Returns all that the sampler needs of the observations."""
        for row, (state, _) in enumerate(saved):
            self._simulator.load(row, state)
        return [np.array([mask for _, mask in saved])]


def _blank_action(sampler: Sampler) -> np.ndarray:
    is_small = not sampler.is_amount.any() and sampler.low.min() >= 0 and sampler.high.max() < 256
    return np.zeros(sampler.shape, np.uint8 if is_small else sampler.dtype)


def _most_bursts(simulators: Simulators, budget: int) -> int:
    """Each round logs a burst for each row and one for a better route, also along a given one."""
    return (ROWS + 1) * (2 * budget // (ROWS * BURST) + horizon(simulators) // BURST + 4)
