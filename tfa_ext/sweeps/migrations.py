"""Brings a study of an earlier format up to date. Nothing else knows of those formats."""

import dataclasses
import zlib
from pathlib import Path
from typing import Any

from tfa_ext.configuration import files
from tfa_ext.configuration.statements import Assignment
from tfa_ext.reporting import run_files
from tfa_ext.sweeps.plan import GIN_FILES, Plan

FORMAT_VERSION = 2
_FLAGS_WITHOUT_EFFECT = (
    "collect_episodes_per_iteration",
    "replay_buffer_capacity",
    "norm_init_episodes",
)
_SET_FOR_EACH_RUN = (
    *(f"train_eval.{name}" for name in ("root_dir", "env_name", "random_seed", "memory_limit_gb")),
    *("train_eval.num_threads", "load_environment.num_threads"),
)


def identity(stored: dict[str, Any], version: int, plan: Plan, root: Path) -> dict[str, Any]:
    """Returns a study's identity as `Plan.identity` gives it.

    Format 1 has a checksum of each gin file, and nothing of the files that those include. What
    they said is read from the runs in `root`.
    """
    if version == FORMAT_VERSION:
        return stored
    params = dataclasses.replace(plan, gin_params=stored["--gin_param"]).param_statements()
    flags = {k: v for k, v in stored["the other flags"].items() if k not in _FLAGS_WITHOUT_EFFECT}
    stored = stored | {"--gin_param": [each.text for each in params], "the other flags": flags}
    if stored[GIN_FILES] != _checksums(plan):
        return stored
    given = plan.file_statements
    bound = [(index, each) for index, each in enumerate(given) if isinstance(each, Assignment)]
    last = {each.name: (index, each) for index, each in bound}
    replaced = {
        *(each.name for each in params if isinstance(each, Assignment)),
        *(f"train_eval.{name}" for name in flags),
        *plan.space,
        *_SET_FOR_EACH_RUN,
    }
    texts = [each.text for each in given]
    for path in root.glob(f"trial-*/*/*/{run_files.CONFIG}"):
        used = run_files.read_settings(path.parent)
        for name in (used.keys() & last.keys()) - replaced:
            index, assignment = last[name]
            if _is_plain(assignment) and used[name] != repr(assignment.value):
                texts[index] = f"{name} = {used[name]}"
    return stored | {GIN_FILES: texts}


def _checksums(plan: Plan) -> list[str]:
    return [
        files.label(path)
        if files.is_preset(path)
        else f"a file with checksum {zlib.crc32(files.read_text(path).encode()):08x}"
        for path in map(files.find, plan.gin_files)
    ]


def _is_plain(assignment: Assignment) -> bool:
    """A run saves references and dicts in a spelling of its own, and fills in some `None`s."""
    return assignment.value is not None and not set("@{") & set(assignment.text)
