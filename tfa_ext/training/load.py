"""Gives a stored run back: its agent, its environment, and actions for raw observations."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import tensorflow as tf
from tf_agents.agents.tf_agent import TFAgent

from tfa_ext import compat, console, errors
from tfa_ext.acting.actor import Actor
from tfa_ext.agents.algorithm import Algorithm, Mode
from tfa_ext.algorithms import ALIASES
from tfa_ext.configuration import files, gin_internals, names, received, saved, unused
from tfa_ext.configuration.bindings import Bindings, run_bindings
from tfa_ext.environments import source
from tfa_ext.environments.loading import EnvironmentInfo
from tfa_ext.environments.spaces import fields, stacking
from tfa_ext.reporting import run_files
from tfa_ext.run_folder import restoring
from tfa_ext.run_folder.checkpoints import Checkpoints, Counters
from tfa_ext.training import build, hardware
from tfa_ext.training.settings import Settings

GinParam = str | Iterable[str] | Mapping[str, Any]


class Restored(NamedTuple):
    algorithm: Algorithm
    settings: Settings
    info: EnvironmentInfo
    policy: str  # 'best' or 'latest'
    counters: Counters
    changed: list[str]  # the settings to which `gin_param` gives another value than the run had


@contextlib.contextmanager
def restored(root: Path, policy: str, gin_param: GinParam = ()) -> Iterator[Restored]:
    """Rebuilds a run's algorithm from its folder. The block runs under its gin bindings alone."""
    run_files.check_is_run(root)
    checkpoints = Checkpoints(root / "checkpoints")
    snapshot = checkpoints.best() if policy == "best" else None
    if snapshot is None:
        if policy == "best":
            console.warn("Notice: this run has no evaluated policy, so the latest is taken.")
        policy, snapshot = "latest", checkpoints.latest()
    own = {"root_dir": root, "num_devices": 1, "num_threads": None}
    params = [gin_param] if isinstance(gin_param, str) else gin_param
    config = root / run_files.CONFIG
    with gin_internals.starting_from({}), run_bindings(ALIASES) as bindings:
        bindings.hide_code(root)
        settings = build.read_sources(bindings, build.Sources([], params, own), config)
        chosen = hardware.choose_hardware(settings, None)
        info = build.look_at_environment(bindings, settings)
        build.settle(bindings, settings)
        with chosen.scope():
            algorithm = build.build_algorithm(settings, info)
        # A setting that the run had may be given again, though only training would use it.
        refusals = build.find_unused(bindings, settings).refusals
        had = saved.settings(files.read_text(config))
        unused.refuse(why for name, why in refusals.items() if name not in had)
        restoring.restore(snapshot, algorithm.state_variables())
        changed = _changed(bindings, had)
        yield Restored(algorithm, settings, info, policy, snapshot.counters, changed)


def _changed(bindings: Bindings, had: Mapping[str, str]) -> list[str]:
    given = {
        names.name_of(key): repr(binding.value)
        for key, binding in bindings.table.in_force.items()
        if binding.source.is_users and binding.origin.startswith("gin_param")
    }
    return sorted(name for name, text in given.items() if had.get(name) != text)


def load(
    root_dir: str | os.PathLike[str], policy: str = "best", *, gin_param: GinParam = ()
) -> "TrainedRun":
    """Returns the run in `root_dir`. It changes nothing on disk, in gin or in any random stream.

    Args:
        root_dir: A run folder. No code is imported from it, so it may be anyone's.
        policy: 'best' for the checkpoint that evaluated best, or 'latest'.
        gin_param: Bindings on top of the saved ones, such as the Python objects that it was given,
            or an `import` of a package whose functions it may call.
    """
    errors.check_choice("policy", policy, ("best", "latest"))
    root = Path(root_dir).expanduser().absolute()
    with compat.random_state_kept(), restored(root, policy, gin_param) as run:
        return TrainedRun(run, gin_internals.copy(gin_internals.BOUND))


