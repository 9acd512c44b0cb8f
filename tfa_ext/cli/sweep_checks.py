"""Rehearses a sweep's configuration, so that a mistake is refused before any trial starts."""

import contextlib
import dataclasses
import io
import pickle
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tfa_ext import algorithms
from tfa_ext.cli import process
from tfa_ext.configuration.bindings import run_bindings
from tfa_ext.configuration.statements import Assignment
from tfa_ext.errors import ConfigError
from tfa_ext.reporting.run_settings import NOT_COMPARED
from tfa_ext.supervision.process.supervisor import run_supervised
from tfa_ext.sweeps.plan import ALGORITHM, Kind, Plan, Values, algorithm_of, idle_in_all

if TYPE_CHECKING:
    from tfa_ext.training.build import Sources
    from tfa_ext.training.train_eval import Rehearsal


class Findings(NamedTuple):
    plan: Plan  # with its environment filled in, and what each trial leaves unused
    peak_bytes: int  # the memory plan of the smallest trial, for the largest algorithm and task
    memory_limit_gb: float | None
    num_threads: int | None = None
    bound: Collection[str] = ()  # the names that the user has set
    refusals: Sequence[str] = ()  # a sentence for each setting that no run would use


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
    from tfa_ext.training import build

    known_as = {}
    for algorithm in plan.varied:
        with run_bindings(algorithms.ALIASES) as bindings:
            given = build.read_sources(bindings, _sources(plan, {ALGORITHM: repr(algorithm)}))
            bound = bindings.given()
            for name, varied in plan.space.items():
                for text in varied.examples:
                    bindings.read_text(f"{name} = {text}", "--vary")
                    bindings.check_macros()
            known_as[algorithm] = {
                name: _scope(name) + bindings.usual_name(name) for name in _names(plan)
            }
        _refuse_flags_that_are_varied(plan, algorithm, known_as[algorithm])
    if not isinstance(given.env_name, str):
        raise ConfigError("A sweep takes environments by id. Give --env_name=module:Id.")
    plan = dataclasses.replace(plan, environments=plan.environments or [given.env_name])

    kinds, peak = [], 0
    refusals: dict[str, str] = {}
    for algorithm, names in known_as.items():
        for environment in plan.environments:
            built = _build_each_kind(plan, algorithm, environment)
            peak = max(peak, min(each.planned_peak_bytes for _, each in built))
            for values, each in built:
                idle = frozenset(name for name in names if names[name] in each.unused)
                kinds.append(Kind(values, environment, idle, _defaults(each, names.values())))
                refusals |= {x: each.refusals[names[x]] for x in idle if names[x] in each.refusals}
    refusals |= {
        name: f"These runs never use {name}, so varying it would change nothing."
        for name in plan.space
    }
    return Findings(
        dataclasses.replace(plan, kinds=kinds, varied=_varied(plan, kinds)),
        peak,
        given.memory_limit_gb,
        given.num_threads,
        bound,
        sorted({refusals[name] for name in idle_in_all(kinds) & refusals.keys()}),
    )


def _build_each_kind(
    plan: Plan, algorithm: str, environment: str
) -> list[tuple[Values, "Rehearsal"]]:
    """Builds every combination of the values that can switch a part on or off.

    One that is refused is left to fail as a trial, unless they all are.
    """
    from tfa_ext.training import train_eval

    switches = [name for name, values in plan.space.items() if values.can_switch_parts]
    built, errors = [], []
    for kind in plan.combinations(algorithm, switches):
        for end in (-1, 0):  # of the other settings' values, one of which may be out of range
            values = {name: kind.get(name, x.examples[end]) for name, x in plan.space.items()}
            sources = _sources(plan, kind | values, env_name=environment, root_dir=None)
            try:
                built.append((kind, train_eval.rehearse(sources)))
                break
            except ConfigError as error:
                errors.append(error)
    if not built:
        raise errors[0]
    return built


def _sources(plan: Plan, values: Values, **more: Any) -> "Sources":
    from tfa_ext.training import build

    algorithm = algorithm_of(values)
    varied = [f"{name} = {values[name]}" for name in plan.space if name in values]
    overrides = {"algorithm": algorithm, **plan.overrides[algorithm], "dry_run": True, **more}
    return build.Sources(plan.gin_files, [*plan.gin_params, *varied], overrides, "the flag --{}")


def _names(plan: Plan) -> set[str]:
    """Of all that a trial's gin file sets, as they are written there."""
    given = (*plan.file_statements, *plan.param_statements())
    flags = (f"train_eval.{name}" for each in plan.overrides.values() for name in each)
    return {*(each.name for each in given if isinstance(each, Assignment)), *flags, *plan.space}


def _scope(name: str) -> str:
    return "".join(name.rpartition("/")[:2]) if "." in name else ""


def _refuse_flags_that_are_varied(plan: Plan, algorithm: str, known_as: Mapping[str, str]) -> None:
    varied = {known_as[name] for name in plan.space}
    if len(varied) < len(plan.space):
        raise ConfigError("One setting is varied under two names. Put all its values in one list.")
    for flag in plan.overrides[algorithm]:
        if (name := known_as[f"train_eval.{flag}"]) in varied:
            raise ConfigError(f"{name} is varied, so --{flag} would have no effect. Remove one.")


def _defaults(rehearsal: "Rehearsal", given: Collection[str]) -> dict[str, str]:
    """The settings that came from presets and from the code, and so are in no identity."""
    return {
        name: text
        for name, text in rehearsal.settings.items()
        if "." in name and name not in given and not NOT_COMPARED.fullmatch(name)
    }


def _varied(plan: Plan, kinds: Sequence[Kind]) -> dict[str, list[str]]:
    """The names that have an effect in some trial of each algorithm."""
    varied = {}
    for algorithm in plan.varied:
        idle = idle_in_all([each for each in kinds if algorithm_of(each.values) == algorithm])
        varied[algorithm] = [name for name in plan.space if name not in idle]
    return varied
