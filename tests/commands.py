"""Runs the real command line, with real processes and signals."""

import json
import os
import re
import time
from pathlib import Path

import forks
import psutil

TESTS = Path(__file__).parent
PATIENCE_SECS = 180
TINY_NETWORK = ["ActorCriticNetwork.hidden_sizes = (8,)", "ActorCriticNetwork.shared = True"]
QUICK = (
    "--nouse_rnd",
    "--num_parallel_environments=4",
    "--num_eval_episodes=0",
    "--gin_param=train_eval.rollout_length=16",
    "--gin_param=train_eval.log_interval_steps=256",
    *(f"--gin_param={each}" for each in TINY_NETWORK),
)


def faulty(**options):
    return "--env=fault_envs:Faulty-v0", f"--gin_param=load_environment.env_kwargs={options!r}"


def imports_tfa_ext_first(code):
    """Before TensorFlow, as a cold start needs and a fork cannot show."""
    return (
        re.findall(r"^(?:import|from) (tfa_ext|tensorflow|tf_|keras)", code, re.M)[0] == "tfa_ext"
    )


def wait_until(condition, what):
    give_up = time.monotonic() + PATIENCE_SECS
    while not condition():
        assert time.monotonic() < give_up, f"Gave up waiting for {what}."
        time.sleep(0.02)


class Python:
    """`python ARGUMENTS`, started at once, with its output in a file in `folder`.

    It is a fork of a process that has loaded TensorFlow, unless `cold`. See `forks`.
    """

    def __init__(self, folder, *arguments, env=None, cwd=None, cold=False):
        self._log = Path(folder, f"output-{time.time_ns()}.log")
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)])}
        self.process = forks.start(arguments, self._log, variables | (env or {}), cwd, cold)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None, text)
        assert text in self.output

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def finish(self, status):
        """Waits for the end, and returns the output."""
        with self:
            assert self.process.wait(PATIENCE_SECS) == status, self.output
        return self.output


class Command(Python):
    """`tfa-ext ALGORITHM --root_dir=ROOT ...`. A fork saves no policy, unless `exports`."""

    def __init__(
        self, root, *flags, algorithm="rnd", env=None, script=None, cold=False, exports=False
    ):
        self.root = Path(root)
        variables = {
            # Many commands compile the same update, so those of one pytest process share it.
            "TF_XLA_FLAGS": f"--tf_xla_persistent_cache_directory={self.root.parents[1] / 'xla'}",
            forks.SKIPS_EXPORTS: "" if exports else "1",
        }
        script = script or TESTS.parent / "examples" / f"train_eval_{algorithm}.py"
        arguments = (script, f"--root_dir={root}", *flags)
        super().__init__(self.root.parent, *arguments, env=variables | (env or {}), cold=cold)

    @property
    def summary(self):
        return json.loads((self.root / "summary.json").read_text())

    @property
    def metrics(self):
        lines = (self.root / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line, parse_constant=_not_strict) for line in lines]


def _not_strict(word):
    raise AssertionError(f"{word} is not strict JSON")