class TrainedRun:
    """What `load` returns. It plays one episode at a time.

    Attributes:
        agent: The trained agent, with its bonus.
        env_steps: How long it had trained.
    """

    def __init__(self, run: Restored, bound: gin_internals.Table) -> None:
        self.agent: TFAgent = run.algorithm.agent
        self.env_steps = run.counters.env_steps
        self._run, self._bound, self._layout = run, bound, run.info.layout
        self._forms = run.info.raw_forms
        self._actors: dict[Mode, Actor] = {}
        self._last_seen: tuple[Any, Mapping[str, Any]] = (None, {})
        self.reset(int(np.random.SeedSequence().generate_state(1)[0]))

    def make_env(self, render_mode: str | None = None) -> gymnasium.Env:
        """Returns one Gymnasium environment under the run's rules, before any preprocessing."""
        definition = self._run.info.definition
        root = self._run.settings.root_dir
        with gin_internals.starting_from(self._bound), received.code_hidden(root):
            env = definition.rendering(render_mode).make()
        mask = self._layout.leaves[-1]
        return (
            _Remembering(env, self) if isinstance(mask, fields.MaskField) and not mask.path else env
        )

    def reset(self, seed: int | None = None) -> None:
        """Call it at the start of each episode. A `seed` makes the sampled actions repeatable."""
        if seed is not None:
            self._run.algorithm.policy("sample").restart_random(errors.check_int("seed", seed, 0))
        self._stacks = [stacking.FrameStack(leaf.depth) for leaf in self._layout.leaves]
        self._playing: Actor | None = None

    def act(
        self, observation: Any, info: Mapping[str, Any] | None = None, *, greedy: bool | None = None
    ) -> Any:
        """Returns what `env.step` takes, for the observation that the environment last returned.

        Args:
            observation: As `env.reset` or `env.step` gave it.
            info: Needed only if it holds the action mask, and `make_env` did not make `env`.
            greedy: False samples. None does as the run's evaluations did.
        """
        if info is None:
            info = self._last_seen[1] if observation is self._last_seen[0] else {}
        frames = self._read(observation, info)
        greedy = self._run.settings.eval_greedy if greedy is None else greedy
        actor = self._actor("greedy" if errors.check_bool("greedy", greedy) else "sample")
        is_first = np.array([self._playing is None])
        if actor is not self._playing:
            actor.refresh()
            actor.take_state(self._playing)
            self._playing = actor
        stacked = [
            stack.push(frame, is_first) if leaf.depth > 1 else frame
            for leaf, stack, frame in zip(self._layout.leaves, self._stacks, frames, strict=True)
        ]
        step_type = np.where(is_first, source.FIRST, source.MID)
        action = actor.action_of(actor.act(step_type, tf.nest.flatten(self._layout.pack(stacked))))
        return self._layout.action.split(self._layout.action.check(action, 1))[0]

    def _read(self, observation: Any, info: Mapping[str, Any]) -> list[np.ndarray]:
        shape = getattr(observation, "shape", None)
        leaves = next(
            (form for form in self._forms if form[0].raw_shape == shape), self._layout.leaves
        )
        try:
            return [leaf.read([observation], [info]) for leaf in leaves]
        except fields.BadValue as bad:
            raise errors.ConfigError(
                f"The policy cannot act on this: {bad}. Give one observation, and its `info` if "
                "that holds the mask, as the environment from make_env returns them."
            ) from None

    def _actor(self, mode: Mode) -> Actor:
        if mode not in self._actors:
            policy = self._run.algorithm.policy(mode)
            with compat.random_state_kept():
                self._actors[mode] = Actor(policy, 1)
        return self._actors[mode]


class _Remembering(gymnasium.Wrapper):
    """Keeps the last `info`, so that `act` finds its mask from the observation alone."""

    def __init__(self, env: gymnasium.Env, run: TrainedRun) -> None:
        super().__init__(env)
        self._run = run

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        result = self._run._last_seen = self.env.reset(**options)
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        self._run._last_seen = (result[0], result[4])
        return result
