"""One run, from its settings to its last save."""

import contextlib
import dataclasses
import math
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from tfa_ext import console, errors, specs
from tfa_ext.agents.algorithm import RolloutShape
from tfa_ext.configuration import unused
from tfa_ext.configuration.bindings import Bindings
from tfa_ext.environments.batched import BatchedEnvironment, misfit
from tfa_ext.environments.loading import EnvironmentInfo, load_environment
from tfa_ext.environments.notices import notify
from tfa_ext.reporting import run_files
from tfa_ext.run_folder import replay_files
from tfa_ext.run_folder.atomic import WriteError
from tfa_ext.run_folder.checkpoints import Checkpoints, Counters
from tfa_ext.run_folder.history import Difference, Setup
from tfa_ext.run_folder.lock import lock_folder
from tfa_ext.run_folder.policy_export import PolicyExporter
from tfa_ext.run_folder.writer import RunWriter
from tfa_ext.supervision import phases
from tfa_ext.supervision.memory import limits, usage
from tfa_ext.supervision.watch import Watching
from tfa_ext.training import build, evaluation, hardware, resuming
from tfa_ext.training.callbacks import Callback
from tfa_ext.training.chief import Workers
from tfa_ext.training.diagnoses import Diagnoser
from tfa_ext.training.evaluation import Evaluator
from tfa_ext.training.guide import Guide
from tfa_ext.training.logbook import Logbook
from tfa_ext.training.loop import Loop
from tfa_ext.training.memory_plan import MemoryPlan
from tfa_ext.training.policy_copy import PolicyCopy
from tfa_ext.training.scoring import Scorer
from tfa_ext.training.settings import EVAL_ENVIRONMENT, Settings


