"""Gin files, precedence, and what is refused before training."""

import inspect
import sys

import gin
import numpy as np
import pytest
import tensorflow as tf
from tf_agents.agents.ppo.ppo_agent import PPOAgent

import tfa_ext
from tfa_ext import algorithms
from tfa_ext.algorithms import ALIASES
from tfa_ext.configuration import files
from tfa_ext.configuration.bindings import run_bindings
from tfa_ext.supervision.memory import usage
from tfa_ext.training import build

TEXT = "# Größe\ninclude 'parts/base.gin'\ntrain_eval.rollout_length = %LENGTH\n"


def settle(files=(), params=(), **flags):
    """The final settings, and `RndPpoAgent.num_epochs`."""
    with run_bindings(ALIASES) as bindings:
        given = build.read_sources(
            bindings, build.Sources(files, params, {"dry_run": True, **flags})
        )
        return build.complete_settings(bindings, given)[0], bindings.get("RndPpoAgent.num_epochs")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_windows_files_with_includes_from_any_folder(tmp_path, monkeypatch, encoding):
    (tmp_path / "parts").mkdir()
    (tmp_path / "main.gin").write_text(TEXT, encoding, newline="\r\n")
    base = "include 'rnd/cartpole.gin'\nLENGTH = \\\n  7\n"
    (tmp_path / "parts" / "base.gin").write_text(base, encoding, newline="\r\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    settings, _ = settle(["~/main.gin"], root_dir="~/run")
    assert (settings.rollout_length, settings.env_name) == (7, "CartPole-v1")
    assert settings.root_dir == tmp_path / "run"


def test_precedence(tmp_path):
    one, two = tmp_path / "one.gin", tmp_path / "two.gin"
    one.write_text("train_eval.num_epochs = 1\ntrain_eval.env_name = 'Pendulum-v1'")
    two.write_text("RndPpoAgent.num_epochs = 2")
    assert settle(env_name="Pendulum-v1")[1] == 10  # rnd/continuous.gin
    assert settle([two, one])[1] == 1
    assert settle([one, two])[1] == 2
    assert settle([one, two], ["train_eval.num_epochs = 3"])[1] == 3
    assert settle([one, two], ["RndPpoAgent.num_epochs = 3"], num_epochs=4)[1] == 4


def test_a_run_starts_from_gin_and_leaves_it_as_found():
    gin.parse_config("train_eval.rollout_length = 5\ntrain_eval.num_epochs = 6")
    before = gin.config_str()
    for _ in range(2):
        settings, epochs = settle(env_name="CartPole-v1")
        assert (settings.rollout_length, epochs) == (5, 6)
    assert gin.config_str() == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("RndPPOAgent.gamma = 0.9", "Did you mean RndPpoAgent.gamma"),
        ("RndPpoAgent.learning_rate = 0.1", "Adam.learning_rate"),
        ("RndPpoAgent.gamma = 1.5", "at most 1"),
        ("RndPpoAgent.use_rnd = 'False'", "True or False"),
        ("RndPpoAgent.optimizer = @Nadam()", "Nadam"),
        ("RndPpoAgent.network = @ActorCriticNetwork()", "without the brackets"),
        ("RndPpoAgent.optimizer = 'adam'", "@tfa_ext.Adam"),
        ("RndPpoAgent.num_minibatches = 99999", "samples of a rollout"),
        ("RndPpoAgent.gamma = %GAMMA", "%GAMMA is not defined"),
        ("RndBonus.update_proportion = 0", "above 0"),
        ("Adam.learning_rate = -1", "above 0"),
        ("ActorCriticNetwork.hidden_sizes = 64", "a tuple"),
        ("ActorCriticNetwork.hidden_sizes = (10, 3000000000)", "of memory"),
        ("Preprocessing.size = (0, 84)", "Preprocessing.size"),
        ("train_eval.rollout_length = 0", "at least 1"),
        ("train_eval.env_name = CartPole-v1", "quotes"),
        ("train_eval.env_name = 'CartPol-v1'", "CartPole"),
        ("train_eval.rollout_length = (1,", "cannot read"),
        ("include 'rnd/cartpol.gin'", "Did you mean the preset rnd/cartpole.gin"),
        ("include 'bad.gin'", "includes itself"),
        ("import no_such_module", "no_such_module"),
    ],
)
def test_bad_settings_name_their_line_and_the_fix(tmp_path, line, message):
    (tmp_path / "bad.gin").write_text(f"include 'rnd/cartpole.gin'\n{line}")
    with pytest.raises(tfa_ext.ConfigError, match=message) as refusal:
        tfa_ext.train_eval(tmp_path / "run", gin_file=tmp_path / "bad.gin")
    assert "bad.gin, line 2" in str(refusal.value)
    assert "In call to" not in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_only_unused_bindings_are_reported(capsys):
    params = ["Kfac.damping = 0.1", "RndBonus.gamma = 0.5", "Adam.epsilon = 1e-6", "X = 3"]
    preset = "rnd/deep_sea.gin"  # its RndBonus settings go unused too, but they are not the user's
    tfa_ext.train_eval(gin_file=preset, gin_param=params, use_rnd=False, dry_run=True)
    warnings = [line for line in capsys.readouterr().err.splitlines() if "never uses" in line]
    assert [line.split()[5] for line in warnings] == ["Kfac.damping", "RndBonus.gamma", "X"]


