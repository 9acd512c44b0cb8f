"""TensorBoard events, under the names that TF-Agents' own scripts use."""

import ast
import contextlib
import io
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2
from tensorboard.plugins.hparams import summary_v2
from tensorboard.summary.writer.record_writer import RecordWriter

from tfa_ext.reporting.run_files import EVAL_INFO, INFO

SETTINGS_FILE = "events.out.tfevents.settings"
"""In the run folder itself, so that HParams shows the metrics of both `train/` and `eval/`."""

_TRAIN_TAGS = {
    "episode_return": "Metrics/AverageReturn",
    "episode_length": "Metrics/AverageEpisodeLength",
    "episodes": "Metrics/NumberOfEpisodes",
    "env_steps": "Metrics/EnvironmentSteps",
    "steps_per_sec": "global_steps_per_sec",
    "loss": "Losses/total_loss",
    "policy_loss": "Losses/policy_gradient_loss",
    "value_loss": "Losses/value_estimation_loss",
    "predictor_loss": "Losses/predictor_loss",
}
_EVAL_TAGS = {"eval_return": "Metrics/AverageReturn", "eval_length": "Metrics/AverageEpisodeLength"}


class EventWriter(contextlib.ExitStack):
    """Writes `train/` and `eval/` at once, without a thread that could lose a write error."""

    def __init__(self, root: Path, env_steps: int) -> None:
        super().__init__()
        self._writers = {}
        for name in ("train", "eval"):
            (root / name).mkdir(exist_ok=True)
            path = root / name / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
            self._writers[name] = RecordWriter(self.enter_context(path.open("wb", buffering=0)))
            self._emit(name, event_pb2.Event(file_version="brain.Event:2"))
            # Makes TensorBoard drop what a crashed run logged after its last checkpoint.
            restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
            self._emit(name, event_pb2.Event(step=env_steps + 1, session_log=restart))

    def write(self, record: Mapping[str, Any]) -> None:
        events = {name: event_pb2.Event(step=record["env_steps"]) for name in self._writers}
        for key, value in record.items():
            if value is not None:
                event = events["eval" if is_of_eval(key) else "train"]
                event.summary.value.add(tag=_tag(key), simple_value=value)
        for name, event in events.items():
            if event.summary.value:
                self._emit(name, event)

    def _emit(self, name: str, event: event_pb2.Event) -> None:
        event.wall_time = time.time()
        self._writers[name].write(event.SerializeToString())


def is_of_eval(key: str) -> bool:
    return key in _EVAL_TAGS or key.startswith(EVAL_INFO)


def _tag(key: str) -> str:
    if key.startswith((INFO, EVAL_INFO)):
        return f"Info/{key.partition('/')[2]}"
    return _EVAL_TAGS.get(key) or _TRAIN_TAGS.get(key, f"Diagnostics/{key}")


def settings_events(settings: Mapping[str, str]) -> bytes:
    """The content of `SETTINGS_FILE`, from the text of each setting."""
    summary = summary_v2.hparams_pb({name: _plain(text) for name, text in settings.items()})
    content = io.BytesIO()
    for fields in ({"file_version": "brain.Event:2"}, {"summary": summary}):
        event = event_pb2.Event(wall_time=time.time(), **fields)
        RecordWriter(content).write(event.SerializeToString())
    return content.getvalue()


def _plain(text: str) -> bool | float | str:
    """HParams can sort and filter numbers and switches. Anything else is text to it."""
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):  # such as a reference to a configurable
        return text
    return value if isinstance(value, bool | int | float | str) else text
