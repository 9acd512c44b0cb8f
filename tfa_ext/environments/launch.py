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

from tfa_ext.environments import channel

_PROGRAM = """\
import sys
parent, connection, memory, *sys.path[:] = sys.argv[1:]
from tfa_ext.supervision import children
children.prepare_child(int(parent))
from tfa_ext.environments import launch, worker
worker.serve(*launch.attach(connection, memory))
"""

# Workers already fill the cores, so thread pools inside them would only compete.
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


def start() -> tuple[subprocess.Popen, channel.Channel, channel.Progress]:
    """Returns a new worker process, a non-blocking channel to it, and its progress."""
    ours, theirs = socket.socketpair()
    with theirs:
        process, memory = _spawn(theirs)
    ours.setblocking(False)
    return process, channel.Channel(ours), channel.Progress(memory)


def _command(executable: str, connection: object, memory: object) -> list[str]:
    return [executable, "-c", _PROGRAM, *map(str, (os.getpid(), connection, memory, *sys.path))]


def _variables() -> dict[str, str]:
    return {**dict.fromkeys(_THREAD_LIMITS, "1"), **os.environ}


if sys.platform == "win32":

    def _spawn(connection: socket.socket) -> tuple[subprocess.Popen, mmap.mmap]:
        tag = f"tfa_ext_{uuid.uuid4().hex}"
        memory = mmap.mmap(-1, channel.Progress.SIZE, tag)
        # A virtual environment's python.exe is a launcher, with another process id than the worker.
        process = subprocess.Popen(
            _command(getattr(sys, "_base_executable", sys.executable), "stdin", tag),
            stdin=subprocess.PIPE,
            env={**_variables(), "__PYVENV_LAUNCHER__": sys.executable},
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
        )
        assert process.stdin is not None
        with process.stdin:
            process.stdin.write(connection.share(process.pid))
        return process, memory

    def attach(connection: str, memory: str) -> tuple[channel.Channel, channel.Progress]:
        """In a worker: opens what `start` made for it."""
        shared = mmap.mmap(-1, channel.Progress.SIZE, memory)
        return channel.Channel(socket.fromshare(sys.stdin.buffer.read())), channel.Progress(shared)

    def kill(process: subprocess.Popen) -> None:
        """Ends a worker."""
        process.kill()

else:

    def _spawn(connection: socket.socket) -> tuple[subprocess.Popen, mmap.mmap]:
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(bytes(channel.Progress.SIZE))
            memory = mmap.mmap(file.fileno(), channel.Progress.SIZE)
            descriptors = (connection.fileno(), file.fileno())
            process = subprocess.Popen(
                _command(sys.executable, *descriptors),
                stdin=subprocess.DEVNULL,
                env=_variables(),
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl+C must not reach it, even while it starts.
            )
        return process, memory

    def attach(connection: str, memory: str) -> tuple[channel.Channel, channel.Progress]:
        """In a worker: opens what `start` made for it."""
        shared = mmap.mmap(int(memory), channel.Progress.SIZE)
        os.close(int(memory))
        os.set_inheritable(int(connection), False)
        return channel.Channel(socket.socket(fileno=int(connection))), channel.Progress(shared)

    def kill(process: subprocess.Popen) -> None:
        """Ends a worker, and whatever its environments have started."""
        # Both errors mean that nothing is left to kill; macOS gives the second for a zombie.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