def test_a_preset_of_the_other_algorithm_is_refused():
    with pytest.raises(tfa_ext.ConfigError, match="tfa-ext acktr"):
        settle(["acktr/cartpole.gin"], algorithm="rnd")


NEED_PICTURES = ("dqn/pixels.gin", "efficientzero/pixels.gin")  # they name no environment


@pytest.mark.parametrize("preset", files.preset_names())
def test_every_preset_builds_and_uses_all_it_binds(preset, capsys, monkeypatch):
    monkeypatch.setattr(files, "is_preset", lambda _: False)  # or it would get no warning
    pictures = {"env_name": "fault_envs:Pictures-v0"} if preset in NEED_PICTURES else {}
    result = tfa_ext.train_eval(gin_file=preset, dry_run=True, **pictures)
    assert algorithms.TABLE[preset.split("/")[0]].agent.endswith(f":{result.agent.name}")
    assert "never uses" not in capsys.readouterr().err


def test_chunks_shrink_to_fit_the_limit():
    options = {"env_name": "fault_envs:Pictures-v0", "rollout_length": 512, "dry_run": True}
    chunk = "RndPpoAgent.chunk_size = 4096"  # 3 GiB of activations
    limit = usage.tree_rss() / 2**30 + 1.2
    result = tfa_ext.train_eval(gin_param=chunk, memory_limit_gb=limit, **options)
    assert 64 <= result.agent.executor.chunk_size <= 1024
    assert not compiles_with_xla(result.agent)
    assert compiles_with_xla(tfa_ext.train_eval(**options).agent)


def compiles_with_xla(agent):
    def piece():
        return tf.constant(tf.__internal__.get_enclosing_xla_context() is not None)

    return bool(agent.executor.call(piece, use_xla=True))


def test_saved_values_are_the_same_in_every_process():
    gin.bind_parameter("ActorCriticNetwork.encoder_fn", lambda: None)
    with run_bindings(ALIASES) as bindings:
        bindings.bind("ActorCriticNetwork.hidden_sizes", (np.int64(8), 4), "a sweep")
        bindings.read_text("SEED = 5\ntrain_eval.random_seed = %SEED", "a file")
        assert bindings.text("ActorCriticNetwork.hidden_sizes") == "(8, 4)"
        assert bindings.text("ActorCriticNetwork.encoder_fn") == "<Python object>"
        assert bindings.text("train_eval.random_seed") == "5"


@pytest.mark.parametrize(
    ("name", "successor"),
    [
        ("train_eval.actor_fc_layers", "hidden_sizes"),
        ("RNDPPOAgent.entropy_regularization", "entropy_coefficient"),
        ("PPOAgent.discount_factor", "RndPpoAgent.gamma"),
        ("RndPpoAgent.importance_ratio_clipping", "clip_ratio"),
    ],
)
def test_another_librarys_gin_name_gets_its_successor(name, successor, capsys):
    try:
        tfa_ext.train_eval(env_name="CartPole-v1", gin_param=f"{name} = 1", dry_run=True)
    except tfa_ext.ConfigError as error:
        print(error, file=sys.stderr)
    assert successor in capsys.readouterr().err  # a warning, if stock PPOAgent has been imported


def test_every_keyword_of_stock_ppo_is_ours_or_gets_its_successor():
    ours = inspect.signature(tfa_ext.RndPpoAgent.__init__).parameters
    theirs = inspect.signature(PPOAgent.__init__).parameters.keys() - ours.keys() - {"name"}
    for keyword in theirs:
        with pytest.raises(tfa_ext.ConfigError, match=f"takes no {keyword}.*migrating"):
            tfa_ext.RndPpoAgent(None, None, **{keyword: 1})
    with pytest.raises(tfa_ext.ConfigError, match="hidden_sizes"):
        tfa_ext.train_eval(actor_fc_layers=(200, 100), dry_run=True)


def test_montezuma_has_a_default_of_its_own_unless_the_user_chose_settings(capsys):
    game = {"env_name": "MontezumaRevengeNoFrameskip-v4"}
    assert settle(**game)[0].rollout_length == 64
    assert settle(params=["RndBonus.coefficient = 2"], **game)[0].rollout_length == 128
    assert "rnd/montezuma.gin learns this game" in capsys.readouterr().err


def test_use_rnns_goes_to_the_agent_that_runs(capsys):
    options = {"env_name": "HiddenCue-v0", "algorithm": "acktr", "dry_run": True}
    assert tfa_ext.train_eval(use_rnns=True, **options).agent.network.state_spec
    output = capsys.readouterr()
    assert "recurrent input full" in output.out and not output.err


def test_dqn_agent_is_ours_in_a_run_and_tf_agents_own_outside():
    options = {"env_name": "CartPole-v1", "algorithm": "dqn", "dry_run": True}
    gin.parse_config("DqnAgent.n_step_update = 2")
    assert tfa_ext.train_eval(gin_param="DqnAgent.n_steps = 7", **options).agent.horizon == 7
