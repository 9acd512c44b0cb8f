"""An agent for a user's own loop, with the defaults that a command would give it."""

import pkgutil
from typing import Any

import tensorflow as tf
from tf_agents.agents.tf_agent import TFAgent
from tf_agents.specs import tensor_spec
from tf_agents.trajectories.time_step import TimeStep
from tf_agents.typing.types import NestedSpec

from tfa_ext import algorithms, errors, specs
from tfa_ext.configuration.bindings import run_bindings


def make_agent(
    time_step_spec: TimeStep,
    action_spec: NestedSpec,
    *,
    algorithm: str = "rnd",
    kind: str | None = None,
    **keywords: Any,
) -> TFAgent:
    """Makes an agent under the default preset for its kind of environment.

    Keywords and bindings already made in gin win over the preset, and gin is left as it was found.

    Args:
        time_step_spec: The environment's.
        action_spec: The environment's.
        algorithm: As the command's name: 'rnd', 'acktr', 'dqn' or 'efficientzero'.
        kind: 'pixels', 'continuous' or 'discrete', which the specs tell apart, or else 'atari' or
            'minigrid', which they do not.
        **keywords: Those of the agent's class.
    """
    entry = algorithms.TABLE[errors.check_choice("algorithm", algorithm, algorithms.TABLE)]
    kind = _kind_of(time_step_spec, action_spec) if kind is None else kind
    kinds = ["pixels", "continuous", "discrete", "atari"] + ["minigrid"] * entry.has_minigrid_preset
    with run_bindings({}) as bindings:
        if preset := entry.default_preset(errors.check_choice("kind", kind, kinds)):
            bindings.read_defaults(preset)
        return pkgutil.resolve_name(entry.agent)(time_step_spec, action_spec, **keywords)


def _kind_of(time_step_spec: TimeStep, action_spec: NestedSpec) -> str:
    if not isinstance(time_step_spec, TimeStep):
        raise errors.refuse("time_step_spec", time_step_spec, "the environment's time_step_spec()")
    seen, done = tensor_spec.from_spec((time_step_spec.observation, action_spec))
    if any(map(specs.is_image, tf.nest.flatten(seen))):
        return "pixels"
    return "continuous" if any(x.dtype.is_floating for x in tf.nest.flatten(done)) else "discrete"
