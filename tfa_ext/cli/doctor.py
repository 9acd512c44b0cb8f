"""`tfa-ext doctor`: checks the installation and the machine, and gives the fix for each failure.

Whatever needs TensorFlow or the emulator runs in a subprocess, so the doctor survives their faults.
"""

import argparse
import itertools
import os
from collections.abc import Iterator

from tfa_ext import console
from tfa_ext.cli.doctor_versions import Finding, check_packages, check_python
from tfa_ext.errors import check_float
from tfa_ext.supervision import devices
from tfa_ext.supervision.memory import limits
from tfa_ext.supervision.process import children
from tfa_ext.supervision.process.isolated import run_isolated

_TIMEOUT_SECS = 120.0
_MIN_MEMORY_BYTES = 2**30  # TensorFlow and TF-Agents take 0.7 GiB on import
_GAME = "ALE/Pong-v5"

_KERAS_CHECK = """
import tensorflow as tf
report(legacy=not hasattr(tf.keras, "ops"))  # keras.ops came with Keras 3
import tf_agents
"""
_ROM_CHECK = f"""
import ale_py, gymnasium
gymnasium.register_envs(ale_py)
environment = gymnasium.make("{_GAME}")
environment.reset(seed=0)
environment.step(0)
"""


def main(argv: list[str]) -> int:
    """Prints the report. `argv` is what follows `doctor`. Returns 1 if a check failed, else 0."""
    parser = argparse.ArgumentParser(
        prog="tfa-ext doctor",
        description="Check versions, Keras, ROMs, limits and devices, and say how to fix them.",
    )
    parser.add_argument(
        "--timeout_secs",
        type=seconds,
        default=_TIMEOUT_SECS,
        help="the deadline of each check that runs in a subprocess (default: %(default)g)",
    )
    timeout = parser.parse_args(argv).timeout_secs
    findings = itertools.chain(
        check_python(),
        check_packages(),
        _check_limits(),
        _check_keras(timeout),
        _check_roms(timeout),
        _check_devices(timeout),
    )
    failures = 0
    for finding in findings:
        console.say(f"{'FAIL' if finding.fix else 'ok':<6}{finding.topic:<16} {finding.detail}")
        if finding.fix:
            console.say(f"      Fix: {finding.fix}")
            failures += 1
    console.say(f"Failed checks: {failures}." if failures else "All checks passed.")
    return 1 if failures else 0


def seconds(text: str) -> float:
    """Parses a positive duration. argparse shows this function's name when it fails."""
    return check_float("--timeout_secs", float(text), low_open=True)


def _check_limits() -> Iterator[Finding]:
    yield Finding("CPU limit", f"{limits.cpu_limit()} of the machine's {os.cpu_count()} cores")
    memory = limits.memory_limit()
    fix = (
        "Free some memory or raise the container's limit: the smallest run needs about "
        f"{console.format_bytes(_MIN_MEMORY_BYTES)}."
    )
    yield Finding("Memory limit", str(memory), fix if memory.usable < _MIN_MEMORY_BYTES else "")
    missing = "; ".join(children.missing_guards())
    yield Finding("Guards", f"on this platform {missing}" if missing else "all available")


def _check_keras(timeout: float) -> Iterator[Finding]:
    outcome = run_isolated(_KERAS_CHECK, timeout)
    if outcome.reports and not outcome.reports[0]["legacy"]:
        yield Finding(
            "Keras",
            "tf.keras is Keras 3, but TF-Agents needs Keras 2",
            "Install the tf-keras that has the same minor version as tensorflow.",
        )
    elif outcome.failure:
        yield Finding(
            "Keras",
            f"importing TensorFlow and TF-Agents {outcome.failure}",
            "Apply any fixes above. If there are none, reinstall in a new virtual environment.",
        )
    else:
        yield Finding("Keras", "tf.keras is Keras 2, and TF-Agents imports")


def _check_roms(timeout: float) -> Iterator[Finding]:
    failure = run_isolated(_ROM_CHECK, timeout).failure
    if failure is None:
        yield Finding("Atari ROMs", f"{_GAME} loads and steps")
        return
    fix = "The ROMs come with ale-py: pip install --force-reinstall --no-deps ale-py"
    if "ALE_ROMS_DIR" in os.environ:
        fix = "Unset ALE_ROMS_DIR, to use the ROMs that come with ale-py."
    yield Finding("Atari ROMs", f"loading {_GAME} {failure}", fix)


def _check_devices(timeout: float) -> Iterator[Finding]:
    yield from _describe("CPU", devices.probe_cpu(timeout))
    gpus = devices.probe_gpus(timeout)
    yield from _describe("GPU", gpus)
    if not gpus.usable and not gpus.problems:
        yield Finding(
            "GPU", "none (no driver, or hidden by CUDA_VISIBLE_DEVICES); runs use the CPU"
        )


def _describe(kind: str, probe: devices.Probe) -> Iterator[Finding]:
    for device in probe.usable:
        detail = "a matrix product, a convolution, XLA and an eigendecomposition are correct"
        if device.name != kind:
            detail = f"{device.name}: {detail}"
        if device.free_bytes is not None:
            detail += f"; {console.format_bytes(device.free_bytes)} free"
        yield Finding(f"{kind} {device.number}", detail)
    for problem in probe.problems:
        yield Finding(kind, problem, probe.fix)
