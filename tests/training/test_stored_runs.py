"""What earlier releases stored must mean the same today.

Checkpoints name variables by position, so two of equal shape could swap unseen. Beside each run of
format 1 is an `.npz` from its release: a rollout, the greedy actions on it, and the state after one
update on it. store_runs.py says what is stored of the later formats.
"""

import csv
import functools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import store_runs
import stored_layers
import tensorflow as tf
from commands import Python
from rollouts import assert_same_update, make_agent, state_of
from tf_agents.trajectories import time_step as ts
from tf_agents.utils import common

import tfa_ext
from tfa_ext.run_folder import migrations
from tfa_ext.state import ArrayState

pytestmark = pytest.mark.usefixtures("_without_xla", "_without_exports")
FORMAT_1 = Path(__file__).parent / "format_1"
FORMAT_2 = Path(__file__).parent / "format_2"

LATER = [(2, name) for name in store_runs.RUNS]
LATER += [(3, name) for name in store_runs.RUNS | store_runs.SINCE_FORMAT_3]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Of the formats from 2 on."""
    unpacked = tmp_path_factory.mktemp("format_3")
    shutil.unpack_archive(Path(__file__).parent / "format_3.zip", unpacked)
    return {2: FORMAT_2, 3: unpacked}


def as_of_today(arrays, root, agent, prefix=""):
    """Arrays of the release that stored `root`, under today's names and in today's form."""
    header = migrations.upgrade_header(json.loads(newest_checkpoint(root)["header.json"]))
    theirs = {
        name.removeprefix(prefix): arrays[name]
        for name in arrays
        if name.startswith(prefix) and name != "header.json"
    }
    fresh = agent.state_variables()
    return migrations.upgrade_state(header["format_version"], theirs, fresh, header["settings"])


def newest_checkpoint(root):
    return dict(np.load(max(root.glob("checkpoints/ckpt-*.npz"))))


@pytest.mark.parametrize(("version", "name"), LATER)
def test_a_run_and_its_stock_checkpoint_open_whole_and_act_as_they_did(
    folders, version, name, tmp_path
):
    root, then = folders[version] / name, np.load(folders[version] / f"{name}.npz")
    agent = tfa_ext.load(root, "latest").agent
    stored = as_of_today(newest_checkpoint(root), root, agent)
    np.testing.assert_equal(state_of(agent) | {"eval_random": 0}, restricted(stored, agent))
    actions = store_runs.greedy_actions(agent, then["observations"])
    np.testing.assert_allclose(actions, then["greedy"], atol=1e-5)

    # A stock checkpoint has what were then variables, under the names of our attributes.
    variables = {k: v for k, v in agent.state_variables().items() if isinstance(v, tf.Variable)}
    lacks = {2: "own/_scenes", 3: "bonus/optimizer" if name == "kfac_predictor" else "^$"}[version]
    variables = {k: v for k, v in variables.items() if not re.search(lacks, k)}
    for variable in variables.values():
        value = variable.numpy()
        variable.assign(~value if value.dtype == bool else value + value.dtype.type(1))
    folder = shutil.copytree(root.parent / "stock_checkpointer" / name, tmp_path / "checkpoint")
    status = common.Checkpointer(str(folder), agent=agent).initialize_or_restore()
    has_arrays = any(isinstance(each, ArrayState) for each in agent.state_variables().values())
    if name != "kfac_predictor" and (version > 2 or not has_arrays):
        status.assert_consumed()  # format 2 lacks the arrays
    for key, variable in variables.items():
        assert_restored(variable, stored[key], key)


def assert_restored(value, stored, name):
    """A run's folder adds to a variance the 1e-8 that standardising once did, and this does not."""
    slack = 1.1e-8 if re.search(r"normalizer/\d+/variance", name) else 0
    assert np.array_equal(value, stored) or np.abs(value - stored).max() < slack, name


def restricted(stored, agent):
    """The agent's part of a checkpoint, but for the stream that `load` seeds anew."""
    return {name: stored[name] for name in agent.state_variables()} | {"eval_random": 0}


@pytest.mark.parametrize(("version", "name"), [x for x in LATER if x[1] != "kfac_predictor"])
def test_a_run_resumes_as_its_release_did(folders, version, name, tmp_path, capsys):
    """The update depends on the clips, the counts, the replayed steps and their priorities."""
    original = folders[version] / name
    root = Path(shutil.copytree(original, tmp_path / "run"))
    result = tfa_ext.train_eval(root, gin_file=root / "operative_config.gin")
    assert [record["env_steps"] for record in result.metrics] == [32, 64, 96, 128]
    said = capsys.readouterr().err
    assert set(re.findall(r"(\S+) was .* and is now", said)) <= {"train_eval.num_threads"}
    assert "lacks" not in said and not (root / "earlier").exists()

    agent = result.agent
    before = as_of_today(newest_checkpoint(original), original, agent)
    updated = as_of_today(np.load(original.with_suffix(".npz")), original, agent, "updated/")
    now = state_of(agent)
    assert not now.pop("centre", np.zeros(2))[1:].any()  # its rewards stay as they were
    if name == "ppo":  # its count weighed each step before the later ones were counted
        now = {key: x for key, x in now.items() if re.match("bonus/own|normalizer|clips/f", key)}
        assert len(now) > 8
    else:
        assert_same_update(before, updated, now, tolerance=0.01)
    for key, value in now.items():
        np.testing.assert_allclose(value, updated[key], rtol=0.05, atol=2e-3, err_msg=key)


