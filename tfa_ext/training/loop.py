"""The one training loop: warm up, then collect, update, evaluate, log and save."""

import collections
import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from tfa_ext import console
from tfa_ext.agents.on_policy import OnPolicyAgent
from tfa_ext.reporting.progress import Progress
from tfa_ext.reporting.run_files import RECENT_EPISODES
from tfa_ext.rollout.actor import Actor
from tfa_ext.rollout.collector import Collector, Episode
from tfa_ext.run_folder.checkpoints import Counters
from tfa_ext.run_folder.writer import RunWriter
from tfa_ext.supervision import phases
from tfa_ext.supervision.memory import usage
from tfa_ext.training.chief import Workers
from tfa_ext.training.evaluation import Evaluator
from tfa_ext.training.settings import Settings

Record = dict[str, Any]
Callback = Callable[[Record, OnPolicyAgent], bool | None]
_SECS_BETWEEN_RESOURCE_READINGS = 0.5


class Loop:
    """Trains any `OnPolicyAgent`. Only the chief has a `writer` and an `evaluator`."""

    def __init__(
        self,
        agent: OnPolicyAgent,
        env: Any,
        settings: Settings,
        counters: Counters,
        team: Workers,
        evaluator: Evaluator | None,
        writer: RunWriter | None,
        callbacks: Sequence[Callback],
    ) -> None:
        self._agent, self._settings, self._counters, self._team = agent, settings, counters, team
        self._evaluator, self._writer, self._callbacks = evaluator, writer, callbacks
        self._batch_size = env.batch_size
        self._collector = Collector(env, agent.collect_data_spec, settings.rollout_length)
        self._eval_interval = settings.eval_interval_steps or max(
            settings.num_environment_steps // 10, 10 * settings.steps_per_rollout
        )
        self._episodes: list[Episode] = []
        self._diagnostics: dict[str, list[float]] = collections.defaultdict(list)
        self._logged_at = (time.monotonic(), counters.env_steps, phases.phase_seconds())
        self._read_at = -float("inf")
        self._reading: Record = {}

    def run(self, save: Callable[[bool], None]) -> None:
        """Trains until the budget is spent or a callback returns True.

        `save(now)` is offered every consistent state, and takes it if `now` or if one is due.
        """
        settings, counters = self._settings, self._counters
        budget = settings.num_environment_steps
        if counters.env_steps >= budget:
            console.say("The run has spent its budget. Raise --num_environment_steps to go on.")
            if counters.eval_env_steps != counters.env_steps:  # it was stopped while evaluating
                self._log(with_evaluation=True)
            return
        self._warm_up(save)
        actor = self._compile(self._agent.collect_policy)
        progress = Progress("train", counters.env_steps, budget)
        self._logged_at = (time.monotonic(), counters.env_steps, phases.phase_seconds())
        is_first = True
        while counters.env_steps < budget:
            with phases.phase("collect"):
                experience, episodes = self._collector.collect(actor)
            with phases.phase("compile" if is_first else "train"):
                diagnostics = self._agent.update(experience, counters.env_steps / budget)
            self._episodes += episodes
            for name, value in diagnostics.items():
                self._diagnostics[name].append(value)
            counters.env_steps += settings.steps_per_rollout
            counters.iterations += 1

            is_last = counters.env_steps >= budget
            must_evaluate = is_last or self._crossed(self._eval_interval)
            if is_first or must_evaluate or self._crossed(settings.log_interval_steps):
                record = self._log(must_evaluate)
                wishes = [bool(call(dict(record), self._agent)) for call in self._callbacks]
                is_last |= bool(self._callbacks and self._team.total([any(wishes)])[0])
                progress.show(counters.env_steps, record, is_last)
            if is_last:
                return
            is_first = False
            save(False)

    def _evaluate(self) -> Record:
        """Scores the present policy, unless evaluation is off."""
        count, counters = self._settings.num_eval_episodes, self._counters
        if not count:
            return {}
        result = {}
        with phases.phase("evaluate"):
            if self._evaluator is not None and self._writer is not None:
                episodes = self._evaluator.run(count, lambda _: self._team.chief_is_busy())
                mean_return, mean_length = map(statistics.fmean, zip(*episodes, strict=True))
                result = {"eval_return": mean_return, "eval_length": mean_length}
                counters.eval_return, counters.eval_env_steps = mean_return, counters.env_steps
                console.say(
                    f"eval  at {counters.env_steps:,} steps: return {mean_return:,.5g} "
                    f"over {count} episode{'s' * (count > 1)}"
                )
                self._writer.keep_if_best(counters)
            self._team.wait_for_chief()
        return result

    def _compile(self, policy: Any) -> Actor:
        with phases.phase("compile"):
            return Actor(policy, self._batch_size, self._agent.suits_xla)

    def _warm_up(self, save: Callable[[bool], None]) -> None:
        counters, bonus = self._counters, self._agent.bonus
        if bonus is None or counters.env_steps or counters.warm_up_steps >= bonus.warm_up_steps:
            return
        actor = self._compile(self._agent.warm_up_policy)
        progress = Progress("warm-up", counters.warm_up_steps, bonus.warm_up_steps)
        compiling: contextlib.AbstractContextManager[None] = phases.phase("compile")
        with phases.phase("warm-up"):
            while counters.warm_up_steps < bonus.warm_up_steps:
                experience, _ = self._collector.collect(actor)
                with compiling:
                    self._agent.warm_up(experience)
                compiling = contextlib.nullcontext()
                counters.warm_up_steps += self._settings.steps_per_rollout
                is_last = counters.warm_up_steps >= bonus.warm_up_steps
                progress.show(counters.warm_up_steps, self._resources(), is_last)
                save(is_last)
        self._collector.reset()  # so that no reported episode is partly random

    def _crossed(self, interval: int) -> bool:
        """Whether the last rollout passed a multiple of `interval`."""
        return self._counters.env_steps % interval < self._settings.steps_per_rollout

    def _log(self, with_evaluation: bool) -> Record:
        counters = self._counters
        self._count_episodes()
        now, spent = time.monotonic(), phases.phase_seconds()
        since, steps_before, spent_before = self._logged_at
        self._logged_at = (now, counters.env_steps, spent)
        counters.wall_secs += now - since
        record = {
            "env_steps": counters.env_steps,
            "warm_up_steps": counters.warm_up_steps,
            "iterations": counters.iterations,
            "episodes": counters.episodes,
            "wall_secs": counters.wall_secs,
            "steps_per_sec": (counters.env_steps - steps_before) / max(now - since, 1e-9),
            **self._resources(),
            "graph_traces": self._agent.executor.trace_count(),
            "episode_return": _mean(counters.recent_returns),
            "episode_length": _mean(counters.recent_lengths),
            **{name: _mean(values) for name, values in self._diagnostics.items()},
            **{
                f"secs_{name}": seconds - spent_before.get(name, 0.0)
                for name, seconds in spent.items()
                if seconds > spent_before.get(name, 0.0)
            },
        }
        self._diagnostics.clear()
        if with_evaluation:  # last, so that the clock above says when these steps were reached
            record |= self._evaluate()
        if self._writer is not None:
            self._writer.log(record)
        return record

    def _count_episodes(self) -> None:
        """Moves every worker's new episodes into the window of recent ones."""
        counters, team = self._counters, self._team
        returns = [episode.raw_return for episode in self._episodes]
        lengths = [float(episode.length) for episode in self._episodes]
        self._episodes.clear()
        if team.size > 1:  # workers exchange totals, so each new episode counts as their mean
            count, *totals = team.total([len(returns), sum(returns), sum(lengths)])
            returns, lengths = ([total / max(count, 1)] * int(count) for total in totals)
        counters.episodes += len(returns)
        counters.recent_returns = (counters.recent_returns + returns)[-RECENT_EPISODES:]
        counters.recent_lengths = (counters.recent_lengths + lengths)[-RECENT_EPISODES:]

    def _resources(self) -> Record:
        """What the run holds: memory of all its processes, and the trainer's threads and files."""
        if time.monotonic() > self._read_at + _SECS_BETWEEN_RESOURCE_READINGS:
            self._read_at, process = time.monotonic(), psutil.Process()
            self._reading = {
                "rss_bytes": usage.tree_rss(),
                "threads": process.num_threads(),
                "open_files": process.num_handles() if psutil.WINDOWS else process.num_fds(),
            }
        return self._reading


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