class Run:
    """Construction builds the agent and the plan, and writes nothing. Then `start` and `train`."""

    def __init__(
        self,
        settings: Settings,
        info: EnvironmentInfo,
        bindings: Bindings,
        chosen: hardware.Hardware,
        workers: Workers,
    ) -> None:
        self.settings, self._info, self._bindings = settings, info, bindings
        self._hardware, self._workers = chosen, workers
        if settings.num_parallel_environments % workers.size:
            wanted = f"a multiple of the {workers.size} workers, which share them"
            setting = "train_eval.num_parallel_environments"
            raise errors.refuse(setting, settings.num_parallel_environments, wanted)
        self._num_envs = settings.num_parallel_environments // workers.size
        self._eval_info = eval_info = evaluation.look_at_environment(settings, info)
        if settings.num_eval_episodes:
            self._eval_limit = evaluation.step_limit(settings, eval_info)
        else:
            apart = (*EVAL_ENVIRONMENT, "train_eval.eval_on_training_env")
            unused.declare("it does not evaluate", *apart)
        tf_keras.utils.set_random_seed(settings.random_seed)  # Python's, NumPy's and TensorFlow's
        with self._hardware.strategy.scope():
            self.algorithm = algorithm = build.build_algorithm(settings, info)
        if workers.index:  # or every worker's environments would draw the same global numbers
            random.seed(f"{settings.random_seed} {workers.index}")
            np.random.seed([settings.random_seed, workers.index])
        self.counters = Counters()
        self.summary: dict[str, Any] = {}
        self._evaluator: Evaluator | None = None
        self._can_overlap = False
        self._writer: RunWriter | None = None

        self._guide = Guide(algorithm, info, settings) if settings.uses_saved_states else None
        others = [self._guide.memory()] if self._guide else []
        self._plan = MemoryPlan(algorithm, info, settings, self._hardware, eval_info, others)
        shape = RolloutShape(self._num_envs, settings.rollout_length)
        algorithm.allocate(shape, self._plan.chunking)
        self._check_disk(replaces=True)
        if algorithm.chunk_setting:
            bindings.record(algorithm.chunk_setting, self._plan.chunking.size)
        bindings.record("train_eval.num_threads", self._hardware.num_threads)
        bindings.record("train_eval.dry_run", False)
        self._announce()

    @property
    def root_dir(self) -> Path:
        """Where the run is now, which is elsewhere if its folder was moved."""
        return self._writer.root if self._writer else self.settings.root_dir

    @property
    def planned_peak_bytes(self) -> int:
        return self._plan.total

    def settings_in_force(self) -> dict[str, str]:
        """The text of each, as a checkpoint records it."""
        values = self._bindings.operative_values()
        values["train_eval.env_name"] = repr(self._info.env_id)
        for argument in ("env_kwargs", "wrappers", "max_episode_steps", "action_repeat", "backend"):
            name = f"load_environment.{argument}"
            values[name] = self._bindings.text(name)
        return values

    def rehearse(self) -> None:
        """The end of a dry run: checks what the run would start from, and shows the protocol."""
        settings, setup = self.settings, self._in_force()
        variables = self.algorithm.state_variables()
        if settings.root_dir and (folder := Checkpoints(settings.root_dir / "checkpoints")).exist():
            resuming.read(variables, settings, setup, folder)
        else:
            resuming.start_from_other_run(variables, settings, setup)
        with contextlib.ExitStack() as stack:
            self._describe(self._load(stack, min(2, self._num_envs), 0, 0))

    def start(self, watching: Watching, stack: contextlib.ExitStack) -> None:
        """Restores any earlier state, and opens the environments and the folder on `stack`."""
        settings, workers, self._watching = self.settings, self._workers, watching
        checkpoints = Checkpoints(settings.root_dir / "checkpoints")
        folder = stack.enter_context(lock_folder(settings.root_dir)) if workers.is_chief else None
        state, self._setup = self.algorithm.state_variables(), self._in_force()
        self.counters, self._history = resuming.restore(
            state, settings, self._setup, checkpoints, workers
        )
        self._difference, self._has_adopted = Difference(self._history.setup, self._setup), False
        watching.configure(planned_peak_bytes=self._plan.total)
        is_same_task = not self._difference.of_the_task  # else the stored rewards are not its own
        if not is_same_task:
            self._check_disk(replaces=False)
        replay = self._restore_replay(folder.path if folder and is_same_task else None)
        size, first = self._num_envs // self._num_groups, workers.index * self._num_envs
        self._groups = [
            self._load(stack, size, 0, first + i * size) for i in range(self._num_groups)
        ]
        self._describe(self._groups[0])
        if folder is None:
            return
        if settings.num_eval_episodes:
            self._open_evaluation(stack)
        folder.follow()  # loading many games takes long enough for it to have moved
        checkpoints.folder = folder.path / "checkpoints"
        exporter, keep = PolicyExporter(self.algorithm, self._info), settings.keep_checkpoints
        self._writer = stack.enter_context(
            RunWriter(folder, checkpoints, exporter, state, self._history, keep, replay)
        )
        self._begin(self._writer)
        if self._guide:
            self._guide.start(self.counters, lambda: self.root_dir)

    def train(self, callbacks: Sequence[Callback]) -> None:
        """Runs the loop. However it ends, the work is saved if it can be."""
        if self.settings.dry_run:
            return
        self._saved_at, self._steps_saved = time.monotonic(), self._steps_taken
        try:
            self._logbook = self._open_logbook(callbacks)
            if self._is_spent:
                self._finish_without_training()
            else:
                loop = Loop(self.algorithm, self._groups, self.settings, self.counters, self._guide)
                with contextlib.closing(self._logbook):
                    self._logbook.evaluate_initial_policy()
                    loop.run(self._logbook, self._adopt, self._save_if_due)
                self._save("finished")
            if self._writer is not None:
                self._writer.check_up_to_date()
        except BaseException as error:
            self._save_after(error)
            raise

    def _open_evaluation(self, stack: contextlib.ExitStack) -> None:
        settings, count = self.settings, self.settings.num_eval_environments
        try:
            env = self._load(stack, count, 1, 0) if count else self._groups[0]
        except errors.Error as error:
            raise errors.ConfigError(
                "Evaluation makes environments of its own beside those of training, and these "
                "could not be made. If yours allows no second instance, add "
                f"--gin_param=train_eval.eval_on_training_env=True.\n{error}",
                "train_eval.num_eval_episodes",
            ) from error
        if settings.evaluates_elsewhere:
            console.say(f"Evaluation on {env.protocol}")
        policy = self.algorithm.policy("greedy" if settings.eval_greedy else "sample")
        is_alone = self._hardware.strategy.num_replicas_in_sync == 1
        if count and is_alone and evaluation.runs_outside_python(self._eval_info):
            policy, self._can_overlap = PolicyCopy(policy, env.batch_size), limits.cpu_limit() > 1
        self._evaluator = Evaluator(policy, env, self._eval_limit)

    def _open_logbook(self, callbacks: Sequence[Callback]) -> Logbook:
        settings, counters, workers = self.settings, self.counters, self._workers
        scorer, algorithm, writer = None, self.algorithm, self._writer
        if self._evaluator is not None and writer is not None:
            # A callback gets each score together with the agent that earned it.
            overlaps, count = self._can_overlap and not callbacks, settings.num_eval_episodes
            scorer = Scorer(self._evaluator, count, counters, writer, workers, overlaps)
        diagnoser = Diagnoser(
            counters,
            settings.num_environment_steps,
            self._setup.settings,
            algorithm.agent.action_spec,
            workers,
            [each for each in algorithm.policy("greedy").variables() if each.trainable],
            is_new_task=bool(self._difference.of_the_task),
        )
        return Logbook(algorithm, settings, counters, workers, scorer, writer, callbacks, diagnoser)

    @property
    def _num_groups(self) -> int:
        """Two gain where one can step in threads while the policy looks at the other's images."""
        has_image = any(map(specs.is_image, tf.nest.flatten(self._info.specs[0])))
        is_apart = self._info.definition.runs_in_threads and has_image
        is_apart &= not self.settings.eval_on_training_env
        return 2 if is_apart and self._num_envs % 2 == 0 else 1

    def _in_force(self) -> Setup:
        objects = {f"object.{name}": f"<{x}>" for name, x in self._bindings.objects().items()}
        eval_task = self._eval_info.task if self.settings.evaluates_elsewhere else None
        settings = self.settings_in_force() | objects
        return Setup(settings, self._info.task, eval_task, resuming.meaning_of_spaces(self._info))

    @property
    def _is_spent(self) -> bool:
        return self.counters.env_steps >= self.settings.num_environment_steps

    def _finish_without_training(self) -> None:
        """Evaluates the last policy if that is still to do. Else the folder stays as it is."""
        console.say("The run has spent its budget. Raise --num_environment_steps to go on.")
        counters = self.counters
        is_scored = counters.eval_env_steps == counters.env_steps
        if self.settings.num_eval_episodes and (self._difference.of_evaluating or not is_scored):
            self._adopt()
            with contextlib.closing(self._logbook):
                self._logbook.evaluate_last_policy()
            self._save("finished")
        elif self._writer and (summary := self._writer.finished_summary()):
            self.summary = summary
        else:
            self._summarize("finished")

    def _adopt(self) -> None:
        """Enters the setup in the run's record, the first time that it has been used."""
        if self._has_adopted:
            return
        self._has_adopted, difference = True, self._difference
        self._history.adopt(self._setup, self.counters.env_steps, self._steps_taken > 0)
        if difference.of_the_scores:
            self.counters.forget_evaluation()
        if difference.of_the_task:
            self.counters.forget_episodes()
        if self._writer is not None:
            self._writer.adopt(difference)
        if difference.names:  # so that the newest checkpoint soon agrees with the configuration
            self._saved_at = -math.inf

    def _describe(self, env: BatchedEnvironment) -> None:
        console.say(f"Environment {env.protocol}")
        if self._info.gains_from_envpool:
            notify(
                "MiniGrid trains faster in EnvPool. Run `pip install envpool`, and add "
                "--gin_param=\"load_environment.backend='envpool'\"."
            )

    def _announce(self) -> None:
        settings, chosen = self.settings, self._hardware
        threads, replicas = chosen.num_threads, chosen.strategy.num_replicas_in_sync
        console.say(
            f"Device: {chosen.device}, {console.format_count(threads, 'thread')}, "
            f"{settings.precision}{' with TF32 products' * chosen.has_tf32}"
            + (f", {replicas} replicas" if replicas > 1 else "")
        )
        console.say(self.algorithm.describe())
        console.say(
            f"{settings.num_environment_steps:,} steps in rollouts of "
            f"{settings.num_parallel_environments} x {settings.rollout_length}, "
            f"chunks of {self._plan.chunking.size}"
        )
        if self._guide:
            console.say("Saved states are used in training. All scores are from the true start.")
        console.say(self._plan.describe())

    def _check_disk(self, replaces: bool) -> None:
        settings, algorithm = self.settings, self.algorithm
        if algorithm.replay is not None and self._workers.is_chief and settings.root_dir:
            steps = settings.num_environment_steps + algorithm.warm_up_steps
            replay_files.check_disk(algorithm.replay, settings.root_dir, steps, replaces)

    def _restore_replay(self, root: Path | None) -> replay_files.ReplayFiles | None:
        if self.algorithm.replay is None:
            return None
        files = replay_files.ReplayFiles(self.algorithm.replay)
        num_envs, share = self.settings.num_parallel_environments, self._workers.bytes_from_chief
        files.restore(root, num_envs, share, has_bonus=self.algorithm.bonus is not None)
        return files

    def _load(
        self, stack: contextlib.ExitStack, count: int, stream: int, first_index: int
    ) -> BatchedEnvironment:
        """Each use, and each resumption, gets environment seeds of its own."""
        seed, done = self.settings.random_seed, self._steps_taken
        if stream or done:
            seed = int(np.random.SeedSequence([seed, stream, done]).generate_state(1)[0])
        which = {"env_name": self.settings.env_name}
        which |= evaluation.environment_of(self.settings) if stream else {}
        if self._guide and not stream:
            env = self._guide.open(count, seed, first_index)
        else:
            env = load_environment(**which, num_envs=count, seed=seed, first_index=first_index)

        @stack.callback
        def close() -> None:
            with phases.phase("close"):
                env.close()

        if difference := misfit((env.observation_spec(), env.action_spec()), self._info.specs):
            raise errors.ConfigError(
                f"A batch of the environment is not like one copy of it: its {difference}. If "
                "that is its vector entry point, set load_environment.backend = 'single'."
            )
        return env

    def _begin(self, writer: RunWriter) -> None:
        try:
            writer.begin(self.counters, self._bindings.operative_text())
            if not self._is_spent:
                self._summarize("running")
        except WriteError as error:  # nothing has been trained yet
            raise errors.ConfigError(str(error), "train_eval.root_dir") from error

    def _save_if_due(self, now: bool) -> None:
        """An evaluation under way puts a checkpoint off, by one more interval at most."""
        age, interval = time.monotonic() - self._saved_at, self.settings.checkpoint_interval_secs
        if age >= 2 * interval:
            self._logbook.catch_up()
        if now or (age >= interval and self._logbook.is_up_to_date):
            self._save("running")
        elif self._writer is not None:
            self._writer.keep_up()

    def _save(self, status: str) -> None:
        if self._writer is not None:
            self._writer.save()
        self._summarize(status)
        self._saved_at, self._steps_saved = time.monotonic(), self._steps_taken

    def _save_after(self, error: BaseException) -> None:
        """Updates are applied whole or not at all, so the agent is sound whatever went wrong."""
        by_signal = isinstance(error, KeyboardInterrupt) or getattr(error, "signal_number", None)
        status = "interrupted" if by_signal else "failed"
        message = str(error) or type(error).__name__
        # Retries that get nowhere must not push the earlier checkpoints out.
        has_news = self._steps_taken != self._steps_saved and not isinstance(error, WriteError)
        if self._writer is not None and has_news:
            with _reported():
                self._writer.save()
                console.say(
                    f"Saved at {self.counters.env_steps:,} steps. The same command resumes."
                )
        with _reported():
            self._summarize(status, message)

    @property
    def _steps_taken(self) -> int:
        return self.counters.env_steps + self.counters.warm_up_steps

    def _summarize(self, status: str, error: str | None = None) -> None:
        counters = dataclasses.asdict(self.counters)
        self.summary = {
            "status": status,
            "error": error,
            "algorithm": self.settings.algorithm,
            "env_name": self._info.env_id,
            **{name: value for name, value in counters.items() if not name.startswith("recent_")},
            "peak_rss_bytes": usage.peak_tree_rss(),
            "planned_peak_bytes": self._plan.total,
            "memory_plan": self._plan.items,
            "versions": self.summary.get("versions") or hardware.versions(),
            "hardware": self.summary.get("hardware") or self._hardware.describe(),
        }
        if self._writer is not None:
            self.summary = self._writer.summarize(self.summary)
            self._watching.on_abort(self._writer.root / run_files.SUMMARY)


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    """Prints an error that comes on top of another, so that the first is the one raised."""
    try:
        yield
    except errors.TrainingError as error:
        console.warn(f"Error: {error}")
