"""Gin files, precedence, and what is refused before training."""

import inspect
import io
import itertools
import re

import forks
import gin
import numpy as np
import pytest
import tensorflow as tf
from commands import Python
from tf_agents.agents.dqn.dqn_agent import DqnAgent
from tf_agents.agents.ppo.ppo_agent import PPOAgent

import tfa_ext
from tfa_ext import algorithms, console
from tfa_ext.algorithms import ALIASES
from tfa_ext.configuration import files, names, statements, successors
from tfa_ext.configuration.bindings import run_bindings
from tfa_ext.supervision.memory import usage
from tfa_ext.training import build, train_eval

TEXT = "# Größe\ninclude 'parts/base.gin'\ntrain_eval.rollout_length = %LENGTH\n"


def in_force(files=(), params=(), **flags):
    """The final settings, and the text of every binding. No agent is built."""
    with run_bindings(ALIASES) as bindings:
        given = build.read_sources(
            bindings, build.Sources(files, params, {"dry_run": True, **flags})
        )
        settings, _ = build.complete_settings(bindings, given)
        winners = bindings.table.in_force.items()
        bound = {names.name_of(key): repr(each.value) for key, each in winners}
        return settings, bound


def settle(files=(), params=(), **flags):
    """The final settings, and `RndPpoAgent.num_epochs`."""
    settings, bound = in_force(files, params, **flags)
    return settings, int(bound.get("RndPpoAgent.num_epochs", 0))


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["ε0.2", "lr×3", "é", "实验", "\U0001f680"])
def test_a_string_is_read_as_it_was_typed(tmp_path, encoding, name):
    (tmp_path / "mine.gin").write_text(f"train_eval.root_dir = 'runs/{name}'", encoding)
    (statement,) = statements.expanded(tmp_path / "mine.gin")
    assert statement.value == f"runs/{name}"


@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1252", "Größe"), ("cp1251", "опыт"), ("shift_jis", "実験表")]
)
def test_a_code_page_passes_in_a_comment_and_is_never_guessed_in_a_value(tmp_path, encoding, word):
    path = tmp_path / "mine.gin"
    path.write_text(f"# {word}\nA = 1  # {word}\nB = 2", encoding)
    assert [each.text for each in statements.expanded(path)] == ["A = 1", "B = 2"]
    path.write_text(f"A = 1\nB = {{'{word}': 2}}", encoding)
    with pytest.raises(tfa_ext.ConfigError, match="line 2.*Save the file as UTF-8"):
        statements.expanded(path)


def test_a_line_that_powershell_appended_to_a_comment_is_not_lost(tmp_path):
    (tmp_path / "mine.gin").write_bytes(b"A = 1  # one" + "B = 2".encode("utf-16-le"))
    with pytest.raises(tfa_ext.ConfigError, match="mixes two encodings"):
        files.read_text(tmp_path / "mine.gin")