@pytest.mark.parametrize("name", ["rnd", "acktr", "board", "masks"])
def test_a_stored_run_acts_and_learns_as_it_did(name, tmp_path):
    root = Path(shutil.copytree(FORMAT_1 / name, tmp_path / "run"))
    agent = tfa_ext.train_eval(root, gin_file=root / "operative_config.gin").agent
    then, spec = dict(np.load(FORMAT_1 / f"{name}.npz")), agent.collect_data_spec
    leaves = [tf.constant(then[f"rollout/{i}"]) for i in range(len(tf.nest.flatten(spec)))]
    rollout = tf.nest.pack_sequence_as(spec, leaves)

    rows = tf.nest.map_structure(lambda x: tf.reshape(x, [68, *x.shape[2:]]), rollout.observation)
    step = agent.policy.action(ts.restart(rows, 68), agent.policy.get_initial_state(68))
    np.testing.assert_allclose(step.action, then["greedy"], atol=1e-5)

    before = state_of(agent)
    agent.update(rollout)
    updated = as_of_today(then, FORMAT_1 / name, agent, "updated/")
    assert updated.keys() == before.keys()
    if name != "acktr":  # its steps are now fitted to their measured KL
        assert_same_update(before, updated, state_of(agent), tolerance=0.01)


def test_a_run_of_format_1_resumes_without_a_second_warm_up(tmp_path, capsys):
    root = Path(shutil.copytree(FORMAT_1 / "acktr", tmp_path / "run"))
    config = root / "operative_config.gin"
    result = tfa_ext.train_eval(root, gin_file=config, num_environment_steps=192)
    assert [record["env_steps"] for record in result.metrics] == [64, 128, 192]
    assert result.summary["warm_up_steps"] == 64 and result.agent.train_step_counter == 3
    assert "warm-up" not in capsys.readouterr().out
    assert result.metrics[-1]["is_preconditioned"] == 1  # no cold restart
    assert migrations.config_format(config.read_text()) == migrations.FORMAT_VERSION
    assert "balance_fields = False" in config.read_text()


@pytest.mark.parametrize("name", ["rnd", "acktr"])
def test_a_stock_checkpointers_file_restores_every_variable(name, tmp_path):
    """Its keys are the names of our attributes."""
    folder = shutil.copytree(FORMAT_1 / "stock_checkpointer" / name, tmp_path / "checkpoint")
    agent = make_agent(
        {"rnd": tfa_ext.RndPpoAgent, "acktr": tfa_ext.AcktrAgent}[name],
        seed=1,
        network=functools.partial(tfa_ext.ActorCriticNetwork, hidden_sizes=(4,)),
        bonus=tfa_ext.RndBonus(feature_size=4),
        reward_transform="scale",
        **{"critic_epochs": 0} if name == "acktr" else {},
    )
    common.Checkpointer(str(folder), agent=agent).initialize_or_restore().assert_consumed()
    expected = migrations.upgrade_state(
        1, np.load(folder / "expected.npz"), agent.state_variables(), {}
    )
    assert state_of(agent).keys() == expected.keys()
    for key, value in state_of(agent).items():
        assert_restored(value, expected[key], key)


def test_a_run_whose_conv1d_had_diagonal_factors_resumes(tmp_path, capsys):
    root = Path(shutil.copytree(FORMAT_2 / "conv1d", tmp_path / "run"))
    stored = np.load(root / "checkpoints/ckpt-000001.npz")
    for name, value in state_of(tfa_ext.load(root, "latest").agent).items():
        if not re.search("replanned|eval_random|centre", name):  # `load` seeds the second
            assert_restored(value, stored[name], name)
    assert "estimates its factors anew" in capsys.readouterr().err
    result = tfa_ext.train_eval(root, algorithm="acktr", num_environment_steps=160)
    assert result.summary["iterations"] == 5 and result.metrics[-1]["skipped_steps"] == 0


def test_a_kfac_checkpoint_from_before_embeddings_had_factors_restores():
    model = stored_layers.text_model()
    kfac, path = tfa_ext.Kfac(model), str(FORMAT_2 / "kfac_checkpoint/ckpt")
    tf.train.Checkpoint(model=model, kfac=kfac).read(path).expect_partial()
    name = "model/layer_with_weights-0/embeddings/.ATTRIBUTES/VARIABLE_VALUE"
    np.testing.assert_array_equal(model.weights[0], tf.train.load_variable(path, name))
    state = kfac.state_variables()
    assert (state["step"], state["replanned/factor_updates"]) == (3, 0)


def test_a_sweep_of_format_3_opens_whole(folders, tmp_path):
    shutil.copytree(folders[3] / "sweep", tmp_path, dirs_exist_ok=True)
    flags = (
        *("--root_dir=sweep", "--gin_file=mine.gin", "--env=CartPole-v1", "--nouse_rnd"),
        *("--seeds=1", "--num_environment_steps=256", "--num_parallel_environments=4"),
        *("--num_eval_episodes=1", "--vary=Adam.learning_rate=[1e-3, 3e-3]"),
    )
    output = Python(tmp_path, "-m", "tfa_ext", "sweep", "rnd", *flags, cwd=tmp_path).finish(0)
    assert re.findall(r"^ +\d +\d +(\S+) +rnd", output, re.M) == ["9", "9"]
    assert not list(tmp_path.glob("sweep/*/*/*.log"))  # nothing was trained again
    Python(tmp_path, "-m", "tfa_ext", "report", "sweep", "--output=a.csv", cwd=tmp_path).finish(0)
    rows = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert [(float(row["score"]), row["steps"]) for row in rows] == [(9, "256")] * 2
