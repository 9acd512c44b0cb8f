"""The supervised process: how it is started, and what it does around the function it runs."""

import atexit
import io
import mmap
import multiprocessing
import multiprocessing.spawn
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
import uuid
from collections.abc import Callable
from typing import IO, Any, NamedTuple, NoReturn

from tfa_ext import console
from tfa_ext.errors import ConfigError, Error
from tfa_ext.supervision import status
from tfa_ext.supervision.phases import StopRequested
from tfa_ext.supervision.process import children, streams

_BOOT = f"from {__name__} import main; main(*sys.argv[1:])"
_NO_PIPE = -1


class Trainer(NamedTuple):
    """The supervisor's hold on the trainer.

    `signals` yields a byte for each signal that the trainer receives, written by Python's C-level
    handler, so even while the GIL is held. Windows has none: Ctrl+C reaches both processes there.
    """

    process: "subprocess.Popen[bytes]"
    run: status.Board
    signals: io.FileIO | None


def start(target: Callable[..., int], args: tuple[Any, ...]) -> Trainer:
    """Starts `target(*args)` in a new interpreter.

    As in multiprocessing's spawn, the main script is imported again, so what it registers exists
    in the trainer. Unlike there, the guards are up before that import, which may load TensorFlow.
    """
    preparation = multiprocessing.spawn.get_preparation_data("trainer")
    preparation["authkey"] = bytes(preparation["authkey"])
    if not os.path.exists(preparation.get("init_main_from_path", "")):  # such as <stdin>
        preparation.pop("init_main_from_path", None)
    # The board, then the job.
    content = bytes(status.SIZE) + pickle.dumps((preparation, pickle.dumps((target, args))))
    size = str(len(content))

    if sys.platform == "win32":
        name = f"tfa-ext-{uuid.uuid4().hex}"
        memory = mmap.mmap(-1, len(content), tagname=name)
        memory.write(content)
        run = _new_board(memory)
        return Trainer(children.start_python(_BOOT, name, size, str(_NO_PIPE)), run, None)

    read_end, write_end = os.pipe()
    with _nameless_file() as file, open(write_end, "wb"), children.stop_signals_held():
        file.write(content)
        file.flush()
        run = _new_board(mmap.mmap(file.fileno(), len(content)))
        process = children.start_python(
            _BOOT, str(file.fileno()), size, str(write_end), pass_fds=(file.fileno(), write_end)
        )
    return Trainer(process, run, io.FileIO(read_end))


def main(memory_name: str, size: str, signal_pipe: str) -> NoReturn:
    """The trainer's entry point."""
    if sys.platform == "win32":
        memory = mmap.mmap(-1, int(size), tagname=memory_name)
    else:
        memory = mmap.mmap(int(memory_name), int(size))
        os.close(int(memory_name))
    status.use(status.Board(memory))
    status.slots[status.TRAINER_PID] = os.getpid()
    children.die_with_parent(status.current.run_pid, starting_thread_lasts=True)
    children.offer_stacks()
    _turn_signals_into_stops(int(signal_pipe))
    sys.stdout, sys.stderr = streams.TrainerStream(sys.stdout), streams.TrainerStream(sys.stderr)
    _exit(_run(memory[status.SIZE :]))


def _new_board(memory: mmap.mmap) -> status.Board:
    run = status.Board(memory)
    run.reset()
    run.slots[status.SUPERVISOR_PID] = os.getpid()
    return run


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("tfa-ext-board"), "r+b")
    return tempfile.TemporaryFile()


def _turn_signals_into_stops(signal_pipe: int) -> None:
    replaced = children.handle_stop_signals(
        lambda number, _: status.current.request_stop_for_signal(number)
    )

    def leave_run() -> None:
        """A process that an environment forks must not stop the run, or report progress for it."""
        if status.slots[status.SUPERVISOR_PID]:
            status.use(status.Board(bytearray(status.SIZE)))
            status.current.reset()
            signal.set_wakeup_fd(-1)
            for number, handler in replaced.items():
                signal.signal(number, handler)

    if sys.platform != "win32":
        os.set_inheritable(signal_pipe, False)
        os.set_blocking(signal_pipe, False)
        signal.set_wakeup_fd(signal_pipe, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=leave_run)
    children.release_stop_signals()


def _run(job: bytes) -> int:
    """Runs the job, and turns however it ends into an exit status."""
    try:
        preparation, call = pickle.loads(job)
        multiprocessing.spawn.prepare(preparation)
        target, args = pickle.loads(call)
        return int(target(*args))
    except StopRequested as stop:
        console.warn(f"Stopped: {stop.reason}")
        return 1 if stop.signal_number is None else 128 + stop.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        console.warn(str(request.code))
        return 1
    except Error as error:
        console.warn(f"Error: {error}")
        return 2 if isinstance(error, ConfigError) else 1
    except BaseException:
        traceback.print_exc()
        return 1


def _exit(code: int) -> NoReturn:
    """Ends the process without waiting for threads, children or the interpreter's teardown."""
    try:
        _flush()
        status.slots[status.EXIT_STATUS] = code
        status.slots[status.RETURNED] = 1  # from here the supervisor allows only a moment more
        for child in multiprocessing.active_children():
            child.kill()
        atexit._run_exitfuncs()  # libraries delete their temporary files here
        _flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
