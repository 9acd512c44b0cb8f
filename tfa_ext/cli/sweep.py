"""`tfa-ext sweep`."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tfa_ext import algorithms, console, errors
from tfa_ext.algorithms import Flag
from tfa_ext.cli import sweep_checks
from tfa_ext.cli.flags import SETTINGS, TrainingFlags
from tfa_ext.configuration import files, saved, statements
from tfa_ext.configuration.statements import Include, Statement
from tfa_ext.console import format_count
from tfa_ext.errors import ConfigError
from tfa_ext.reporting import run_files
from tfa_ext.reporting.extras import import_extra
from tfa_ext.run_folder import file_lock
from tfa_ext.supervision import status
from tfa_ext.supervision.memory import limits
from tfa_ext.supervision.phases import StopRequested
from tfa_ext.sweeps import space
from tfa_ext.sweeps.plan import FOLDER_ID, Plan
from tfa_ext.sweeps.pool import THREAD_SETTINGS, Pool

_FLAGS = {
    "root_dir": Flag("text", "The sweep's folder. Repeat a command to resume its sweep."),
    "env_name": Flag("text", "Gymnasium ids, with commas between them. Also --env."),
    "random_seed": Flag("count", "The same as --seeds, for one seed."),
    "seeds": Flag("text", "Each trial runs all of these. Default: 1,2,3."),
    "vary": Flag(
        "texts",
        'Such as "Adam.learning_rate=[1e-3, 3e-4]", or a range: log(1e-4, 1e-2), '
        "linear(0.9, 0.99), integers(2, 10). Repeatable.",
    ),
    "trials": Flag("count", "How many settings to try in all, if one is a range. Default: 20."),
    "objective": Flag(
        "text", "What ranks trials, such as info/is_success, or -info/cost to minimise."
    ),
    "prune": Flag("switch", "Stop the trials that fall behind."),
    "jobs": Flag("count", "Runs side by side. Default: as many as cores and memory allow."),
    "storage": Flag("text", "A database URL, to share the study. Default: a file in the folder."),
    "study": Flag("text", "The study's name in that database. Default: sweep."),
}
_Share = tuple[int, int, int, Sequence[str]]
_RETURNS_AND_LENGTHS = ("eval_return", "eval_length", "episode_return", "episode_length")
_BEST = "best.gin"
_DEFAULT_TRIALS = 20
_MOST_TRIALS = 1000
_ROOM_OVER_PLAN = 1.2  # the guard's margin, and what plans differ by from one start to the next


def main(arguments: Sequence[str]) -> int:
    has_names = bool(arguments) and not arguments[0].startswith("-")
    names = _listed("the algorithms", arguments[0]) if has_names else []
    for name in names:
        errors.check_choice("The algorithm", name, algorithms.TABLE)
    tables = [algorithms.TABLE[name].flags for name in names or algorithms.TABLE]
    own = {name: flag for table in tables for name, flag in table.items()}
    known = SETTINGS | _FLAGS | own
    flags = TrainingFlags("sweep ALGORITHM[,ALGORITHM]", known, arguments[has_names:])
    if flags.wants_help:
        console.say(flags.usage())
        return 0
    if flags.log_to_stderr:
        console.send_all_to_stderr()
    given = {name: flags.overrides.pop(name, None) for name in (*_FLAGS, "dry_run")}
    if not names or not (given["root_dir"] or given["dry_run"]):
        raise ConfigError(
            "Name the algorithm and the folder, as in `tfa-ext sweep rnd --root_dir=runs/sweep`. "
            "See --help."
        )
    plan = _plan(names, flags, given)
    num_trials = _count_trials(plan, given["trials"])
    jobs = None if given["jobs"] is None else errors.check_int("--jobs", given["jobs"])
    import_extra("optuna", '"optuna>=5,<5.1"')

    console.say("Checking the sweep's settings. Loading TensorFlow...")
    findings = sweep_checks.rehearse(plan, aloud=bool(given["dry_run"]))
    if isinstance(findings, int):
        return findings
    root = Path(given["root_dir"] or "").expanduser().absolute()
    if not (root / FOLDER_ID).exists():  # a sweep under way can go on only with its own command
        _refuse_unused(findings, has_seeds=(given["seeds"], given["random_seed"]) != (None, None))
    share = _share_machine(findings, num_trials, jobs)
    if given["dry_run"]:
        return 0
    with _holding(root):
        return _sweep(findings.plan, root, num_trials, share, given)


def _refuse_unused(findings: sweep_checks.Findings, has_seeds: bool) -> None:
    if findings.refusals:
        raise ConfigError("\n".join(findings.refusals))
    if "train_eval.random_seed" in findings.bound and not has_seeds:
        raise ConfigError(
            "The configuration sets train_eval.random_seed, but a sweep takes its seeds from "
            "--seeds. Give that flag, as in --seeds=1,2,3."
        )


def _sweep(
    plan: Plan,
    root: Path,
    num_trials: int | None,
    share: _Share,
    given: dict[str, Any],
) -> int:
    from tfa_ext.sweeps import ranking, storage, study, trials  # these need Optuna

    with storage.naming_failures():
        held = study.Study(plan, root, given["storage"], given["study"] or "sweep", num_trials)
        try:
            with Pool(*share) as pool:
                trials.Sweep(root, held, pool, bool(given["prune"])).run()
        except StopRequested as stop:
            console.warn(f"Stopped: {stop}. The same command resumes the sweep.")
            return 128 + status.counts_as(stop.signal_number)
        outcomes = held.outcomes()
        console.say(f"\n{ranking.table(outcomes, plan.environments)}\n")
        if not outcomes or outcomes[0].score is None:
            raise errors.TrainingError("No trial has finished, so there are no best settings.")
        best = held.plan.gin_text(outcomes[0].values, plan.environments)
        (root / _BEST).write_text(best, encoding="utf-8")
    console.say(f"The best settings are in {root / _BEST}. To compare all the runs:")
    console.say(f"  tfa-ext report {shlex.quote(str(root))} --output=report.pdf")
    return 0


def _plan(names: list[str], flags: TrainingFlags, given: dict[str, Any]) -> Plan:
    if given["seeds"] is not None and given["random_seed"] is not None:
        raise ConfigError("Give --seeds or --random_seed, not both.")
    seeds = next((str(x) for x in (given["seeds"], given["random_seed"]) if x is not None), "1,2,3")
    texts = _listed("--seeds", seeds)
    if not all(text.isdecimal() and int(text) < 2**32 for text in texts):
        raise errors.refuse("--seeds", seeds, "whole numbers with commas between, such as 1,2,3")
    varied = space.parse(given["vary"] or ())
    of_algorithms = {flag for name in names for flag in algorithms.TABLE[name].flags}
    overrides = {
        name: {
            flag: value
            for flag, value in flags.overrides.items()
            if flag in algorithms.TABLE[name].flags or flag not in of_algorithms
        }
        for name in names
    }
    return Plan(
        dict.fromkeys(names, list(varied)),
        varied,
        [] if given["env_name"] is None else _listed("--env_name", given["env_name"]),
        sorted(set(map(int, texts))),
        flags.gin_files,
        flags.gin_params,
        overrides,
        [each for name in flags.gin_files for each in _statements(files.find(name))],
        objective=_objective(given["objective"]),
    )


def _objective(text: str | None) -> str | None:
    name = (text or "").removeprefix("-")
    is_own = name.startswith((run_files.INFO, run_files.EVAL_INFO)) and not name.endswith("/")
    if text is None or is_own or name in _RETURNS_AND_LENGTHS:
        return text
    wanted = f"info/<key>, eval_info/<key>, or one of {', '.join(_RETURNS_AND_LENGTHS)}"
    raise errors.refuse("--objective", text, wanted)


def _statements(path: Path) -> list[Statement]:
    """A run's saved configuration means more than its statements say, so it stays included."""
    if saved.is_saved(files.read_text(path)):
        return [Include(str(path), str(path))]
    return statements.expanded(path)


