"""The manual against the code."""

import inspect
import re
import shlex
from pathlib import Path

import forks
import gin
import pytest
from commands import TINY_NETWORK, Python, imports_tfa_ext_first

import tfa_ext
from tfa_ext import _api, _startup, algorithms
from tfa_ext.configuration.successors import SUCCESSORS
from tfa_ext.training.cluster import find_cluster

ROOT = Path(__file__).parents[1]
PAGES = {
    p.name: p.read_text(encoding="utf-8") for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.S)
BLOCKS = BLOCK.findall("".join(PAGES[name] for name in sorted(PAGES) if name != "guide.md"))
CONFIGURABLES = {
    each.name: each
    for name, each in gin.config._REGISTRY.items()
    if name.startswith("tfa_ext.") and each.wrapped.__module__.startswith("tfa_ext.")
}
SHORT = [
    "train_eval.num_environment_steps = 32",
    "train_eval.num_parallel_environments = 2",
    "train_eval.rollout_length = 8",
    "train_eval.max_eval_episode_steps = 10",
    "train_eval.num_eval_episodes = 1",
    *TINY_NETWORK,
]
TRACKED_AS_LOGGED = """
tracked = mlflow.MlflowClient().get_metric_history(mlflow.last_active_run().info.run_id, "loss")
logged = [(record["env_steps"], record["loss"]) for record in result.metrics]
assert len(logged) > 1 and sorted((each.step, each.value) for each in tracked) == logged
"""
WITH_STAND_IN_RUNS = (
    "import sys, stand_in_run, tfa_ext.cli, tfa_ext.sweeps.pool as pool\n"
    "pool._BOOT, pool._TICK_SECS = stand_in_run.BOOT, 0.02\n"
    "tfa_ext.cli.main(sys.argv[1:])"
)


def blocks(language):
    return [block for each, block in BLOCKS if each == language]


def test_every_block_is_output_or_of_a_kind_that_is_run():
    assert {language for language, _ in BLOCKS} == {"text", "json", "gin", "python", "sh"}


def test_the_lists_of_public_names_agree():
    assert set(CONFIGURABLES) == _startup._OUR_GIN_NAMES
    assert set(tfa_ext.__all__) == {*_api.__all__, "ConfigError", "TrainingError"}
    assert [name for name in tfa_ext.__all__ if f"`{name}`" not in PAGES["api.md"]] == []


def test_the_migration_page_lists_every_name_that_has_a_successor():
    assert [name for name in SUCCESSORS if f"`{name}`" not in PAGES["migrating.md"]] == []


def section_of(name):
    found = re.search(rf"## {name}\n(.*?)(\n## |\Z)", PAGES["configuration.md"], re.S)
    return found and found[1]


def listed_defaults(name):
    """Those of its table, and those that it says it shares with another section."""
    rows = re.findall(r"^\| (`.+?`) \| `(.+?)` \|", section_of(name), re.M)
    listed = {key: default for keys, default in rows for key in re.findall(r"\w+", keys)}
    for other, keys in re.findall(r"^As for `(\w+)`:([^.]*)", section_of(name), re.M):
        listed |= {key: listed_defaults(other)[key] for key in re.findall(r"\w+", keys)}
    return listed


@pytest.mark.parametrize("name", sorted(CONFIGURABLES))
def test_every_gin_setting_is_documented(name):
    configurable = CONFIGURABLES[name]
    parameters = inspect.signature(configurable.wrapped).parameters
    defaults = {
        key: p.default for key, p in parameters.items() if key not in (configurable.denylist or ())
    }
    if section_of(name) is None:
        pages = {"Kfac": "kfac.md", "NetworkPair": "api.md", "RndPpoClipAgent": "tf_agents.md"}
        page = pages.get(name, "environments.md")
        assert [key for key in defaults if not re.search(rf"\b{key}\b", PAGES[page])] == []
        return
    assert listed_defaults(name) == {key: repr(value) for key, value in defaults.items()}


