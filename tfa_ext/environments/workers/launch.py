"""Starts a worker as a fresh interpreter, and finds the trainer again from inside it.

`multiprocessing` is not used because its children import the trainer's `__main__`, and with it
TensorFlow.
"""

import contextlib
import mmap
import os
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from typing import Any

from tfa_ext.environments.workers import channel
from tfa_ext.supervision.process import children

_PROGRAM = f"""
from {children.__name__} import prepare_child
prepare_child(int(sys.argv[1]))
from {__package__} import launch, worker
worker.serve(*launch.attach(*sys.argv[2:]))
"""

# Workers already fill the cores, so thread pools inside them would only compete.
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


def start() -> tuple[subprocess.Popen, channel.Channel, channel.Whereabouts]:
    """Returns a new worker process, a non-blocking channel to it, and its whereabouts."""
    ours, theirs = socket.socketpair()
    with theirs:
        process, memory = _spawn(theirs)
    ours.setblocking(False)
    return process, channel.Channel(ours), channel.Whereabouts(memory)


def _start_python(connection: object, memory: object, **options: Any) -> subprocess.Popen:
    arguments = map(str, (os.getpid(), connection, memory))
    defaults = dict.fromkeys(_THREAD_LIMITS, "1")
    return children.start_python(_PROGRAM, *arguments, default_variables=defaults, **options)


if sys.platform == "win32":

    def _spawn(connection: socket.socket) -> tuple[subprocess.Popen, mmap.mmap]:
        tag = f"tfa_ext_{uuid.uuid4().hex}"
        memory = mmap.mmap(-1, channel.Whereabouts.SIZE, tag)
        process = _start_python(
            "stdin", tag, stdin=subprocess.PIPE, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP
        )
        assert process.stdin is not None
        with process.stdin:
            process.stdin.write(connection.share(process.pid))
        return process, memory

    def attach(connection: str, memory: str) -> tuple[channel.Channel, channel.Whereabouts]:
        """In a worker: opens what `start` made for it."""
        shared = mmap.mmap(-1, channel.Whereabouts.SIZE, memory)
        return channel.Channel(socket.fromshare(sys.stdin.buffer.read())), channel.Whereabouts(
            shared
        )

    def kill(process: subprocess.Popen) -> None:
        """Ends a worker."""
        process.kill()

else:

    def _spawn(connection: socket.socket) -> tuple[subprocess.Popen, mmap.mmap]:
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(bytes(channel.Whereabouts.SIZE))
            memory = mmap.mmap(file.fileno(), channel.Whereabouts.SIZE)
            descriptors = (connection.fileno(), file.fileno())
            process = _start_python(
                *descriptors,
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl+C must not reach it, even while it starts.
            )
        return process, memory

    def attach(connection: str, memory: str) -> tuple[channel.Channel, channel.Whereabouts]:
        """In a worker: opens what `start` made for it."""
        shared = mmap.mmap(int(memory), channel.Whereabouts.SIZE)
        os.close(int(memory))
        os.set_inheritable(int(connection), False)
        return channel.Channel(socket.socket(fileno=int(connection))), channel.Whereabouts(shared)

    def kill(process: subprocess.Popen) -> None:
        """Ends a worker, and whatever its environments have started."""
        # Both errors mean that nothing is left to kill; macOS gives the second for a zombie.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
