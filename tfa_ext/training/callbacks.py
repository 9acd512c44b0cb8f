"""Calls a user's callbacks, and takes the metrics that they add and their wish to stop."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.agents.tf_agent import TFAgent

from tfa_ext import errors
from tfa_ext.training.metrics import Record

Callback = Callable[[Record, TFAgent], bool | None]


def call_each(callbacks: Sequence[Callback], record: Record, agent: TFAgent) -> bool:
    """Adds their numbers to `record`. Returns whether one of them asked to stop."""
    wants_stop = False
    for callback in callbacks:
        edited = dict(record)
        answer = _plain(callback(edited, agent))
        record |= _additions(record, edited)
        if answer and answer is not True:
            raise errors.TrainingError(
                f"A callback returned {answer!r:.80}. Return True to finish the run, and None or "
                "False to go on."
            )
        wants_stop |= answer is True
    return wants_stop


def _additions(record: Record, edited: Record) -> Record:
    added = {}
    for name, value in edited.items():
        if name in record:
            if value is not record[name]:
                raise errors.TrainingError(
                    f"A callback changed {name!r}, which the record already had. Give your metric "
                    "a name of its own, or change a copy of the record."
                )
        elif isinstance(name, str) and isinstance(number := _plain(value), numbers.Real):
            added[name] = float(number)
        elif value is not None:
            raise errors.TrainingError(
                f"A callback set {name!r} to {value!r:.80}, which cannot be logged. Give a single "
                "number, under a name that is text."
            )
    return added


def _plain(value: Any) -> Any:
    is_array = isinstance(value, tf.Tensor | tf.Variable | np.ndarray | np.generic)
    return np.asarray(value).tolist() if is_array else value
