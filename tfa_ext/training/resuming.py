"""Gives a new agent its first state: that of its folder's run, of `init_from`, or of the chief."""

import dataclasses
import json

import gymnasium

from tfa_ext import console, errors
from tfa_ext.environments.loading import EnvironmentInfo
from tfa_ext.environments.spaces.fields import MaskField
from tfa_ext.run_folder import restoring
from tfa_ext.run_folder.checkpoints import Checkpoints, Counters
from tfa_ext.run_folder.history import Difference, History, Setup
from tfa_ext.run_folder.writer import earlier_run
from tfa_ext.state import State
from tfa_ext.training.chief import Workers
from tfa_ext.training.settings import Settings


def restore(
    variables: State, settings: Settings, setup: Setup, checkpoints: Checkpoints, workers: Workers
) -> tuple[Counters, History]:
    """Every worker calls it, and only the chief reads. Returns where the run stands."""
    counters, history = Counters(), History(setup)
    if workers.is_chief:
        counters, history = read(variables, settings, setup, checkpoints)
    workers.take_chiefs_state(variables)
    told = json.dumps([dataclasses.asdict(counters), history.setup, history.changes])
    numbers, earlier, changes = json.loads(workers.bytes_from_chief(told.encode()))
    return Counters(**numbers), History(Setup(*earlier), changes)


def read(
    variables: State, settings: Settings, setup: Setup, checkpoints: Checkpoints
) -> tuple[Counters, History]:
    """Refuses a run that `setup` cannot go on with. It writes nothing."""
    snapshot = earlier_run(checkpoints)
    if snapshot is None:
        return start_from_other_run(variables, settings, setup), History(setup)
    steps, difference = snapshot.counters.env_steps, Difference(snapshot.history.setup, setup)
    restoring.restore(snapshot, variables, setup)
    difference.refuse_unused(steps, settings.num_environment_steps)
    console.say(f"Resuming from {steps:,} steps.")
    for line in difference.lines(difference.names):
        console.warn(f"Notice: {line}")
    return snapshot.counters, snapshot.history


def start_from_other_run(variables: State, settings: Settings, setup: Setup) -> Counters:
    """On the same task, the diagnoses judge the new run by where the other began."""
    if (root := settings.init_from) is None:
        return Counters()
    source = Checkpoints(root / "checkpoints")
    if not source.exist():
        raise errors.refuse("train_eval.init_from", str(root), "the root_dir of an earlier run")
    snapshot = source.latest()
    restoring.copy_weights(snapshot, variables, setup)
    console.say(f"Starting from the weights of {root}.")
    if snapshot.history.setup.task != setup.task:
        return Counters()
    theirs = snapshot.counters
    return Counters(has_seen_reward=theirs.has_seen_reward, return_to_beat=theirs.return_to_beat)


def meaning_of_spaces(info: EnvironmentInfo) -> dict[str, str]:
    """`Setup.spaces`. A mask is no input of the network, so it may come and go."""
    fields = [each for each in info.layout.leaves if not isinstance(each, MaskField)]
    parts = [
        f"action{''.join(f'[{key!r}]' for key in path)} of shape {part.shape}"
        + ("" if part.is_continuous else f" from {part.low.tolist()} to {part.high.tolist()}")
        for path, part in info.layout.action.parts.items()
    ]
    kinds = (gymnasium.ObservationWrapper, gymnasium.ActionWrapper)
    classes = [each for each, _ in info.definition.wrappers if isinstance(each, type)]
    return {
        "observations": ", ".join(sorted(f"{each.label} of shape {each.shape}" for each in fields)),
        "actions": ", ".join(parts),
        "wrappers": ", ".join(each.__name__ for each in classes if issubclass(each, kinds)),
    }