def test_the_python_snippets_run_each_in_a_new_process(tmp_path):
    """In the order of their pages, since one loads the policy that another trains."""
    assert len(blocks("python")) >= 8
    variables = {"MLFLOW_DISABLE_TELEMETRY": "true", forks.SKIPS_COMPILING: "1"}
    options = {"cwd": tmp_path, "env": variables}
    for block in blocks("python"):
        is_plain_tensorflow = "tfa_ext" not in block
        assert is_plain_tensorflow or imports_tfa_ext_first(block), block
        checks = TRACKED_AS_LOGGED * ("mlflow" in block)
        Python(tmp_path, "-c", block + checks, cold=is_plain_tensorflow, **options).finish(0)


@pytest.mark.parametrize("block", blocks("gin"))
def test_the_gin_snippets_run_each_in_a_new_process(tmp_path, block):
    code = f"import tfa_ext; tfa_ext.train_eval(gin_param={block!r}, dry_run=True)"
    Python(tmp_path, "-c", code, cwd=tmp_path).finish(0)


def test_the_commands_run_each_in_a_new_process(tmp_path, monkeypatch):
    """In the order of their pages. `installs` runs the installers.

    Training is cut short, and is a dry run where no other command reads its folder.
    """
    starts = {
        "tfa-ext": [],
        "python run.py": [],
        "python examples/train_eval_rnd.py": ["rnd"],
        "python examples/train_eval_acktr.py": ["acktr"],
    }
    lines = [line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines()]
    lines = [line for line in lines if not re.match("(uv )?pip |python run.py test", line)]
    assert len(lines) >= 10
    for line in lines:
        variables = dict(forks.BRIEF)
        while found := re.match(r"(\w+)=('.*?'|\S+) +(.*)", line):
            variables[found[1]], line = found[2].strip("'"), found[3]
        if "TF_CONFIG" in variables:  # its machines do not exist
            with monkeypatch.context() as patch:
                patch.setenv("TF_CONFIG", variables.pop("TF_CONFIG"))
                assert find_cluster().size == 2
            line += " --dry_run"
        (start,) = [start for start in starts if line.startswith(start)]
        arguments = shlex.split(line.removeprefix(start), comments=True)
        arguments = [*starts[start], *arguments]
        if arguments[0] in algorithms.TABLE and "--dry_run" not in arguments:
            folder = re.search(r"--root_dir=(\S+)", line)[1]
            is_read = sum(bool(re.search(rf"{folder}\b", each)) for each in lines) > 1
            arguments = [x for x in arguments if not (is_read and "--num_environment_steps" in x)]
            arguments += [f"--gin_param={each}" for each in SHORT] if is_read else ["--dry_run"]
        program = ("-c", WITH_STAND_IN_RUNS) if arguments[0] == "sweep" else ("-m", "tfa_ext")
        Python(tmp_path, *program, *arguments, env=variables, cwd=tmp_path).finish(0)
    made = {path.name for path in tmp_path.rglob("*")}
    assert {"pong.mp4", "cartpole.mp4", "report.html", "scores.csv", "figure.pdf"} <= made


def test_the_guide_runs_from_top_to_bottom_in_one_folder(tmp_path):
    """A block that starts with a file's name is that file. Training is cut short."""
    for language, block in BLOCK.findall(PAGES["guide.md"]):
        if named := re.match(r"# (\S+)\n", block):
            (tmp_path / named[1]).write_text(block + "\n".join(SHORT) * (language == "gin"))
        elif language == "python":
            assert "boxes" in Python(tmp_path, "-c", block, cwd=tmp_path).finish(0)
        for line in block.replace("\\\n", "").splitlines() * (language == "sh"):
            _, *arguments = shlex.split(line)
            program = ("-c", WITH_STAND_IN_RUNS) if arguments[0] == "sweep" else ("-m", "tfa_ext")
            variables = forks.BRIEF | {forks.SKIPS_EXPORTS: "" if "tuned" in line else "1"}
            Python(tmp_path, *program, *arguments, env=variables, cwd=tmp_path).finish(0)
    assert "shop:top_up" in (tmp_path / "steps.csv").read_text()


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT if name == "README.md" else ROOT / "docs") / (file or name)
            assert target.exists(), (name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
                slugs = [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
                assert anchor in slugs, (name, anchor)