def test_a_name_that_the_console_cannot_show_is_escaped(monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", newline="")
    monkeypatch.setattr("sys.stdout", pipe)
    console.say("runs/é-ε")
    assert pipe.buffer.getvalue() == b"runs/\xe9-\\u03b5\n"


def test_expanding_inlines_the_users_files_and_keeps_presets(tmp_path):
    (tmp_path / "a.gin").write_text("import os.path\ninclude 'b.gin'\nx/Kfac.damping = %D")
    (tmp_path / "b.gin").write_text("include 'rnd/atari.gin'\nBonusSum:\n  parts = [@y/Mine()]\n")
    assert [each.text for each in statements.expanded(tmp_path / "a.gin")] == [
        "import os.path",
        "include 'rnd/atari.gin'",
        "BonusSum.parts = [@y/Mine()]",
        "x/Kfac.damping = %D",
    ]


@pytest.mark.parametrize("text", ["", "\ufeff", "# later\n\n"])
def test_an_empty_file_needs_an_environment_from_elsewhere(tmp_path, text):
    (tmp_path / "mine.gin").write_text(text, "utf-8")
    with pytest.raises(tfa_ext.ConfigError, match="mine.gin has no settings"):
        settle([tmp_path / "mine.gin"])
    assert settle([tmp_path / "mine.gin", "rnd/acrobot.gin"])[0].env_name == "Acrobot-v1"


def test_precedence(tmp_path):
    one, two = tmp_path / "one.gin", tmp_path / "two.gin"
    one.write_text("train_eval.num_epochs = 1\ntrain_eval.env_name = 'Pendulum-v1'")
    two.write_text("RndPpoAgent.num_epochs = 2")
    assert settle(env_name="Pendulum-v1")[1] == 6  # rnd/continuous.gin
    assert settle([two, one])[1] == 1
    assert settle([one, two])[1] == 2
    assert settle([one, two], ["train_eval.num_epochs = 3"])[1] == 3
    assert settle([one, two], ["RndPpoAgent.num_epochs = 3"], num_epochs=4)[1] == 4


FIRST_VISITS = "RndPpoAgent.bonus = @FirstVisitBonus()"
OFF = "RndPpoAgent.use_rnd = False"


@pytest.mark.parametrize(
    ("presets", "params", "flags", "use_rnd", "bonus"),
    [
        (["rnd/hidden_cue.gin"], [FIRST_VISITS], {}, "True", "@FirstVisitBonus()"),
        (["rnd/hidden_cue.gin"], [FIRST_VISITS], {"use_rnd": False}, "False", "None"),
        (["rnd/hidden_cue.gin"], ["RndPpoAgent.bonus = None"], {}, "False", "None"),
        (["rnd/hidden_cue.gin", "bonus.gin"], [], {}, "True", "@FirstVisitBonus()"),
        (["bonus.gin", "rnd/hidden_cue.gin"], [], {}, "False", "None"),
        ([], [FIRST_VISITS, OFF], {}, "False", "None"),
        ([], ["USE = False", "train_eval.use_rnd = %USE", FIRST_VISITS], {}, "True", FIRST_VISITS),
    ],
)
def test_the_later_of_a_bonus_and_its_switch_wins(presets, params, flags, use_rnd, bonus, tmp_path):
    (tmp_path / "bonus.gin").write_text(FIRST_VISITS)
    presets = [tmp_path / each if each == "bonus.gin" else each for each in presets]
    _, bound = in_force(presets, params, env_name="CartPole-v1", **flags)
    assert bound["RndPpoAgent.use_rnd"] == use_rnd
    assert bound["RndPpoAgent.bonus"] == bonus.removeprefix("RndPpoAgent.bonus = ")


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
        ("RndPpoAgent.gama = 0.9", "Did you mean RndPpoAgent.gamma"),
        ("RndPpoAgent.action_spec = 1", "Gin may not set action_spec"),
        ("Kfac.weight_decay = 0.1", "only in Python"),
        ("MyLayer.width = 3", "Gin knows no MyLayer"),
        ("AcktrAgent.target_kl = 0.01", "Set Kfac.kl_clip to twice"),
        ("RndPpoAgent.gamma = 1.5", "at most 1"),
        ("RndPpoAgent.use_rnd = 'False'", "True or False"),
        ("RndPpoAgent.optimizer = @Nadam()", "Nadam"),
        ("RndPpoAgent.network = @ActorCriticNetwork()", "without the brackets"),
        ("RndPpoAgent.optimizer = 'adam'", "@tfa_ext.Adam"),
        ("RndPpoAgent.num_minibatches = 99999", "samples of a rollout"),
        ("RndPpoAgent.gamma = %GAMMA", "%GAMMA is not defined"),
        ("A = [%A]", "%A is defined by itself"),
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


def test_a_preset_of_the_other_algorithm_is_refused():
    with pytest.raises(tfa_ext.ConfigError, match="tfa-ext acktr"):
        settle(["acktr/cartpole.gin"], algorithm="rnd")


NEED_PICTURES = (
    "acktr/pixels.gin",
    "dqn/pixels.gin",
    "efficientzero/pixels.gin",
    "rnd/pixels.gin",
    "rnd/nature_cnn.gin",
)


@pytest.mark.parametrize("preset", files.preset_names())
def test_every_preset_builds_and_uses_all_it_binds(preset, monkeypatch):
    """Its own lines are given again as the user's, whose settings must be used."""
    monkeypatch.setattr(tf.linalg, "qr", lambda x, **_: (x, tf.eye(x.shape[1])))  # nothing trains
    own = statements.parse(files.read_text(files.PRESETS / preset), preset)
    again = [each.text for each in own if isinstance(each, statements.Assignment)]
    if preset == "efficientzero/v2_100k.gin":  # paper_100k.gin builds its slow networks
        again.append("WorldModel.residual_channels = None")
    if preset == "dqn/discrete.gin":  # it has a setting for any bonus that is added
        again.append("DqnAgent.bonus = @RndBonus()")
    if preset == "efficientzero/discrete.gin":
        again.append("EfficientZeroAgent.bonus = @RndBonus()")
    if preset in ("acktr/atari.gin", "acktr/continuous.gin", "acktr/pixels.gin"):
        again.append("AcktrAgent.bonus = @RndBonus()")
    pictures = {"env_name": "fault_envs:Pictures-v0"} if preset in NEED_PICTURES else {}
    rehearsal = train_eval.rehearse(build.Sources([preset], again, pictures))
    assert rehearsal.unused == set()
    assert rehearsal.settings["train_eval.algorithm"] == repr(preset.split("/")[0])


def test_chunks_shrink_to_fit_the_limit():
    options = {"env_name": "fault_envs:Pictures-v0", "rollout_length": 512, "dry_run": True}
    options |= {"gin_file": ["rnd/nature_cnn.gin", "rnd/paper.gin"], "num_parallel_environments": 8}
    chunk = "RndPpoAgent.chunk_size = 4096"  # 3 GiB of activations
    limit = usage.tree_rss() / 2**30 + 1.2
    result = tfa_ext.train_eval(gin_param=chunk, memory_limit_gb=limit, **options)
    assert 64 <= result.agent.executor.placement.chunk_size <= 1024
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
        ("train_eval.norm_init_episodes", "RndBonus.warm_up_steps"),
        ("RNDPPOAgent.entropy_regularization", "entropy_coefficient"),
        ("DqnAgent.epsilon_greedy", "Set DqnAgent.epsilon and"),
        ("DqnAgent.target_update_period", "Set DqnAgent.target_period"),
        ("PPOAgent.discount_factor", "RndPpoAgent.gamma"),
        ("RndPpoAgent.importance_ratio_clipping", "clip_ratio"),
    ],
)
def test_another_librarys_gin_name_gets_its_successor(name, successor):
    with pytest.raises(tfa_ext.ConfigError, match=successor):
        tfa_ext.train_eval(env_name="CartPole-v1", gin_param=f"{name} = 1", dry_run=True)


