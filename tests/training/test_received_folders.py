"""A run folder may be anyone's. Opening it runs none of its code, and loses no setting."""

import importlib
import shutil
import sys
from pathlib import Path

import gin
import pytest
from commands import TINY_NETWORK

import tfa_ext
from tfa_ext.algorithms import ALIASES
from tfa_ext.cli import evaluate, main, process
from tfa_ext.configuration import saved
from tfa_ext.configuration.bindings import run_bindings
from tfa_ext.training import build, load

pytestmark = pytest.mark.usefixtures("_without_xla", "_without_exports")
CONFIG = "operative_config.gin"
MARKS = "open(__file__ + '.ran', 'w').close()\n"
PROJECT = """
import gin, gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

@gin.configurable
class Pole{n}(CartPoleEnv):
    def __init__(self, length=0.5, render_mode=None):
        super().__init__()
        self.length = length

def heavier(env):
    env.unwrapped.masspole = 0.25
    return env

gymnasium.register("Pole{n}-v0", Pole{n}, max_episode_steps=20)
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory, _without_xla, _without_exports):
    root = tmp_path_factory.mktemp("runs") / "original"
    tfa_ext.train_eval(
        root,
        env_name="CartPole-v1",
        gin_param=[*TINY_NETWORK, "RndBonus.gamma = 0.5"],
        use_rnd=False,
        num_parallel_environments=2,
        rollout_length=16,
        num_environment_steps=32,
        num_eval_episodes=0,
    )
    return root


@pytest.fixture
def run(original, tmp_path, monkeypatch):
    """It came as shared/run, with code in it and beside it. All of that is on the path."""
    root = Path(shutil.copytree(original, tmp_path / "shared" / "run"))
    shutil.copytree(original, tmp_path / "other_run")
    for name in ("shared/run/inner.py", "shared/beside.py", "other_run/inner.py"):
        (tmp_path / name).write_text(MARKS)
    (root / "more.gin").write_text("import inner")
    (tmp_path / "linked.py").symlink_to(root / "inner.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(root)
    monkeypatch.chdir(root)
    before = list(sys.path), list(sys.meta_path)
    yield root
    assert (sys.path, sys.meta_path) == before
    assert not list(tmp_path.rglob("*.ran"))
    for name in [name for name in sys.modules if name.split(".")[0] == "shared"]:
        del sys.modules[name]


def add(root, *lines):
    with open(root / CONFIG, "a") as config:
        config.write("\n" + "\n".join(lines) + "\n")


WAYS = {
    "load": lambda root: tfa_ext.load(root, "latest"),
    "resume": lambda root: tfa_ext.train_eval(root, dry_run=True),
    "gin file": lambda root: tfa_ext.train_eval(gin_file=root / CONFIG, dry_run=True),
}


@pytest.mark.parametrize("way", WAYS)
def test_nothing_in_the_configuration_runs_code(run, way):
    text, touch = (run / CONFIG).read_text(), f"touch {run}/shell.ran"
    for line, message in [
        ("import inner", "never imported from a run folder"),
        ("import linked", "lies in a run folder"),
        ("from other_run import inner", "lies in a run folder"),
        ("import shared.run.inner", "lies in a run folder"),
        ("import shared.beside", "may have come with it"),
        ("import pytest.__main__", "no part of a run"),
        ("include 'more.gin'", "may not include"),
        ("train_eval.env_name = 'inner:CartPole-v1'", "never imported"),
        ("NAME = 'shared.beside:CartPole-v1'\ntrain_eval.env_name = %NAME", "may have come"),
        ("load_environment.wrappers = [('inner.Wrapper', {})]", "never imported"),
        ("load_environment.wrappers = ['subprocess:run']", "may not call"),
        ("load_environment.wrappers = ['antigravity.geohash']", "no part of a run"),
        ("load_environment.wrappers = ['numpy.save']", "may not call"),
        (f"train_eval.init_from = @shell()\nshell.command = '{touch}'", "may not call @shell"),
        (
            "import tf_agents.environments.suite_gym\nA = @suite_gym.load",
            "may not call @suite_gym.load",
        ),
        ("ActorCriticNetwork.activation = {'class_name': 'f', 'module': 'os'}", "Keras to import"),
        ("from __gin__ import dynamic_registration\nimport os\nA = @os.getcwd()", "not defined"),
    ]:
        (run / CONFIG).write_text(f"{text}\n{line}\n")
        with pytest.raises(tfa_ext.ConfigError, match=f"{CONFIG}, line .*{message}"):
            WAYS[way](run)


@pytest.fixture(scope="module", autouse=True)
def _a_library_that_offers_gin_a_shell():
    import os

    gin.external_configurable(os.system, "shell", module="some_library")


def test_no_optional_import_finds_the_folder_and_init_from_reads_only_switches(run, monkeypatch):
    monkeypatch.syspath_prepend(run.parent)
    (run / "__init__.py").write_text(MARKS)
    add(run, "import inner", "include 'more.gin'", "ActorCriticNetwork.balance_fields = False")
    flags = {"env_name": "CartPole-v1", "init_from": run, "dry_run": True}
    with run_bindings(ALIASES) as bindings:
        given = build.read_sources(bindings, build.Sources(overrides=flags))
        build.complete_settings(bindings, given, build.earlier_config(given))
        assert bindings.get("ActorCriticNetwork.balance_fields") is False
        for name in ("inner", "run", "shared.run"):
            with pytest.raises(ModuleNotFoundError):
                importlib.import_module(name)
    sys.path.remove(str(run.parent))


def test_evaluate_imports_a_module_of_the_users_project_once_it_is_named(run, monkeypatch, capsys):
    def load_package():
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module("inner")

    monkeypatch.setattr(process, "load_package", load_package)
    monkeypatch.setattr(evaluate, "run_supervised", lambda target, *args: target(*args))
    (run.parent / "poles.py").write_text(PROJECT.format(n=1))
    add(run, "import this", "train_eval.env_name = 'shared.poles:Pole1-v0'")
    command = ["evaluate", ".", "--policy=latest", "--num_eval_episodes=1"]
    with pytest.raises(SystemExit, match="^2$"):
        main(command)
    assert '--gin_param="import shared.poles"' in capsys.readouterr().err
    with pytest.raises(SystemExit, match="^0$"):
        main([*command, "--gin_param=import shared.poles"])
    assert "Pole1-v0" in capsys.readouterr().out and "this" not in sys.modules
    stored = (run / "evaluation.json").read_text()
    with pytest.raises(SystemExit, match="^0$"):
        main([*command, "--gin_param=load_environment.max_episode_steps = 3"])
    assert "in 3 steps" in capsys.readouterr().out
    assert (run / "evaluation.json").read_text() == stored


def test_the_users_own_module_is_imported_and_gets_its_saved_settings(run, tmp_path):
    (tmp_path / "poles2.py").write_text(PROJECT.format(n=2))
    wrappers = ["poles2.heavier", ("gymnasium.wrappers.ClipReward", {"max_reward": 0.5})]
    add(
        run,
        "Pole2.length = 0.75",  # before anything has imported its module
        "train_eval.env_name = 'poles2:Pole2-v0'",
    )
    assert tfa_ext.load(run, "latest").make_env().unwrapped.length == 0.75
    add(run, f"load_environment.wrappers = {wrappers}")
    assert tfa_ext.load(run, "latest").make_env().unwrapped.masspole == 0.25


def test_a_saved_setting_that_nothing_defines_is_refused(run):
    add(run, "Renamed.length = 0.75")
    with pytest.raises(tfa_ext.ConfigError, match="nothing defines Renamed.length"):
        tfa_ext.load(run, "latest")


def test_load_refuses_only_a_setting_that_the_run_never_had(run):
    add(run, "ReplayBuffer.capacity = 5")
    with pytest.raises(tfa_ext.ConfigError, match=r"never uses Kfac.damping[^\n]*$"):
        tfa_ext.load(run, "latest", gin_param=["ReplayBuffer.capacity = 5", "Kfac.damping = 0.1"])


def test_load_refuses_weights_that_do_not_fit(run):
    with pytest.raises(tfa_ext.ConfigError, match="does not fit"):
        tfa_ext.load(run, "latest", gin_param="ActorCriticNetwork.shared = False")


def test_a_run_saved_under_dynamic_registration_opens(run):
    files = {
        "train_eval": "settings.Settings",
        "Adam": "first_order.adam",
        "RndPpoAgent": "rnd_ppo.RndPpoAgent",
        "ActorCriticNetwork": "actor_critic.ActorCriticNetwork",
    }
    lines = ["# Presets:", "from __gin__ import dynamic_registration"]
    lines += ["from tfa_ext.compute import first_order", "first_order.adam.epsilon = 0.25"]
    for name, text in saved.settings((run / CONFIG).read_text()).items():
        owner, argument = name.split(".")
        if name != "Adam.epsilon":
            lines.append(f"{files.get(owner, owner)}.{argument} = {text}")
    (run / CONFIG).write_text("\n".join(lines))
    with load.restored(run, "latest"):
        assert gin.query_parameter("tfa_ext.Adam.epsilon") == 0.25


def test_a_copy_outside_the_folder_is_the_users_file(original, tmp_path):
    (tmp_path / "more.gin").write_text("RndPpoAgent.gamma = 0.25")
    shutil.copy(original / CONFIG, tmp_path / CONFIG)
    add(tmp_path, "include 'more.gin'", "Kfac.damping = 0.1", "RndPpoAgent.optimizer = @RMSprop()")
    with pytest.raises(tfa_ext.ConfigError, match=r"^[^\n]*never uses Kfac.damping[^\n]*$"):
        tfa_ext.train_eval(tmp_path / "run", gin_file=tmp_path / CONFIG)


def test_resuming_keeps_a_presets_place_among_the_sources(run, tmp_path):
    (tmp_path / "mine.gin").write_text("RndPpoAgent.gamma = 0.25\nRndPpoAgent.clip_ratio = 0.5")
    sources = build.Sources([tmp_path / "mine.gin", "rnd/discrete.gin"], [], {"root_dir": run})
    add(run, "RndPpoAgent.gamma = 0.75")  # as if that preset had had another value then
    with run_bindings(ALIASES) as bindings:
        given = build.read_sources(bindings, sources)
        build.complete_settings(bindings, given, build.earlier_config(given))
        assert [bindings.get(f"RndPpoAgent.{x}") for x in ("gamma", "clip_ratio")] == [0.75, 0.5]


def saved_text(name, value):
    with run_bindings(ALIASES) as bindings:
        bindings.bind(name, value, "gin_param")
        bindings.describe_objects()
        bindings.record(name, bindings.find(name).value)
        return bindings.operative_text()


def test_the_saved_text_gives_back_what_was_bound():
    name = "load_environment.env_kwargs"
    kwargs = {"text": "a  b\n # c = 'd' " * 9, "grid": [[i, -0.5] * 9 for i in range(9)]}
    assert saved.value_of(name, saved_text(name, kwargs)) == kwargs


def test_the_saved_text_tells_python_objects_apart():
    name = "RndPpoAgent.bonus"
    bonuses = [tfa_ext.FirstVisitBonus(capacity=size) for size in (64, 64, 32)]
    texts = [saved_text(name, bonus) for bonus in bonuses]
    first, equal, other = (saved.objects(text)[name] for text in texts)
    assert first == equal != other and "FirstVisitBonus" in first
    assert saved.settings(texts[0])[name] == "%PYTHON_OBJECT"
    assert saved.settings(saved_text("A_MACRO", bonuses[0])) == {"A_MACRO": "%PYTHON_OBJECT"}
