"""The one training loop: warm up, then collect, update, log and save."""

import contextlib
from collections.abc import Callable, Sequence

from tf_agents.environments.py_environment import PyEnvironment

from tfa_ext import errors
from tfa_ext.acting.collector import Collector
from tfa_ext.agents.algorithm import Algorithm
from tfa_ext.reporting.progress import Progress
from tfa_ext.run_folder.checkpoints import Counters
from tfa_ext.supervision import phases
from tfa_ext.training.guide import Guide
from tfa_ext.training.logbook import Logbook
from tfa_ext.training.pace import Pace
from tfa_ext.training.settings import Settings


class Loop:
    """Trains any `Algorithm`."""

    def __init__(
        self,
        algorithm: Algorithm,
        groups: Sequence[PyEnvironment],
        settings: Settings,
        counters: Counters,
        guide: Guide | None = None,
    ) -> None:
        self._guide = guide
        self._algorithm, self._settings, self._counters = algorithm, settings, counters
        self._collector = Collector(
            groups, algorithm.agent.collect_data_spec, settings.rollout_length
        )
        self._state_names = set(algorithm.state_variables())

    def run(
        self, logbook: Logbook, adopt: Callable[[], None], save: Callable[[bool], None]
    ) -> None:
        """Trains until the budget is spent or a callback returns True.

        `adopt()` is called when a rollout has been learnt from, before its steps are counted.
        `save(now)` is offered every consistent state, and takes it if `now` or if one is due.
        """
        settings, counters, guide = self._settings, self._counters, self._guide
        self._warm_up(adopt, save)
        if guide:
            guide.prepare()
        pace = Pace(counters, settings.num_environment_steps)
        self._collector.start(self._algorithm.policy("collect"))  # no episode is partly random
        logbook.restart_clock()
        is_first = True
        while True:
            with phases.phase("collect"):
                rollout, episodes = self._collector.collect()
            with phases.phase("compile" if is_first else "train"):
                diagnostics = self._algorithm.learn(rollout, pace.progress, pace.annealing)
                diagnostics |= guide.teach(pace.annealing) if guide else {}
            if is_first:
                self._refuse_late_state()
            adopt()
            counters.env_steps += settings.steps_per_rollout
            counters.iterations += 1
            pace.note()
            if logbook.add(rollout, episodes, diagnostics, is_first):
                return
            if settings.eval_on_training_env and counters.eval_env_steps == counters.env_steps:
                self._collector.restart()
            is_first = False
            save(bool(guide and guide.prepare()))

    def _warm_up(self, adopt: Callable[[], None], save: Callable[[bool], None]) -> None:
        counters, wanted = self._counters, self._algorithm.warm_up_steps
        if counters.env_steps or counters.warm_up_steps >= wanted:
            return
        self._collector.start(self._algorithm.policy("warm_up"))
        per_rollout = self._settings.steps_per_rollout
        wanted += -wanted % per_rollout
        progress = Progress("warm-up", counters.warm_up_steps, wanted)
        compiling: contextlib.AbstractContextManager[None] = phases.phase("compile")
        with phases.phase("warm-up"):
            while counters.warm_up_steps < wanted:
                rollout, _ = self._collector.collect()
                with compiling:
                    self._algorithm.warm_up(rollout)
                compiling = contextlib.nullcontext()
                adopt()
                counters.warm_up_steps += per_rollout
                is_last = counters.warm_up_steps >= wanted
                progress.show(counters.warm_up_steps, {}, is_last)
                save(is_last)

    def _refuse_late_state(self) -> None:
        if late := sorted(self._algorithm.state_variables().keys() - self._state_names):
            raise errors.TrainingError(
                f"{', '.join(late[:3])} did not exist when the run began, so resuming could not "
                "restore it. Create every variable and array in `build` or `__init__`: call each "
                "Keras layer once there, and `build` each optimiser."
            )
