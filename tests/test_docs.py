"""The manual against the code."""

import inspect
import re
import shlex
from pathlib import Path

import gin
import pytest
import stand_in_run
from commands import TINY_NETWORK

import tfa_ext
from tfa_ext import _api, _startup, algorithms, console
from tfa_ext.cli import evaluate, main, process, sweep_checks, train
from tfa_ext.configuration.successors import SUCCESSORS
from tfa_ext.reporting import run_files
from tfa_ext.sweeps import pool
from tfa_ext.training.cluster import find_cluster

pytestmark = pytest.mark.usefixtures("_without_xla")
ROOT = Path(__file__).parents[1]
PAGES = {
    p.name: p.read_text(encoding="utf-8") for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
BLOCKS = re.findall(r"```(\w*)\n(.*?)```", "".join(PAGES[name] for name in sorted(PAGES)), re.S)
CONFIGURABLES = {
    each.name: each for name, each in gin.config._REGISTRY.items() if name.startswith("tfa_ext.")
}
SHORT = [
    "train_eval.num_environment_steps = 32",
    "train_eval.num_parallel_environments = 2",
    "train_eval.rollout_length = 8",
    "train_eval.max_eval_episode_steps = 10",
    "train_eval.num_eval_episodes = 1",
    *TINY_NETWORK,
]


def blocks(language):
    return [block for each, block in BLOCKS if each == language]


def test_every_block_is_output_or_of_a_kind_that_is_run():
    assert {language for language, _ in BLOCKS} == {"text", "gin", "python", "sh"}


def test_the_lists_of_public_names_agree():
    assert set(CONFIGURABLES) == _startup._OUR_GIN_NAMES
    assert set(tfa_ext.__all__) == {*_api.__all__, "ConfigError", "TrainingError"}
    assert [name for name in tfa_ext.__all__ if f"`{name}`" not in PAGES["api.md"]] == []


def test_the_migration_page_lists_every_name_that_has_a_successor():
    assert [name for name in SUCCESSORS if f"`{name}`" not in PAGES["migrating.md"]] == []


@pytest.mark.parametrize("name", sorted(CONFIGURABLES))
def test_every_gin_setting_is_documented(name):
    configurable = CONFIGURABLES[name]
    parameters = inspect.signature(configurable.wrapped).parameters
    defaults = {
        key: p.default for key, p in parameters.items() if key not in (configurable.denylist or ())
    }
    section = re.search(rf"## {name}\n(.*?)(\n## |\Z)", PAGES["configuration.md"], re.S)
    if section is None:
        page = {"Kfac": "kfac.md", "NetworkPair": "api.md"}.get(name, "environments.md")
        assert [key for key in defaults if not re.search(rf"\b{key}\b", PAGES[page])] == []
        return
    rows = re.findall(r"^\| (`.+?`) \| `(.+?)` \|", section[1], re.M)
    listed = {key: default for keys, default in rows for key in re.findall(r"\w+", keys)}
    assert listed == {key: repr(value) for key, value in defaults.items()}


def test_the_python_snippets_run(tmp_path, monkeypatch):
    """In the order of their pages, since one loads the policy that another trains."""
    monkeypatch.chdir(tmp_path)
    assert len(blocks("python")) >= 8
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for block in blocks("python"):
        exec(block, {"__name__": "snippet"})

    import mlflow

    tracked = mlflow.MlflowClient().get_metric_history(mlflow.last_active_run().info.run_id, "loss")
    logged = run_files.points(run_files.read_metrics(tmp_path / "runs/tracked"), "loss")
    assert len(logged) > 1 and sorted((each.step, each.value) for each in tracked) == logged


@pytest.mark.parametrize("block", blocks("gin"))
def test_the_gin_snippets_run(block, capsys):
    tfa_ext.train_eval(gin_param=block, dry_run=True)
    assert "never uses" not in capsys.readouterr().err


def test_the_commands_run(tmp_path, monkeypatch):
    """In the order of their pages. `run.py` has run the installers.

    Training is cut short, and is a dry run where no other command reads its folder.
    """
    starts = {
        "tfa-ext": [],
        "python run.py": [],
        "python examples/train_eval_rnd.py": ["rnd"],
        "python examples/train_eval_acktr.py": ["acktr"],
    }
    # In this process, so that each need not load TensorFlow. tests/cli runs them under supervision.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(process, "load_package", lambda: None)
    monkeypatch.setattr(console, "send_all_to_stderr", lambda: None)
    for module in (train, evaluate, sweep_checks):
        monkeypatch.setattr(module, "run_supervised", lambda target, *args: target(*args))
    monkeypatch.setattr(pool, "_BOOT", stand_in_run.BOOT)
    monkeypatch.setattr(pool, "_TICK_SECS", 0.02)
    lines = [line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines()]
    lines = [line for line in lines if not re.match("(uv )?pip |python run.py test", line)]
    assert len(lines) >= 10
    for line in lines:
        if found := re.match("TF_CONFIG='(.*)' +(.*)", line):  # its machines do not exist
            with monkeypatch.context() as patch:
                patch.setenv("TF_CONFIG", found[1])
                assert find_cluster().size == 2
            line = f"{found[2]} --dry_run"
        (start,) = [start for start in starts if line.startswith(start)]
        arguments = shlex.split(line.removeprefix(start), comments=True)
        arguments = [*starts[start], *arguments]
        if arguments[0] in algorithms.TABLE and "--dry_run" not in arguments:
            arguments = [x for x in arguments if not x.startswith("--num_environment_steps")]
            folder = re.search(r"--root_dir=(\S+)", line)[1]
            is_read = sum(folder in each for each in lines) > 1
            arguments += [f"--gin_param={each}" for each in SHORT] if is_read else ["--dry_run"]
        with pytest.raises(SystemExit, match="^0$"):
            main(arguments)
        gin.clear_config()
    made = {path.name for path in tmp_path.rglob("*")}
    assert {"pong.mp4", "cartpole.mp4", "report.html", "scores.csv", "figure.pdf"} <= made


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT if name == "README.md" else ROOT / "docs") / (file or name)
            assert target.exists(), (name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
                slugs = [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
                assert anchor in slugs, (name, anchor)
