"""The workers named by `TF_CONFIG`: meeting them, and naming the one that is lost."""

import concurrent.futures
import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Iterator

import tensorflow as tf

from tfa_ext import compat
from tfa_ext.errors import ConfigError, TrainingError
from tfa_ext.supervision import phases

_KNOCK_SECS = 2.0
# An HTTP/2 greeting with empty settings. A live gRPC server answers; a frozen one only accepts.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


class Cluster:
    """Two or more workers. The first is the chief."""

    def __init__(self, addresses: dict[str, str], own_name: str) -> None:
        self._others = {name: at for name, at in addresses.items() if name != own_name}
        self.size = len(addresses)
        self.index = list(addresses).index(own_name)

    def join(self) -> tf.distribute.Strategy:
        """Starts this worker's server and waits for the others, up to the stall timeout."""
        if compat.is_initialized():
            raise ConfigError(
                "TF_CONFIG names a cluster, but TensorFlow is already running in this process. "
                "Call train_eval first, in a new process."
            )
        timeout = phases.stall_timeout()
        options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=timeout * 0.8)
        joined: concurrent.futures.Future[tf.distribute.Strategy] = concurrent.futures.Future()

        def start() -> None:
            try:
                joined.set_result(tf.distribute.MultiWorkerMirroredStrategy(None, options))
            except Exception as error:
                joined.set_exception(error)

        # The constructor waits for the others without a limit, so it gets a thread of its own.
        threading.Thread(target=start, name="join-cluster", daemon=True).start()
        deadline = phases.Deadline(timeout)
        with phases.phase("waiting for workers"), self.naming_the_lost():
            while not joined.done():
                if deadline.expired():
                    raise self._failure(f"did not join within {timeout:g} s")
                phases.poll()
                time.sleep(0.05)
            return joined.result()

    @contextlib.contextmanager
    def naming_the_lost(self) -> Iterator[None]:
        """Turns a failed collective op into an error that says which worker is gone."""
        try:
            yield
        except (
            tf.errors.AbortedError,
            tf.errors.CancelledError,
            tf.errors.DeadlineExceededError,
            tf.errors.FailedPreconditionError,
            tf.errors.InternalError,
            tf.errors.UnavailableError,
            tf.errors.UnknownError,
        ) as error:
            raise self._failure("was lost", error.message.strip().splitlines()[0]) from error

    def _failure(self, what: str, detail: str = "") -> TrainingError:
        with concurrent.futures.ThreadPoolExecutor(len(self._others)) as pool:
            alive = list(pool.map(_answers, self._others.values()))
        everyone = [f"{name} ({address})" for name, address in self._others.items()]
        silent = [name for name, is_alive in zip(everyone, alive, strict=True) if not is_alive]
        who = " and ".join(silent) or " or ".join(everyone)
        return TrainingError(
            f"{who} {what}. See its log, then start every worker again, or fewer of them: the job "
            f"resumes from the chief's checkpoint. {detail}".strip()
        )


def find_cluster() -> Cluster | None:
    """Reads `TF_CONFIG`. Returns None if it is unset or names a single worker."""
    text = os.environ.get("TF_CONFIG", "").strip()
    if text in ("", "{}"):
        return None
    try:
        config = json.loads(text)
        addresses = {
            f"{job} {index}": address
            for job in ("chief", "worker")
            for index, address in enumerate(config["cluster"].get(job, []))
        }
        for address in addresses.values():
            int(address.rpartition(":")[2])
        cluster = Cluster(addresses, f"{config['task']['type']} {config['task']['index']}")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"TF_CONFIG is not valid ({error!r}). Write it like {_EXAMPLE}"
        ) from error
    return cluster if cluster.size > 1 else None


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _KNOCK_SECS) as connection:
            connection.sendall(_GREETING)
            return bool(connection.recv(1))
    except OSError:
        return False
