"""A folder imports only from those listed after it."""

import ast
import re
from pathlib import Path

import tfa_ext

PACKAGE = Path(tfa_ext.__file__).parent
LAYERS = [
    "cli",
    "_api",
    "sweeps",
    "training",
    "run_folder",
    "reporting",
    "agents",
    "learning",
    "policies",
    "saved_states",
    "exploration",
    "replay",
    "tree_search",
    "kfac",
    "optimizers",
    "compute",
    "acting",
    "networks",
    "normalization",
    "environments",
    "_startup",
    "algorithms",
    "configuration",
    "supervision",
    "keywords",
    "compat",
    "xla_cache",
    "state",
    "run_folder.migrations",
    "specs",
    "console",
    "errors",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(parts):
    """A module that is listed by itself is a layer of its own."""
    module = ".".join(parts[:2])
    return module if module in LAYERS else parts[0]


def test_imports_point_downwards():
    for path in PACKAGE.rglob("*.py"):
        layer = layer_of(path.relative_to(PACKAGE).with_suffix("").parts)
        if not layer.startswith("__"):
            ours = [name for name in imports(path) if name.startswith("tfa_ext.")]
            used = {layer_of(name.split(".")[1:]) for name in ours}
            assert used <= set(LAYERS[LAYERS.index(layer) :]), path


def test_supervision_and_migrations_import_no_tensorflow():
    for path in [*(PACKAGE / "supervision").rglob("*.py"), PACKAGE / "run_folder/migrations.py"]:
        assert not [name for name in imports(path) if name.startswith(("tensorflow", "tf_"))], path


def test_the_run_knows_no_concrete_agent_bonus_or_optimiser():
    """It sees the three interfaces. Only `algorithms.TABLE` names what is behind them."""
    interfaces = (
        "agents.algorithm.",
        "policies.policy.",
        "exploration.runner.",
        "compute.replicas.",
        "compute.placement",
    )
    concrete = (
        "agents",
        "learning",
        "policies",
        "optimizers",
        "exploration",
        "compute",
        "kfac",
        "networks",
        "normalization",
    )
    classes = re.compile(
        r"\b((RndPpo|Acktr|Dqn|EfficientZero)Agent|ActorCritic\w*|\w+Bonus|Kfac|FirstOrder)\b"
    )
    for folder in ("cli", "sweeps", "training", "run_folder", "reporting", "acting"):
        for path in (PACKAGE / folder).glob("*.py"):
            ours = [name.removeprefix("tfa_ext.") for name in imports(path)]
            reached = [name for name in ours if name.startswith(concrete)]
            assert [name for name in reached if not name.startswith(interfaces)] == [], path
            tree = ast.parse(path.read_text(encoding="utf-8"))
            names = [getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(tree)]
            assert not classes.findall(" ".join(names)), path