def _listed(what: str, text: str) -> list[str]:
    parts = [part.strip() for part in text.split(",")]
    if not all(parts) or len(set(parts)) < len(parts):
        raise errors.refuse(what, text, "different values, with commas between them")
    return parts


def _count_trials(plan: Plan, wanted: int | None) -> int | None:
    """None for a grid, which has as many as it has."""
    size = plan.num_combinations()
    if size is None:
        size = errors.check_int("--trials", _DEFAULT_TRIALS if wanted is None else wanted)
    elif wanted is not None:
        raise ConfigError(
            "--trials is for a search, and lists alone make a grid that is run whole. Remove it, "
            "or give a range such as log(1e-4, 1e-2)."
        )
    if size > _MOST_TRIALS:
        raise ConfigError(
            f"The sweep would have {size:,} trials, and the limit is {_MOST_TRIALS:,}. Vary fewer "
            "values, or search ranges with a smaller --trials."
        )
    return size if plan.num_combinations() is None else None


def _share_machine(
    findings: sweep_checks.Findings, num_trials: int | None, jobs: int | None
) -> _Share:
    """Returns the arguments of the `Pool`."""
    plan, cores = findings.plan, limits.cpu_limit()
    trials = num_trials or len(plan.grid())
    memory = limits.memory_limit(findings.memory_limit_gb)
    fitting = max(1, int(memory.usable / (_ROOM_OVER_PLAN * findings.peak_bytes)))
    if jobs is not None and jobs > fitting:
        raise ConfigError(
            f"{jobs} runs of {console.format_bytes(findings.peak_bytes)} do not fit together in "
            f"{memory}. Set --jobs={fitting}."
        )
    side_by_side = max(1, cores // (findings.num_threads or 1))
    size = min(jobs or min(side_by_side, fitting), trials * len(plan.runs))
    threads = findings.num_threads or max(1, cores // size)
    console.say(
        f"{format_count(trials, 'trial')} of {format_count(len(plan.runs), 'run')} each, "
        f"{size} at a time. A run has {format_count(threads, 'thread')} and "
        f"{console.format_bytes(memory.usable / size)}."
    )
    return size, memory.usable, threads, [x for x in THREAD_SETTINGS if x not in findings.bound]


@contextlib.contextmanager
def _holding(root: Path) -> Iterator[None]:
    if (root / run_files.CONFIG).exists():
        raise ConfigError(f"{root} is the folder of a single run. Choose a new --root_dir.")
    in_use = ConfigError(
        f"{root} is in use by another sweep. To help with it, give each machine a --root_dir of "
        "its own and the same --storage."
    )
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(file_lock.holding(root, lambda: in_use))
        except OSError as error:
            raise file_lock.cannot_write(root, error) from error
        yield
