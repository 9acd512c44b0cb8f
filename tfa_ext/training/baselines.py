"""Policies that were not trained: uniformly random actions, and a user's own function."""

import functools
import inspect
import operator
import pkgutil
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from tfa_ext import errors, specs
from tfa_ext.environments import secrets
from tfa_ext.environments.batched import Viewer
from tfa_ext.environments.spaces import fields
from tfa_ext.environments.spaces.actions import Actions
from tfa_ext.training.evaluation import Choose

Baseline = str | Callable[..., Any]
Player = Callable[[Viewer, int], Choose]  # makes the policy of one episode, from its seed

_WANTED = "random, or a function of the observation, which is named as module:function"


def find(baseline: Baseline) -> tuple[str, Player]:
    """Its name, and what plays it."""
    if baseline == "random":
        return "random", _random
    rule: Any = baseline
    if isinstance(baseline, str):
        if ":" not in baseline:
            raise errors.refuse("baseline", baseline, _WANTED)
        try:
            rule = pkgutil.resolve_name(baseline)
        except (ImportError, AttributeError, ValueError) as error:
            raise errors.ConfigError(
                f"The baseline {baseline} cannot be imported: {error}. Write module:function, for "
                "a module in the working directory or on PYTHONPATH."
            ) from error
    if not callable(rule):
        raise errors.refuse("baseline", baseline, _WANTED)
    name = baseline if isinstance(baseline, str) else getattr(rule, "__name__", type(rule).__name__)
    return name, functools.partial(_by_rule, name, rule)


def _random(viewer: Viewer, seed: int) -> Choose:
    actions, rng = viewer.source.layout.action, np.random.default_rng([seed, 1])  # not the task's
    boxes = {
        path: spaces.Box(part.low, part.high, dtype=part.native_dtype.type, seed=rng)
        for path, part in actions.parts.items()
        if part.is_continuous
    }
    has_mask = isinstance(viewer.source.layout.leaves[-1], fields.MaskField)

    def choose(step: Any) -> Any:
        scores, start, values = (
            rng.random(0 if actions.is_continuous else actions.num_choices),
            0,
            [],
        )
        if has_mask:
            scores += step.observation[specs.ACTION_MASK][0]
        for path, part in actions.parts.items():
            if part.is_continuous:
                values.append(boxes[path].sample())
                continue
            edges = start + np.cumsum([0, *np.ravel(part.high - part.low + 1)])
            choices = [
                scores[low:high].argmax() for low, high in zip(edges, edges[1:], strict=False)
            ]
            values.append(part.low + np.reshape(choices, part.shape))
            start = edges[-1]
        return actions.pack([np.asarray(each)[None] for each in values])

    return choose


def _by_rule(name: str, rule: Callable[..., Any], viewer: Viewer, seed: int) -> Choose:
    """A class is made anew for each episode, so that it can keep a state."""
    act = _call(name, rule) if inspect.isclass(rule) else rule
    takes_info = callable(act) and "info" in inspect.signature(act).parameters
    env, actions = viewer.source.env, viewer.source.layout.action

    def choose(_: Any) -> Any:
        action = _call(name, act, env.observation, **({"info": env.info} if takes_info else {}))
        try:
            return actions.pack([_read(action, *each)[None] for each in actions.parts.items()])
        except fields.BadValue as bad:
            problem = f"The baseline {name} returned an action whose {bad}."
            fix = f"Return one of {str(env.action_space):.300}."
            raise errors.TrainingError(secrets.hide(f"{problem} {fix}")) from None

    return choose


def _call(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise errors.TrainingError(
            f"The baseline {name} raised an exception. It is called with the observation, and "
            f"with `info` if it has such a parameter.\n{secrets.hide(traceback.format_exc())}"
        ) from secrets.as_cause(error)


def _read(action: Any, path: fields.Path, part: Actions) -> np.ndarray:
    """A continuous action is clipped later, as any policy's is."""
    label = f"part {list(path)}" if path else "value"
    try:
        given = functools.reduce(operator.getitem, path, action)
    except (LookupError, TypeError):
        raise fields.BadValue(0, f"{label} is missing") from None
    value = fields.checked(given, part.shape, label, 0)
    if part.is_continuous:
        return value
    if ((value < part.low) | (value > part.high) | (value % 1 != 0)).any():
        raise fields.BadValue(0, f"{label} {value} is no choice of the space")
    return value.astype(part.dtype)
