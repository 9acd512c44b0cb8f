"""Atari's id families, and the agreement between the native vector path and one emulator."""

import gin
import gymnasium
import numpy as np
import pytest
from ale_py import vector_env

from tfa_ext import errors
from tfa_ext.environments import definition, loading, source
from tfa_ext.environments.loading import AtariProtocol, Preprocessing


@pytest.mark.parametrize(
    ("name", "sticky"),
    [
        ("PongNoFrameskip-v4", 0),
        ("PongNoFrameskip-v0", 0.25),
        ("Pong-v0", 0.25),
        ("Pong-v4", 0),
        ("ALE/Pong-v5", 0.25),
        ("ale_py:ALE/Pong-v5", 0.25),
        ("PongDeterministic-v0", 0.25),
        ("PongDeterministic-v4", 0),
    ],
)
def test_every_family_skips_four_frames_natively_and_keeps_its_sticky_actions(name, sticky):
    plan = definition.define(name)
    assert plan.is_native_atari
    assert (plan.atari.frame_skip, plan.atari.sticky_action_probability) == (4, sticky)


def test_gin_overrides_the_id_and_the_protocol_says_so(load, capfd):
    gin.parse_config("""
        AtariProtocol.sticky_action_probability = 0.25
        AtariProtocol.max_episode_frames = 18000
        AtariProtocol.noop_max = 0
        AtariProtocol.full_action_space = True
    """)
    env = load("PongNoFrameskip-v4")
    assert env.protocol == (
        "PongNoFrameskip-v4: frame skip 4, sticky actions 0.25, no no-op starts, episodes capped "
        "at 18,000 frames, all 18 actions; the console, 1 thread; 84x84 grey, 4 frames stacked"
    )
    info = loading.inspect_environment("PongNoFrameskip-v4")
    assert (info.kind, info.action_spec.maximum) == ("atari", 17)
    assert info.time_step_spec == env.time_step_spec()
    assert capfd.readouterr() == ("", "")


def test_stacks_and_raw_rewards_match_ales_own(load):
    env = load("ALE/Asterix-v5", 2, seed=1, max_episode_steps=120, num_threads=2, backend="ale")
    ale = vector_env.AtariVectorEnv(
        "asterix",
        2,
        num_threads=1,
        max_num_frames_per_episode=480,
        repeat_action_probability=0.25,
        reward_clipping=False,
        use_fire_reset=False,
    )
    frames, _ = ale.reset(seed=np.array(list(source.derive_seeds(1, 0, 2).values())))
    np.testing.assert_array_equal(env.reset().observation, frames.transpose(0, 2, 3, 1))
    steps = []
    for actions in np.random.default_rng(0).integers(9, size=(125, 2)):
        steps.append(env.step(actions))
        frames, reward, *_ = ale.step(actions)
        np.testing.assert_array_equal(steps[-1].observation, frames.transpose(0, 2, 3, 1))
        np.testing.assert_array_equal(steps[-1].reward, reward)
    assert [step.step_type[0] for step in steps[118:122]] == [1, 2, 0, 1]
    assert all(step.discount.all() for step in steps)
    assert max(step.reward.max() for step in steps) == 50


@pytest.mark.parametrize(
    ("settings", "final_discount"),
    [
        ({"atari_protocol": AtariProtocol(noop_max=0, fire_on_reset=True)}, 0),
        (
            {
                "atari_protocol": AtariProtocol(noop_max=0, max_episode_frames=203),
                "preprocessing": Preprocessing(grayscale=False, size=(60, 200), frame_stack=2),
                "env_kwargs": {"frameskip": 3},
            },
            1,
        ),
    ],
)
def test_the_viewer_matches_the_native_path_bit_for_bit(load, settings, final_discount):
    native = load("ALE/Breakout-v5", seed=4, backend="ale", **settings)
    final_discounts = set()
    with loading.load_viewer("ALE/Breakout-v5", 4, **settings) as viewer:
        assert viewer.time_step_spec() == native.time_step_spec()
        np.testing.assert_equal(viewer.reset(), native.reset())
        for action in np.random.default_rng(0).integers(4, size=(300, 1)):
            step = viewer.step(action)
            np.testing.assert_equal(step, native.step(action))
            final_discounts.update(step.discount[step.is_last()])
        assert viewer.render().shape == (210, 160, 3)
        assert viewer.ram().shape == (128,)
    assert final_discounts == {final_discount}


