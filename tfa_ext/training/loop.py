"""The one training loop: warm up, then collect, update, evaluate, log and save."""

import contextlib
import statistics
from collections.abc import Callable, Sequence

from tf_agents.environments.py_environment import PyEnvironment

from tfa_ext import console, errors
from tfa_ext.agents.algorithm import Algorithm, Mode
from tfa_ext.reporting.progress import Progress
from tfa_ext.reporting.run_files import EVAL_INFO
from tfa_ext.rollout.actor import Actor
from tfa_ext.rollout.collector import Collector
from tfa_ext.run_folder.checkpoints import Counters
from tfa_ext.run_folder.writer import RunWriter
from tfa_ext.supervision import phases
from tfa_ext.training.callbacks import Callback, call_each
from tfa_ext.training.chief import Workers
from tfa_ext.training.diagnoses import Diagnoser
from tfa_ext.training.evaluation import Evaluator
from tfa_ext.training.metrics import Record, Recorder, info_means
from tfa_ext.training.pace import Pace
from tfa_ext.training.settings import Settings


class Loop:
    """Trains any `Algorithm`. Only the chief has a `writer` and an `evaluator`."""

    def __init__(
        self,
        algorithm: Algorithm,
        env: PyEnvironment,
        settings: Settings,
        counters: Counters,
        workers: Workers,
        evaluator: Evaluator | None,
        writer: RunWriter | None,
        callbacks: Sequence[Callback],
        diagnoser: Diagnoser,
    ) -> None:
        self._algorithm, self._settings, self._counters = algorithm, settings, counters
        self._workers, self._evaluator, self._writer = workers, evaluator, writer
        self._callbacks, self._batch_size = callbacks, env.batch_size
        self._collector = Collector(env, algorithm.agent.collect_data_spec, settings.rollout_length)
        self._recorder, self._diagnoser = Recorder(counters, workers), diagnoser
        self._eval_interval = settings.eval_interval_steps or max(
            settings.num_environment_steps // 10, 10 * settings.steps_per_rollout
        )
        self._state_names = set(algorithm.state_variables())

    def run(self, adopt: Callable[[], None], save: Callable[[bool], None]) -> None:
        """Trains until the budget is spent or a callback returns True.

        `adopt()` is called when a rollout has been learnt from, before its steps are counted.
        `save(now)` is offered every consistent state, and takes it if `now` or if one is due.
        """
        settings, counters = self._settings, self._counters
        budget = settings.num_environment_steps
        pace = Pace(counters, budget)
        self._warm_up(adopt, save)
        actor = self._compile("collect")
        progress = Progress("train", counters.env_steps, budget)
        self._recorder.restart_clock()
        is_first = True
        while counters.env_steps < budget:
            with phases.phase("collect"):
                rollout, episodes = self._collector.collect(actor)
            with phases.phase("compile" if is_first else "train"):
                diagnostics = self._algorithm.learn(rollout, pace.progress, pace.annealing)
            if is_first:
                self._refuse_late_state()
            adopt()
            self._recorder.add(episodes, diagnostics)
            self._diagnoser.hear(rollout)
            counters.env_steps += settings.steps_per_rollout
            counters.iterations += 1
            pace.note()

            is_last = counters.env_steps >= budget
            must_evaluate = is_last or self._crossed(self._eval_interval)
            if is_first or must_evaluate or self._crossed(settings.log_interval_steps):
                record, wants_stop = self._log(must_evaluate, self._callbacks)
                is_last |= wants_stop
                self._diagnoser.examine(record)
                progress.show(counters.env_steps, record, is_last)
            if is_last:
                return
            is_first = False
            save(False)

    def evaluate(self) -> None:
        """Scores and logs the policy as it stands, without training."""
        self._log(with_evaluation=True, callbacks=())

    def _warm_up(self, adopt: Callable[[], None], save: Callable[[bool], None]) -> None:
        counters, wanted = self._counters, self._algorithm.warm_up_steps
        if counters.env_steps or counters.warm_up_steps >= wanted:
            return
        actor = self._compile("warm_up")
        per_rollout = self._settings.steps_per_rollout
        wanted += -wanted % per_rollout
        progress = Progress("warm-up", counters.warm_up_steps, wanted)
        compiling: contextlib.AbstractContextManager[None] = phases.phase("compile")
        with phases.phase("warm-up"):
            while counters.warm_up_steps < wanted:
                rollout, _ = self._collector.collect(actor)
                with compiling:
                    self._algorithm.warm_up(rollout)
                compiling = contextlib.nullcontext()
                adopt()
                counters.warm_up_steps += per_rollout
                is_last = counters.warm_up_steps >= wanted
                progress.show(counters.warm_up_steps, self._recorder.resources(), is_last)
                save(is_last)
        self._collector.reset()  # so that no reported episode is partly random

    def _log(self, with_evaluation: bool, callbacks: Sequence[Callback]) -> tuple[Record, bool]:
        """Returns the record, and whether any worker's callback asked to stop."""
        record = self._recorder.record(self._algorithm.executor.trace_count())
        if with_evaluation:  # last, so that the record's clock says when these steps were reached
            record |= self._evaluate()
        try:
            wants_stop = call_each(callbacks, record, self._algorithm.agent)
            wants_stop = bool(callbacks and self._workers.total([wants_stop])[0])
            if wants_stop and not with_evaluation:
                record |= self._evaluate()
        finally:
            if self._writer is not None:
                self._writer.log(record)
        return record, wants_stop

    def _evaluate(self) -> Record:
        """Scores the present policy, unless evaluation is off."""
        count, counters = self._settings.num_eval_episodes, self._counters
        if not count:
            return {}
        result = {}
        with phases.phase("evaluate"):
            if self._evaluator is not None and self._writer is not None:
                episodes = self._evaluator.run(count, lambda *_: self._workers.chief_is_busy())
                returns, lengths, infos = zip(*episodes, strict=True)
                mean_return = statistics.fmean(returns)
                result = {"eval_return": mean_return, "eval_length": statistics.fmean(lengths)}
                result |= info_means(EVAL_INFO, infos)
                counters.eval_return, counters.eval_env_steps = mean_return, counters.env_steps
                console.say(
                    f"eval  at {counters.env_steps:,} steps: return {mean_return:,.5g} "
                    f"over {count} episode{'s' * (count > 1)}"
                )
                self._writer.keep_if_best()
            self._workers.wait_for_chief()
        return result

    def _compile(self, mode: Mode) -> Actor:
        policy = self._algorithm.policy(mode)
        with phases.phase("compile"):
            return Actor(policy, self._batch_size, policy.suits_xla)

    def _refuse_late_state(self) -> None:
        if late := sorted(self._algorithm.state_variables().keys() - self._state_names):
            raise errors.TrainingError(
                f"{', '.join(late[:3])} did not exist when the run began, so resuming could not "
                "restore it. Create every variable and array in `build` or `__init__`: call each "
                "Keras layer once there, and `build` each optimiser."
            )

    def _crossed(self, interval: int) -> bool:
        """Whether the last rollout passed a multiple of `interval`."""
        return self._counters.env_steps % interval < self._settings.steps_per_rollout
