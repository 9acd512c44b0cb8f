"""What a run with saved states adds to the loop: the search, starts on its route, and cloning."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfa_ext import console, errors
from tfa_ext.acting.storage import RolloutStorage, rollout_bytes
from tfa_ext.agents.algorithm import Algorithm, MemoryItem
from tfa_ext.environments import source
from tfa_ext.environments.batched import BatchedEnvironment
from tfa_ext.environments.loading import EnvironmentInfo
from tfa_ext.environments.simulator import Simulators
from tfa_ext.reporting.run_files import ROUTE_PARTS, ROUTE_SUCCESS
from tfa_ext.run_folder.checkpoints import Counters
from tfa_ext.saved_states import route as route_lib
from tfa_ext.saved_states.route import Rewards, Route
from tfa_ext.saved_states.search import MOST_EXTRA_STEPS, search_bytes
from tfa_ext.saved_states.starts import SPACING, VARIANTS, Curriculum, RouteStarts
from tfa_ext.saved_states.subgoals import RoomFinder, Subgoals
from tfa_ext.supervision import phases
from tfa_ext.training.searching import run_search
from tfa_ext.training.settings import Settings

_STARTS_BYTES = 160 * 2**20
_COMPILER_BYTES = 96 * 2**20
_ROWS_PER_WHOLE = 16  # environments for each that plays whole episodes
_CLONED_BELOW = 0.5  # a success rate
_LOGGED_PARTS = 20  # of the route


class Guide:
    """Construction checks the environment and any route, and writes nothing."""

    def __init__(self, algorithm: Algorithm, info: EnvironmentInfo, settings: Settings) -> None:
        self._settings, self._cloner = settings, algorithm.cloner(settings.random_seed)
        if settings.eval_on_training_env:
            wanted = "False, since saved states need several instances"
            raise errors.refuse("train_eval.eval_on_training_env", True, wanted)
        self._algorithm, self._not_before = algorithm, 0
        self._simulators = Simulators(info)
        self._given = settings.route and Route.read(settings.route, self._simulators)
        self._horizon = route_lib.horizon(self._simulators)
        self._rewards = Rewards.of(self._simulators)
        self._start_bytes = VARIANTS * (self._simulators.state_bytes + info.layout.frame_bytes)
        most_starts = max(1, _STARTS_BYTES // self._start_bytes)
        self._spacing = max(SPACING, -(-self._horizon // most_starts))
        self._sources: list[RouteStarts] = []
        self._curriculum: Curriculum | None = None
        if self._given:
            self._learn(self._given)
        else:
            self._check_budget(settings.num_environment_steps)

    def memory(self) -> MemoryItem:
        """A new route is read in while the last is still held."""
        settings, simulators = self._settings, self._simulators
        size = 3 * rollout_bytes(self._algorithm.agent.collect_data_spec, 1, self._horizon)
        size += 2 * self._start_bytes * (self._horizon // self._spacing + 1) + _COMPILER_BYTES
        size += self._start_bytes * settings.num_parallel_environments // VARIANTS
        size += self._cloner.state_bytes
        if settings.search_steps:
            size += search_bytes(simulators, settings.num_environment_steps)
        return MemoryItem("saved states", size)

    def open(self, count: int, seed: int, first_index: int) -> BatchedEnvironment:
        """One group of the run's environments."""
        seeds = list(source.derive_seeds(seed, first_index, count).values())
        num_whole = -(-count // _ROWS_PER_WHOLE)
        if num_whole == count:
            wanted = "at least 4, since some play whole episodes and the others start on the route"
            raise errors.refuse("train_eval.num_parallel_environments", count, wanted)
        self._sources.append(RouteStarts(self._simulators.open(seeds), count, num_whole, seeds[0]))
        env = BatchedEnvironment(self._sources[-1], count, self._simulators.protocol)
        env.num_whole = num_whole
        return env

    def start(self, counters: Counters, root: Callable[[], Path]) -> None:
        """`root` gives the run's folder, wherever that is by then."""
        self._counters, self._root = counters, root

    def prepare(self) -> bool:
        """Call it before each rollout. Returns whether it has searched.

        The search goes on once the policy has mastered its route and has trained for as long as
        all searching took, if the budget leaves as many steps again to learn from it.
        """
        settings, curriculum, counters = self._settings, self._curriculum, self._counters
        steps, left = settings.search_steps, settings.num_environment_steps - counters.env_steps
        is_first = not self._sources[0].is_following
        if is_first and counters.search_steps:  # a resumed run takes its search's route
            budget = counters.search_steps
        elif curriculum is None:
            self._check_budget(left)
            budget = steps
        elif is_first:
            self._adopt(counters)
            return False
        elif curriculum.is_mastered and self._can_go_on and 0 < 2 * steps < left:
            if counters.env_steps < self._not_before:
                return False
            budget = counters.search_steps + steps
        else:
            return False
        route, records = run_search(self._simulators, settings, self._root, budget, self._given)
        searched = records[-1]["env_steps"]
        if not len(route.actions):
            raise errors.TrainingError(
                f"The search found no reward in {searched:,} steps, so there is no route to "
                "learn. With a higher --search_steps, the same command searches on."
            )
        counters.env_steps += searched - counters.search_steps
        counters.search_steps, self._not_before = searched, counters.env_steps + searched
        self._learn(route)
        self._adopt(counters)
        return True

    def teach(self, annealing: float) -> dict[str, float]:
        """Call it after each update. Returns the metrics of the route."""
        assert self._curriculum is not None
        success, counters = self._curriculum.success, self._counters
        self._curriculum.reweigh()
        counters.recent_successes = success.round(3).tolist()
        need = np.maximum(0.001, 1 - success / _CLONED_BELOW).repeat(self._spacing)
        failure = self._is_cloned * need[: len(self._is_cloned)]
        parts = np.array_split(success.repeat(_LOGGED_PARTS), _LOGGED_PARTS)
        return self._cloner.learn(self._steps, failure, annealing) | {
            "search_steps": counters.search_steps,
            "route_return": self._return,
            "route_length": len(self._route.actions),
            ROUTE_SUCCESS: float(success.mean()),
            **{f"{ROUTE_PARTS}{i:02}": round(float(x.mean()), 3) for i, x in enumerate(parts)},
        }

    def _check_budget(self, left: int) -> None:
        if (steps := self._settings.search_steps) + MOST_EXTRA_STEPS >= left:
            raise errors.ConfigError(
                f"A search of {steps:,} steps leaves too few of the remaining {left:,} to learn "
                "from. Raise --num_environment_steps, which includes the search.",
                "train_eval.search_steps",
            )

    def _learn(self, route: Route) -> None:
        """Plays it, for its states and its observations."""
        length, layout = len(route.actions), self._simulators.info.layout
        spec = self._algorithm.agent.collect_data_spec._replace(policy_info=())
        storage, saved, rewards, hashes = RolloutStorage(spec, 1, length), [], [], []
        actions = layout.action.unpack(np.concatenate([route.actions, route.actions[-1:]]))
        rooms, finder = [], RoomFinder(layout)
        with phases.phase("search"):
            for t, (simulator, steps) in enumerate(route.replay(self._simulators)):
                seen = tf.nest.flatten(layout.pack(steps.frames))
                decision = [x[t] for x in tf.nest.flatten(actions)]
                storage.write_decision(t, slice(1), steps.step_type, seen, decision)
                rewards.append(steps.reward[0])
                rooms.append(finder(steps.frames, learn=True)[0])
                hashes.append(hash(tuple(x.tobytes() for x in steps.frames)))
                if t % self._spacing == 0 and t < length:
                    saved.append((simulator.save(0), [x[0] for x in steps.frames]))
        subgoals = Subgoals(np.array(rewards[1:]), np.array(rooms), self._rewards, finder)
        last_seen = {(subgoals.along["earned"][t], hashes[t]): t for t in range(length)}
        self._is_cloned = np.isin(np.arange(length), list(last_seen.values()))  # so no loop is
        self._can_go_on = steps.step_type[0] != source.LAST
        times = self._spacing * np.arange(len(saved))
        curriculum = Curriculum(times, saved, subgoals, steps.discount[0] == 0)
        self._route, self._curriculum, self._return = route, curriculum, float(sum(rewards))
        self._steps = self._algorithm.executor.put(storage.trajectory())
        console.say(f"The route earns {self._return:,g} in {length:,} steps.")

    def _adopt(self, counters: Counters) -> None:
        assert self._curriculum is not None
        known = counters.recent_successes[: len(self._curriculum.success)]
        self._curriculum.success[: len(known)] = known
        for each in self._sources:
            each.follow(self._curriculum)