@pytest.mark.parametrize(
    ("algorithm", "foreign"),
    [
        ("rnd", "Acktr|Dqn|Efficient|Kfac"),
        ("acktr", "RndPpo|Dqn|Efficient|Adam"),
        ("dqn", "RndPpo|Acktr|Efficient|Kfac|ActorCritic|NetworkPair|use_rnns"),
        ("efficientzero", "RndPpo|Acktr|Dqn|Kfac|ActorCritic|NetworkPair|use_rnns"),
    ],
)
def test_advice_names_only_settings_of_the_agent_that_runs(algorithm, foreign):
    agent = algorithms.TABLE[algorithm].agent_name
    for argument in successors.SUCCESSORS:
        advice = successors.advice(agent, argument)
        assert not re.search(foreign, advice), advice
        with run_bindings(ALIASES):
            for name in re.findall(r"\b(?:[A-Z]\w+|train_eval)\.\w+", advice):
                names.key_of(name)
    with pytest.raises(tfa_ext.ConfigError, match=f"Set {agent}.gamma"):
        settle(params=["train_eval.discount_factor = 0.9"], algorithm=algorithm)


@pytest.mark.parametrize(
    ("agent", "stock"), [(tfa_ext.RndPpoAgent, PPOAgent), (tfa_ext.DqnAgent, DqnAgent)]
)
def test_every_keyword_of_a_stock_agent_is_ours_or_gets_its_successor(agent, stock):
    ours = inspect.signature(agent.__init__).parameters
    theirs = inspect.signature(stock.__init__).parameters.keys() - ours.keys() - {"name"}
    for keyword in theirs:
        with pytest.raises(tfa_ext.ConfigError, match=f"takes no {keyword}.*migrating"):
            agent(None, None, **{keyword: 1})


