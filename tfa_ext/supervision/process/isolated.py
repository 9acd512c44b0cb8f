"""Runs a check that may hang or crash in a process of its own, under a deadline."""

import json
import os
import subprocess
import tempfile
from typing import Any, NamedTuple

from tfa_ext.supervision import phases
from tfa_ext.supervision.process import children

_REPORT_MARK = "tfa-ext report: "
_PREAMBLE = f"""import json
from {children.__name__} import prepare_child
prepare_child(int(sys.argv[1]))
def report(**fields):
    print("\\n{_REPORT_MARK}" + json.dumps(fields), flush=True)
"""
_EPILOGUE = "\nos._exit(0)"
_CHECK_SECS = 0.1
_SECS_TO_DIE = 2.0


class Outcome(NamedTuple):
    """What a check reported, and what went wrong if it did not reach its end."""

    reports: list[dict[str, Any]]
    failure: str | None


def run_isolated(code: str, timeout_secs: float) -> Outcome:
    """Runs Python `code`, which passes results back by calling `report(**fields)`."""
    with tempfile.TemporaryFile() as output:
        with children.stop_signals_held():
            process = children.start_python(
                _PREAMBLE + code + _EPILOGUE,
                str(os.getpid()),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            in_time = _wait(process, phases.Deadline(timeout_secs))
        finally:
            process.kill()
            # A process inside a wedged driver cannot even be killed, and must not hold us up.
            _ended(process, _SECS_TO_DIE)
        output.seek(0)
        lines = output.read().decode(errors="replace").splitlines()
    reports = [
        json.loads(line.removeprefix(_REPORT_MARK))
        for line in lines
        if line.startswith(_REPORT_MARK)
    ]
    if not in_time:
        return Outcome(reports, f"did not finish in {timeout_secs:g} s")
    if process.returncode == 1 and (error := _last_error(lines)):
        return Outcome(reports, f"failed with {error}")
    return Outcome(
        reports, children.describe_exit(process.returncode) if process.returncode else None
    )


def _wait(process: "subprocess.Popen[bytes]", deadline: phases.Deadline) -> bool:
    while not _ended(process, _CHECK_SECS):
        if deadline.expired():
            return False
        phases.poll()  # this wait has a deadline of its own
    return True


def _ended(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


def _last_error(lines: list[str]) -> str | None:
    """Returns the line that names the exception at the end of the last traceback."""
    starts = [index for index, line in enumerate(lines) if line.startswith("Traceback (most")]
    after = lines[starts[-1] + 1 :] if starts else []
    return next((line[:300] for line in after if line and not line[0].isspace()), None)
