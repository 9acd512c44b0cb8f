"""The workers named by `TF_CONFIG`: meeting them, and naming the one that is lost."""

import concurrent.futures
import contextlib
import os
import socket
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
        self._name, self._address = own_name, addresses[own_name]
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
        with phases.phase("waiting for workers"):
            self._meet(timeout)
        # Shorter than the watchdog's deadline, which could not say who is missing.
        options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=timeout * 0.8)
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)

    def _meet(self, timeout: float) -> None:
        """Exchanges names first, since TensorFlow would wait for ever, holding the GIL."""
        missing, deadline = dict(self._others), phases.Deadline(timeout)
        with _listen(self._address) as server:
            while missing:
                if deadline.expired():
                    raise _failure(missing, f"did not join within {timeout:g} s")
                phases.poll()
                for name, address in list(missing.items()):
                    with contextlib.suppress(OSError), _connect(address, 0.5) as outgoing:
                        outgoing.sendall(self._name.encode())
                        del missing[name]
                with contextlib.suppress(OSError), server.accept()[0] as incoming:
                    incoming.settimeout(0.5)
                    missing.pop(incoming.recv(64).decode(errors="replace"), None)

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
            with concurrent.futures.ThreadPoolExecutor(len(self._others)) as pool:
                alive = dict(
                    zip(self._others, pool.map(_answers, self._others.values()), strict=True)
                )
            if silent := {name: at for name, at in self._others.items() if not alive[name]}:
                raise _failure(silent, "was lost") from error
            cause = error.message.strip().splitlines()[0]
            raise _failure(self._others, f"stopped taking part ({cause})", " or ") from error


def find_cluster() -> Cluster | None:
    """Reads `TF_CONFIG`. Returns None if it is unset or names a single worker."""
    if not os.environ.get("TF_CONFIG", "").strip():
        return None
    try:
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        jobs = resolver.cluster_spec()
        if not jobs:
            return None
        addresses = {
            f"{job} {index}": jobs.task_address(job, index)
            for job in ("chief", "worker")
            if job in jobs.jobs
            for index in jobs.task_indices(job)
        }
        for address in addresses.values():
            _split(address)
        cluster = Cluster(addresses, f"{resolver.task_type} {resolver.task_id}")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"TF_CONFIG is not valid ({error!r}). Write it like {_EXAMPLE}"
        ) from error
    return cluster if cluster.size > 1 else None


def _failure(workers: dict[str, str], what: str, joint: str = " and ") -> TrainingError:
    who = joint.join(f"{name} ({address})" for name, address in workers.items())
    return TrainingError(
        f"{who} {what}. See its log, then start every worker again, or fewer of them: the job "
        "resumes from the chief's checkpoint."
    )


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _connect(address: str, timeout: float) -> socket.socket:
    return socket.create_connection(_split(address), timeout)


def _listen(address: str) -> socket.socket:
    """On every interface, as TensorFlow's server will be."""
    both = socket.has_dualstack_ipv6()
    try:
        family = socket.AF_INET6 if both else socket.AF_INET
        server = socket.create_server(("", _split(address)[1]), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {address}: {error}. Change it in TF_CONFIG."
        ) from error
    server.settimeout(0.1)
    return server


def _answers(address: str) -> bool:
    try:
        with _connect(address, _KNOCK_SECS) as connection:
            connection.sendall(_GREETING)
            return bool(connection.recv(1))
    except OSError:
        return False