def test_the_viewer_and_the_native_path_have_the_same_no_op_starts(load):
    """They draw the number of no-ops from different generators, so only the sets can agree."""

    def starts(env):
        return {env.reset().observation.tobytes() for _ in range(20)}

    protocol = AtariProtocol(noop_max=3)
    native = starts(load("Enduro-v4", seed=0, atari_protocol=protocol, backend="ale"))
    with loading.load_viewer("Enduro-v4", 0, atari_protocol=protocol) as viewer:
        assert starts(viewer) == native
    assert len(native) > 1


@pytest.mark.parametrize(
    ("protocol", "settings"),
    [
        ({"life_loss_ends_return": True, "fire_on_reset": True}, {}),
        ({"full_action_space": True, "max_episode_frames": 300}, {"action_repeat": 2}),
        ({"max_episode_frames": 99}, {"preprocessing": Preprocessing(False, (50, 64), 2)}),
    ],
)
def test_the_console_is_a_source_like_ale(load, protocol, settings):
    rules = AtariProtocol(sticky_action_probability=0, noop_max=0, **protocol)
    both = [
        load("ALE/Breakout-v5", 3, seed=1, atari_protocol=rules, backend=backend, **settings)
        for backend in ("console", "ale")
    ]
    assert ["the console" in both[0].protocol, "ALE's native" in both[1].protocol] == [True] * 2
    assert both[0].time_step_spec() == both[1].time_step_spec()
    steps, ends = [env.reset() for env in both], 0
    for actions in np.random.default_rng(0).integers(4, size=(250, 3)):
        np.testing.assert_equal(steps[0][:3], steps[1][:3])
        assert np.abs(steps[0].observation.astype(int) - steps[1].observation).max() <= 1
        steps = [env.step(actions) for env in both]
        ends += steps[0].is_last().sum()
    assert ends


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("ALE/Tetris-v5", {}, "not among the 57 games"),
        ("ALE/Pong-v5", {"env_kwargs": {"mode": 1}}, "takes no mode"),
        ("CartPole-v1", {}, "no Atari game"),
    ],
)
def test_what_the_console_lacks_takes_ale_and_is_refused_if_it_is_asked_for(
    load, name, settings, words
):
    assert "the console," not in load(name, **settings).protocol.replace("not the console", "")
    with pytest.raises(errors.ConfigError, match=words):
        load(name, backend="console", **settings)


def test_ram_ids_fall_back_to_single_emulators_with_a_notice(load, capsys):
    env = load("Pong-ram-v4")
    assert env.reset().observation.shape == (1, 128)
    assert "in-process" in env.protocol
    assert "does not support obs_type" in capsys.readouterr().err


def test_a_mode_that_the_game_lacks_is_refused():
    with pytest.raises(errors.ConfigError, match="mode") as caught:
        loading.load_environment("Pong-v4", env_kwargs={"mode": 99})
    assert caught.value.settings == ("load_environment.env_kwargs",)


def test_frames_are_never_skipped_twice():
    with pytest.raises(errors.ConfigError) as caught:
        wrappers = [gymnasium.wrappers.AtariPreprocessing]
        loading.load_environment("PongNoFrameskip-v4", wrappers=wrappers)
    assert "second time" in str(caught.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [("sticky_action_probability", 1.5), ("noop_max", -1), ("max_episode_frames", 0)],
)
def test_a_bad_protocol_is_refused_by_name(name, value):
    with pytest.raises(errors.ConfigError) as caught:
        AtariProtocol(**{name: value})
    assert caught.value.settings == (f"AtariProtocol.{name}",)


def test_a_lost_life_ends_the_return_but_not_the_game(load):
    rules = AtariProtocol(noop_max=0, life_loss_ends_return=True)
    discounts = []
    for wrappers in ((), [gymnasium.Wrapper]):  # the native path, and one emulator
        env = load("BreakoutNoFrameskip-v4", atari_protocol=rules, wrappers=wrappers)
        steps = [env.reset()]
        while not steps[-1].is_last():
            steps.append(env.step(np.array([1])))  # serves, and never moves
        discounts.append([float(step.discount[0]) for step in [*steps, env.step(np.array([1]))]])
    assert discounts[0] == discounts[1]
    assert discounts[0].count(0.0) == 5 and discounts[0][-2:] == [0.0, 1.0]


@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        ({"frameskip": (2, 5)}, "a random one"),
        ({"repeat_action_probability": 0.0}, "set AtariProtocol.sticky_action_probability"),
    ],
)
def test_a_keyword_that_would_not_be_followed_is_refused(kwargs, words):
    protocol = loading.AtariProtocol(sticky_action_probability=0.25)
    with pytest.raises(errors.ConfigError, match=words):
        loading.load_environment("ALE/Pong-v5", env_kwargs=kwargs, atari_protocol=protocol)
