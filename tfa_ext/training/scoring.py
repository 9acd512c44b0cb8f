"""Evaluates a run's policy, while training goes on if it can, and chooses the best."""

import concurrent.futures
import statistics
import threading
from collections.abc import Sequence

from tfa_ext import console
from tfa_ext.acting.collector import Episode
from tfa_ext.reporting import intervals
from tfa_ext.reporting.run_files import EVAL_INFO
from tfa_ext.run_folder.checkpoints import Counters
from tfa_ext.run_folder.writer import RunWriter
from tfa_ext.supervision import phases
from tfa_ext.training.chief import Workers
from tfa_ext.training.evaluation import Evaluator
from tfa_ext.training.metrics import Record, info_means

_MOST_ROUNDS = 3  # of the best policy against the last
_Outcome = tuple[list[Episode], float | None]  # with the policy's score, if it is the new best


class Scorer:
    """The highest of many noisy scores is mostly luck, so a best must hold up on fresh episodes.

    Args:
        count: The episodes in an evaluation.
        overlaps: Whether they are played in a thread. The evaluator must then have its own weights.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        count: int,
        counters: Counters,
        writer: RunWriter,
        workers: Workers,
        overlaps: bool,
    ) -> None:
        self._evaluator, self._count, self._counters = evaluator, count, counters
        self._writer, self._workers = writer, workers
        self._thread = concurrent.futures.ThreadPoolExecutor(1) if overlaps else None
        self._is_closed = threading.Event()
        self._playing: concurrent.futures.Future[_Outcome] | None = None

    def begin(self, record: Record) -> None:
        """Evaluates the policy as it is now, and adds the result to `record`."""
        self.wait()
        self._record = record
        self._writer.nominate()
        self._evaluator.take_policy(self._counters.recent_lengths)
        if self._thread is None:
            self._enter(*self._challenge(self._writer.best_return))
        else:
            self._playing = self._thread.submit(self._challenge, self._writer.best_return)

    def score_initial_policy(self, budget: int) -> None:
        """It only starts the curves, so it gets `budget` steps at most and is never the best."""
        self._evaluator.take_policy(())
        if episodes := self._evaluator.run_briefly(self._count, budget, self._on_step):
            self._counters.initial_eval = _metrics(episodes)

    def awaited_record(self) -> Record | None:
        """The record whose evaluation is still being played, if any."""
        if self._playing is not None and self._playing.done():
            self.wait()
        return self._record if self._playing else None

    def conclude(self) -> None:
        """Makes the policy that was evaluated last the best, unless the best clearly beats it."""
        self.wait()
        score = self._record["eval_return"]
        self._counters.forget_evaluation()  # so that a run which is stopped here does it again
        if self._is_new_best:
            must_promote = score != self._writer.best_return  # nothing has selected the last score
        else:
            must_promote = not self._best_is_clearly_better()
        if must_promote:
            self._writer.promote(score)
        self._counters.eval_return, self._counters.eval_env_steps = score, self._counters.env_steps

    def close(self) -> None:
        self._is_closed.set()
        self._playing = None
        if self._thread is not None:
            self._thread.shutdown()

    def wait(self) -> None:
        """It reports no progress of its own, so the watchdog notices an evaluation that hangs."""
        if self._playing is not None:
            while concurrent.futures.wait([self._playing], 0.1).not_done:
                phases.check_stop()
            playing, self._playing = self._playing, None
            self._enter(*playing.result())

    def _challenge(self, best: float | None) -> _Outcome:
        episodes = self._play()
        if best is None:  # nothing has selected the first
            return episodes, _mean_return(episodes)
        if _mean_return(episodes) > best and (fresh := _mean_return(self._play())) > best:
            return episodes, fresh
        return episodes, None

    def _enter(self, episodes: Sequence[Episode], best_score: float | None) -> None:
        steps, score = self._record["env_steps"], _mean_return(episodes)
        self._record |= _metrics(episodes)
        self._counters.eval_actions = self._evaluator.actions.histograms()
        self._counters.eval_return, self._counters.eval_env_steps = score, steps
        over = console.format_count(self._count, "episode")
        console.say(f"eval  at {steps:,} steps: return {score:,.5g} over {over}")
        self._is_new_best = best_score is not None
        if best_score is not None:
            self._writer.promote(best_score)

    def _best_is_clearly_better(self) -> bool:
        of_last: list[float] = []
        of_best: list[float] = []
        for _ in range(_MOST_ROUNDS):
            with self._writer.weights_of_best():
                of_best += self._fresh_returns()
            of_last += self._fresh_returns()
            lead = statistics.fmean(of_best) - statistics.fmean(of_last)
            if lead <= 0 or lead > 2 * intervals.standard_error(of_best, of_last):
                return lead > 0
        return False

    def _fresh_returns(self) -> list[float]:
        self._evaluator.take_policy(self._counters.recent_lengths)
        return [each.raw_return for each in self._play()]

    def _play(self) -> list[Episode]:
        return self._evaluator.run(self._count, self._on_step)

    def _on_step(self, *_: object) -> None:
        if self._is_closed.is_set():
            raise concurrent.futures.CancelledError
        self._workers.chief_is_busy()


def _metrics(episodes: Sequence[Episode]) -> Record:
    return {
        "eval_return": _mean_return(episodes),
        "eval_length": statistics.fmean(each.length for each in episodes),
        **info_means(EVAL_INFO, [each.info for each in episodes]),
    }


def _mean_return(episodes: Sequence[Episode]) -> float:
    return statistics.fmean(each.raw_return for each in episodes)
