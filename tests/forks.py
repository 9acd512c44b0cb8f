"""New Python processes that need not load TensorFlow, since they are forks of one that has.

That one, the server, imports libraries only and runs no op. So a fork imports `tfa_ext` itself, in
the order that its program does, and the trainers that it starts are forks in turn.

A fork cannot show what a start costs in memory, whether `tfa_ext` is imported before TensorFlow,
or the effect of a variable that a library reads on import. Those need a cold start, as does a
program that loads the agents and then starts a trainer.
"""

import atexit
import contextlib
import faulthandler
import functools
import gc
import importlib
import os
import pickle
import runpy
import signal
import subprocess
import sys
import time
import traceback
import types
from pathlib import Path

SKIPS_EXPORTS, SKIPS_COMPILING = "TESTS_SKIP_EXPORTS", "TESTS_SKIP_COMPILING"
BRIEF = {SKIPS_EXPORTS: "1", SKIPS_COMPILING: "1"}  # for tiny runs that are about something else
_LIBRARIES = ("tensorflow", "tf_keras", "tensorflow_probability", "tf_agents", "gymnasium", "cv2")
_TRAINER, _RUN_OF_A_SWEEP = "process.trainer import main", "tfa_ext.cli import main"
_OUR_FILES = tuple(f"{Path(__file__).parents[1] / name}{os.sep}" for name in ("tfa_ext", "tests"))
_PYTHONS_HANDLERS = {
    "SIGINT": signal.default_int_handler,
    "SIGPIPE": signal.SIG_IGN,
    "SIGXFSZ": signal.SIG_IGN,
}
_set_on_import = {}  # the variables that the libraries set
_replaced = []  # modules and functions that must not be freed


def start(arguments, log, env, cwd=None, cold=False):
    """Starts `python ARGUMENTS` in a session of its own, with its output in the file `log`."""
    request = ([sys.executable, *map(str, arguments)], log, env, cwd or os.getcwd())
    if cold or sys.platform != "linux":
        return _start(subprocess.Popen, *request)
    return Fork(_ask("start", *request))


class Fork:
    """As much of `subprocess.Popen` as the tests use."""

    stdin = stdout = stderr = None

    def __init__(self, pid):
        self.pid, self.returncode = pid, None

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask("poll", self.pid)
        return self.returncode

    def wait(self, timeout=None):
        started = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() > started + timeout:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def export_nothing(_, path):
    """Stands in for `PolicyExporter.export`, whose tracing is a good part of a short run."""
    path.mkdir(exist_ok=True)


def trace_no_stacks(set_attribute=setattr):
    """TensorFlow records where each op was made, which is slow under deep stacks."""
    from tensorflow.python.util import tf_stack

    stack = tf_stack.extract_stack()
    _replaced.append(tf_stack.extract_stack)  # the stack points into its code, and does not own it
    set_attribute(tf_stack, "extract_stack", lambda stacklevel=1: stack)


def _start(popen, command, log, env, cwd):
    with open(log, "w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return popen(command, env=env, cwd=cwd, start_new_session=True, **streams)


@functools.cache
def _server():
    """It ends when its input does, and so with this process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen([sys.executable, __file__], **pipes)
    server.wait()
    return server


def _ask(*request):
    server = _server()
    pickle.dump(request, server.stdin)
    server.stdin.flush()
    return pickle.load(server.stdout)


def _serve():
    if os.fork():  # or the runs in pytest's own process would count the server's memory as theirs
        os._exit(0)
    replies = open(os.dup(1), "wb", buffering=0)  # noqa: SIM115
    os.dup2(2, 1)
    gc.disable()
    before = dict(os.environ)
    for name in _LIBRARIES:
        importlib.import_module(name)
    _set_on_import.update(os.environ.items() - before.items())
    trace_no_stacks()
    gc.freeze()
    gc.set_threshold(50_000)
    del sys.path[0]
    subprocess.Popen = _ForksTrainers
    started = {}
    with contextlib.suppress(EOFError):
        while True:
            verb, *details = pickle.load(sys.stdin.buffer)
            if verb == "start":
                process = _start(functools.partial(_ForksTrainers, forks=True), *details)
                started[process.pid] = process
                pickle.dump(process.pid, replies)
            else:
                pickle.dump(started[details[0]].poll(), replies)
    os._exit(0)


class _ForksTrainers(subprocess.Popen):
    """Runs a trainer's program in the child, in the place of the new interpreter."""

    def __init__(self, args, *more, forks=False, **options):
        if forks or _TRAINER in str(args) or _RUN_OF_A_SWEEP in str(args):
            given = (args[1:], dict(options["env"]), options.get("pass_fds", ()))
            options["preexec_fn"] = functools.partial(_become, *given)
        super().__init__(args, *more, **options)


def _become(arguments, env, kept_files):
    status = 1
    try:
        _forget_the_parent(env, kept_files)
        if env.get(SKIPS_COMPILING):
            _skip_compiling()
        _run(arguments)
        status = 0
    except SystemExit as request:
        if isinstance(request.code, int | None):
            status = request.code or 0
        else:
            print(request.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _forget_the_parent(env, kept_files):
    """Does what starting Python anew would, except to the libraries."""
    for number in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept_files}:
        with contextlib.suppress(OSError):  # the listing's own is closed already
            os.close(number)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    for number, handler in _PYTHONS_HANDLERS.items():
        signal.signal(getattr(signal, number), handler)
    os.environ.clear()
    os.environ.update(_set_on_import | env)
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
        if name == "__main__" or str(file).startswith(_OUR_FILES):
            _replaced.append(sys.modules.pop(name))  # or its files would be closed a second time
    sys.modules["__main__"] = types.ModuleType("__main__")
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.modules["numpy"].random.seed()
    atexit._clear()
    faulthandler.enable()
    gc.enable()


@functools.cache
def _skip_compiling():
    """Neither XLA nor Grappler pays for a graph that runs a few times."""
    import tensorflow as tf

    function = tf.function

    def without_xla(*args, jit_compile=None, **options):
        return function(*args, **options)

    tf.function = without_xla
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})


def _run(arguments):
    if "-c" in arguments:
        code, *rest = arguments[arguments.index("-c") + 1 :]
        sys.argv = ["-c", *rest]
        sys.path.insert(0, "")
        if _TRAINER in code and os.environ.get(SKIPS_EXPORTS):
            importlib.import_module("tfa_ext._api")
            exporter = importlib.import_module("tfa_ext.run_folder.policy_export").PolicyExporter
            exporter.export = export_nothing
        exec(code, vars(sys.modules["__main__"]))
    elif arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _serve()
