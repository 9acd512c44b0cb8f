"""Whole runs with the default bonus, and runs that start from theirs."""

import gymnasium
import numpy as np
import pytest
from rollouts import state_of

import tfa_ext
from tfa_ext import algorithms
from tfa_ext.reporting import run_files


def explore(root, seed):
    """Chance finds this treasure once in 65,536 episodes, and every step towards it costs."""
    return tfa_ext.train_eval(
        root / "sea",
        env_name="DeepSea-v0",
        gin_param=[
            "load_environment.env_kwargs = {'size': 16}",
            "ActorCriticNetwork.shared = True",
        ],
        random_seed=seed,
        num_environment_steps=200_000,
        num_eval_episodes=1,
        callbacks=[lambda record, _: (record["episode_return"] or 0) > 0.9],
    )


@pytest.fixture(scope="module")
def explored(tmp_path_factory, _without_exports):
    """About one seed in twenty misses it, and which depends on the processor's rounding."""
    runs = [explore(tmp_path_factory.mktemp("runs"), seed) for seed in range(3)]
    found = [run for run in runs if run.summary["eval_return"] > 0.98]
    assert len(found) >= 2 and not any(run.summary["diagnoses"] for run in found)
    return found[0]


def test_it_finds_the_treasure_and_then_gives_way(explored):
    first, last = explored.metrics[0], explored.metrics[-1]
    assert 0.9 < first["bonus_share"] < 1 and first["bonus_weight"] > 0.99
    assert last["bonus_weight"] < 0.5
    assert last["coverage"] > first["coverage"] and last["predictor_loss"] > 0
    assert last["graph_traces"] == first["graph_traces"]
    assert algorithms.TABLE["rnd"].title(run_files.read_settings(explored.root_dir)) == "RND-PPO"


class Corridor(gymnasium.Env):
    """Seen as pixels, the goal is 22 steps away, and three actions of four go back or nowhere."""

    observation_space = gymnasium.spaces.Box(0, 255, (48, 48, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self._place = self._time = 0
        return self._picture(), {}

    def step(self, action):
        self._place, self._time = max(0, self._place + (-1, 0, -1, 1)[action]), self._time + 1
        is_there = self._place == 22
        return self._picture(), float(is_there), is_there, self._time == 40, {}

    def _picture(self):
        picture = np.full((48, 48, 1), 40, np.uint8)
        picture[20:26, 2 * self._place : 2 * self._place + 4] = 255
        return picture


@pytest.mark.usefixtures("_without_exports")
def test_it_learns_from_pixels_what_chance_never_finds(tmp_path):
    """With the Atari preset, which the README's first command takes."""
    run = tfa_ext.train_eval(
        tmp_path,
        gin_file="rnd/atari.gin",
        env_name=Corridor,
        num_environment_steps=80_000,
        num_eval_episodes=0,
        callbacks=[lambda record, _: (record["episode_return"] or 0) > 0.9],
    )
    assert run.metrics[0]["best_episode_return"] == 0 and run.metrics[-1]["episode_return"] > 0.9


def test_the_count_alone_builds_no_rnd(capsys):
    agent = tfa_ext.train_eval(gin_file="rnd/count.gin", env_name="CartPole-v1", dry_run=True).agent
    assert "RndBonus (the count alone)" in capsys.readouterr().out
    assert not [name for name in agent.state_variables() if "predictor" in name]


@pytest.mark.parametrize("options", [{"algorithm": "acktr"}, {"use_rnd": False}])
def test_a_run_without_a_bonus_takes_the_network_and_its_settings(explored, options):
    agent = tfa_ext.train_eval(
        env_name="DeepSea-v0",
        gin_param="load_environment.env_kwargs = {'size': 16}",
        init_from=explored.root_dir,
        dry_run=True,
        **options,
    ).agent
    ours, theirs = state_of(agent), state_of(explored.agent)
    names = [name for name in theirs if name.startswith(("network", "normalizer"))]
    narrower = [name for name in names if ours[name].shape != theirs[name].shape]
    assert len(narrower) == 2
    for name in names:
        np.testing.assert_array_equal(
            ours[name], theirs[name][..., :1] if name in narrower else theirs[name]
        )


@pytest.mark.usefixtures("_once_without_xla", "_without_exports")
def test_a_run_with_a_bonus_takes_the_convolutions_of_an_acktr_run_without(tmp_path, capsys):
    small = {"num_parallel_environments": 2, "rollout_length": 4, "num_eval_episodes": 0}
    options = {"env_name": "fault_envs:Pictures-v0", "num_environment_steps": 8, **small}
    network = [
        "ActorCriticNetwork.conv_layers = ((2, 8, 8),)",
        "ActorCriticNetwork.hidden_sizes = (3,)",
    ]
    first = tfa_ext.train_eval(tmp_path, gin_file="acktr/a2c.gin", gin_param=network, **options)
    second = tfa_ext.train_eval(
        init_from=tmp_path, gin_file="rnd/paper.gin", dry_run=True, **options
    )
    for old, new in zip(first.agent.network.weights, second.agent.network.weights, strict=True):
        np.testing.assert_array_equal(old, new[..., : old.shape[-1]])
    assert new.shape == [2] and "with RndBonus (as in the paper)" in capsys.readouterr().out


@pytest.mark.parametrize("algorithm", ["rnd", "acktr", "dqn"])
def test_every_agent_takes_it_by_default_and_the_papers_on_request(algorithm, capsys):
    options = {"env_name": "CartPole-v1", "algorithm": algorithm, "dry_run": True}
    bonus = f"{algorithms.TABLE[algorithm].agent_name}.bonus = @RndBonus()"
    tfa_ext.train_eval(gin_param=bonus, **options)
    assert "RndBonus (count-weighted)" in capsys.readouterr().out
    paper = tfa_ext.train_eval(gin_file="rnd/paper.gin", gin_param=bonus, **options).agent.bonus
    assert vars(paper._settings) == vars(tfa_ext.RndBonus()._settings) and not paper.episodic


@pytest.mark.parametrize(("files", "title"), [([], "count-weighted"), (["rnd/paper.gin"], "paper")])
def test_on_atari_the_return_runs_through_episode_ends(files, title):
    options = {"env_name": "ALE/Pong-v5", "num_parallel_environments": 2, "dry_run": True}
    bonus = tfa_ext.train_eval(gin_file=files, **options).agent.bonus
    assert title in bonus.variant and not bonus.episodic


def test_a_minigrid_id_needs_no_gin_file(capsys):
    tfa_ext.train_eval(env_name="MiniGrid-Empty-5x5-v0", dry_run=True)
    output = capsys.readouterr().out
    assert "come from rnd/minigrid.gin" in output and "one-hot" in output


def test_a_longer_stack_that_the_policy_would_not_read_is_refused():
    options = {"env_name": "fault_envs:Pictures-v0", "use_rnd": False, "dry_run": True}
    with pytest.raises(tfa_ext.ConfigError, match="StandardizedPixels.frames keeps only 2"):
        tfa_ext.train_eval(gin_param="Preprocessing.frame_stack = 8", **options)
