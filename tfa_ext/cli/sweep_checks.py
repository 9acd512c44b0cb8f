"""Rehearses a sweep's configuration, so that a mistake is refused before any trial starts."""

import contextlib
import dataclasses
import io
import pickle
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from tfa_ext import algorithms
from tfa_ext.cli import process
from tfa_ext.configuration.bindings import run_bindings
from tfa_ext.errors import ConfigError
from tfa_ext.supervision.process.supervisor import run_supervised
from tfa_ext.sweeps.plan import Plan


class Findings(NamedTuple):
    plan: Plan  # with its environment filled in, and each algorithm's share of the settings
    peak_bytes: int  # the largest memory plan, before any setting is varied
    memory_limit_gb: float | None
    bound: Collection[str] = ()  # the names that the user has set


def rehearse(plan: Plan, aloud: bool) -> Findings | int:
    """Returns an exit status if the rehearsal, which has a supervised process, did not pass."""
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "findings")
        return run_supervised(_rehearse, plan, aloud, answer) or pickle.loads(answer.read_bytes())


def _rehearse(plan: Plan, aloud: bool, answer: Path) -> int:
    process.load_package()
    with contextlib.ExitStack() as stack:
        if not aloud:  # the runs say all of it again
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        answer.write_bytes(pickle.dumps(_findings(plan)))
    return 0


def _findings(plan: Plan) -> Findings:
    from tfa_ext.training import build, train_eval

    def sources(algorithm: str, **more: object) -> build.Sources:
        overrides = {"algorithm": algorithm, **plan.overrides[algorithm], **more}
        files = plan.included(algorithm)
        return build.Sources(files, plan.gin_params, overrides, "the flag --{}")

    with run_bindings(algorithms.ALIASES) as bindings:
        given = build.read_sources(bindings, sources(next(iter(plan.varied)), dry_run=True))
        bound = bindings.given()
        for name, values in plan.space.items():
            for text in values.examples:
                bindings.read_text(f"{name} = {text}", "--vary")
                bindings.check_macros()
        known_as = {name: bindings.usual_name(name) for name in plan.space}
    if not isinstance(given.env_name, str):
        raise ConfigError("A sweep takes environments by id. Give --env_name=module:Id.")
    plan = dataclasses.replace(plan, environments=plan.environments or [given.env_name])

    used: dict[str, set[str]] = {algorithm: set() for algorithm in plan.varied}
    peak = 0
    for algorithm in plan.varied:
        for name in plan.environments:
            dry = sources(algorithm, env_name=name, root_dir=None, dry_run=True)
            with train_eval.open_run(dry) as run:
                used[algorithm] |= run.settings_in_force().keys()
                peak = max(peak, run.planned_peak_bytes)
    # A setting that no algorithm uses yet may be switched on by another that is varied.
    by_any = set().union(*used.values())
    varied = {
        algorithm: [name for name in plan.space if known_as[name] not in by_any - names]
        for algorithm, names in used.items()
    }
    if len(plan.space) == 1 and (
        idle := [name for name in plan.space if known_as[name] not in by_any]
    ):
        raise ConfigError(f"These runs never use {idle[0]}, so varying it would change nothing.")
    return Findings(dataclasses.replace(plan, varied=varied), peak, given.memory_limit_gb, bound)
