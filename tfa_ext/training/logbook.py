"""What follows an update: its record, any evaluation, the callbacks and the diagnoses."""

import collections
from collections.abc import Callable, Mapping, Sequence

from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext.acting.collector import Episode
from tfa_ext.agents.algorithm import Algorithm
from tfa_ext.reporting.progress import Progress
from tfa_ext.run_folder.checkpoints import Counters
from tfa_ext.run_folder.writer import RunWriter
from tfa_ext.supervision import phases
from tfa_ext.training.callbacks import Callback, call_each
from tfa_ext.training.chief import Workers
from tfa_ext.training.diagnoses import Diagnoser
from tfa_ext.training.metrics import Record, Recorder
from tfa_ext.training.scoring import Scorer
from tfa_ext.training.settings import Settings


class Logbook:
    """Writes records in order, each once it has its evaluation. Every worker makes the same calls.

    Only the chief has a `writer`, and a `scorer` unless evaluation is off.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        settings: Settings,
        counters: Counters,
        workers: Workers,
        scorer: Scorer | None,
        writer: RunWriter | None,
        callbacks: Sequence[Callback],
        diagnoser: Diagnoser,
    ) -> None:
        self._algorithm, self._settings, self._counters = algorithm, settings, counters
        self._workers, self._scorer, self._writer = workers, scorer, writer
        self._callbacks, self._diagnoser = callbacks, diagnoser
        self._recorder = Recorder(counters, workers)
        self._unwritten: collections.deque[Record] = collections.deque()

    @property
    def is_up_to_date(self) -> bool:
        """Whether every record so far is on disk, as a checkpoint needs."""
        return not self._unwritten

    def restart_clock(self) -> None:
        self._recorder.restart_clock()
        budget = self._settings.num_environment_steps
        self._progress = Progress("train", self._counters.env_steps, budget)

    def add(
        self,
        rollout: Trajectory,
        episodes: Sequence[Episode],
        diagnostics: Mapping[str, float],
        is_first: bool,
    ) -> bool:
        """Takes in an update whose steps have been counted. Returns whether it was the last."""
        settings, steps = self._settings, self._counters.env_steps
        self._recorder.add(episodes, diagnostics)
        self._diagnoser.hear(rollout)
        is_last = steps >= settings.num_environment_steps
        must_evaluate = is_last or self._has_crossed(settings.steps_between_evaluations)
        if is_first or must_evaluate or self._has_crossed(settings.log_interval_steps):
            record = self._new_record()
            if must_evaluate:
                self._score(lambda scorer: scorer.begin(record))
            wants_stop = call_each(self._callbacks, record, self._algorithm.agent)
            is_last |= bool(self._callbacks and self._workers.total([wants_stop])[0])
            if is_last:
                self._conclude(record, is_evaluated=must_evaluate)
            self._diagnoser.examine(record, is_last)
            self._progress.show(steps, record, is_last)
        self._write()
        return is_last

    def evaluate_initial_policy(self) -> None:
        """It may take a tenth as many steps as training."""
        if not self._counters.env_steps:
            budget = self._settings.num_environment_steps // 10
            self._score(lambda scorer: scorer.score_initial_policy(budget))

    def evaluate_last_policy(self) -> None:
        """For a run that has no step left to take."""
        self._conclude(self._new_record(), is_evaluated=False)

    def catch_up(self) -> None:
        """Waits for any evaluation that holds records back. No other worker waits with it."""
        if self._scorer is not None and not self.is_up_to_date:
            with phases.phase("evaluate"):
                self._scorer.wait()
            self._write()

    def close(self) -> None:
        """Gives up any evaluation that is under way, and writes every record."""
        if self._scorer is not None:
            self._scorer.close()
        self._write()

    def _new_record(self) -> Record:
        self._unwritten.append(self._recorder.record(self._algorithm.executor.trace_count()))
        return self._unwritten[-1]

    def _conclude(self, record: Record, is_evaluated: bool) -> None:
        if not is_evaluated:
            self._score(lambda scorer: scorer.begin(record))
        self._score(Scorer.conclude)

    def _score(self, job: Callable[[Scorer], None]) -> None:
        if self._settings.num_eval_episodes:
            with phases.phase("evaluate"):
                if self._scorer is not None:
                    job(self._scorer)
                self._workers.wait_for_chief()

    def _write(self) -> None:
        awaited = self._scorer.awaited_record() if self._scorer else None
        while self._unwritten and self._unwritten[0] is not awaited:
            record = self._unwritten.popleft()
            if self._writer is not None:
                self._writer.log(record)

    def _has_crossed(self, interval: int) -> bool:
        """Whether the last rollout passed a multiple of `interval`."""
        return self._counters.env_steps % interval < self._settings.steps_per_rollout