def test_whatever_is_suggested_is_a_setting():
    owners = ["DqnAgent", "Kfac", "Adam", "load_environment", "PPOAgent", "Dqn"]
    arguments = ["epsilon_gredy", "self", "options", "variable", "gamma", "name", "time_step_spe"]
    suggested = set()
    with run_bindings(ALIASES):
        for name in map(".".join, itertools.product(owners, arguments)):
            try:
                names.key_of(name)
            except tfa_ext.ConfigError as error:
                suggested.update(re.findall(r"(?:mean|or) ([\w.]+\.\w+)", str(error)))
        assert "DqnAgent.epsilon" in suggested and all(map(names.key_of, suggested))


def test_gins_tensorflow_names_work_and_a_run_that_used_them_loads(tmp_path):
    (tmp_path / "stock.gin").write_text(
        "import gin.tf.external_configurables\n"
        "RndPpoAgent.optimizer = @tf.keras.optimizers.Adam()\n"
        "tf.keras.optimizers.Adam.beta_1 = 0.5\n"
        "ActorCriticNetwork.activation = @tf.nn.elu\n"
        "tf.keras.optimizers.Adam.learning_rate = @ExponentialDecay()\n"
        "ExponentialDecay:\n  initial_learning_rate = 0.02\n  decay_steps = 1\n  decay_rate = 1\n"
    )
    train = """
import tfa_ext
small = dict(num_environment_steps=16, num_parallel_environments=2, rollout_length=8)
options = dict(env_name="CartPole-v1", use_rnd=False, num_eval_episodes=0, **small)
tfa_ext.train_eval("run", gin_file="stock.gin", **options)
ours = tfa_ext.train_eval(gin_param="Adam.learning_rate = 0.5", dry_run=True, **options)
assert ours.agent.optimizer._optimizer.learning_rate == 0.5
"""
    load = """
import tfa_ext, tensorflow as tf
adam = tfa_ext.load("run", "latest").agent.optimizer._optimizer
assert (adam.beta_1, adam.learning_rate) == (0.5, 0.02) and not hasattr(tf, "estimator")
"""
    for program in (train, load):
        Python(tmp_path, "-c", program, cwd=tmp_path, env=forks.BRIEF).finish(0)


def test_train_eval_refuses_a_keyword_of_the_2019_script():
    with pytest.raises(tfa_ext.ConfigError, match="hidden_sizes"):
        tfa_ext.train_eval(actor_fc_layers=(200, 100), dry_run=True)


def test_no_game_has_defaults_of_its_own_and_a_binding_changes_only_itself(tmp_path):
    game = {"env_name": "MontezumaRevengeNoFrameskip-v4"}
    (tmp_path / "mine.gin").write_text("RndPpoAgent.clip_ratio = 0.3")
    _, plain = in_force(**game)
    _, pong = in_force(env_name="PongNoFrameskip-v4")
    assert plain == pong | {"train_eval.env_name": plain["train_eval.env_name"]}
    assert plain["RndBonus.new_parts"] == "True" and "RndPpoAgent.bonus" not in plain
    _, tuned = in_force([tmp_path / "mine.gin"], ["AtariProtocol.noop_max = 7"], **game)
    assert tuned == plain | {"RndPpoAgent.clip_ratio": "0.3", "AtariProtocol.noop_max": "7"}


def test_use_rnns_goes_to_the_agent_that_runs(capsys):
    options = {"env_name": "HiddenCue-v0", "algorithm": "acktr", "dry_run": True}
    assert tfa_ext.train_eval(use_rnns=True, **options).agent.network.state_spec
    output = capsys.readouterr()
    assert "recurrent input full" in output.out and not output.err


def test_dqn_agent_is_ours_in_a_run_and_tf_agents_own_outside():
    options = {"env_name": "CartPole-v1", "algorithm": "dqn", "dry_run": True}
    gin.parse_config("DqnAgent.n_step_update = 2")
    assert (
        tfa_ext.train_eval(gin_param="DqnAgent.n_steps = 7", **options).agent.train_sequence_length
        == 8
    )
