"""Each family that is offered on EnvPool against its original.

One seed draws other mazes in the two. So the original is put in EnvPool's state and stepped beside
it, and the states that the two start from are compared as distributions.
"""

import ast
import collections
import contextlib
import importlib.util
import os
import random
import re

import gymnasium
import numpy as np
import pytest
from minigrid.core import grid, world_object

import tfa_ext
from tfa_ext.environments import definition, envpool_families, loading, source, vector_source
from tfa_ext.environments.source import FIRST, LAST, MID
from tfa_ext.run_folder import migrations

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("envpool"), reason="it has no wheel for this Python"
)
MAZE = "MiniGrid-Empty-5x5-v0"
BACKEND = os.environ.get("MPLBACKEND")  # before any test has imported EnvPool
OFFERED = [name for name in gymnasium.registry if envpool_families.is_offered(name)]
MAZES = [name for name in OFFERED if name.startswith("MiniGrid-")]
EASIEST = {
    family: next(name for name in OFFERED if re.fullmatch(pattern, name))
    for family, pattern in envpool_families.FAMILIES.items()
}
EASIEST["Memory"] = "MiniGrid-MemoryS7-v0"
EASIEST["ObstructedMaze (not Full)"] = "MiniGrid-ObstructedMaze-1Dlh-v0"  # the first with a box
BOX = 7
SEED = 5  # one with which a wanderer soon reaches every goal
LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE = range(6)


class Stepped(vector_source.VectorSource):
    def step(self, actions):
        self.send(actions)
        return self.recv()


@contextlib.contextmanager
def pool_and_original(name, count=1, **settings):
    plan = definition.define(name, backend="envpool", **settings)
    running = Stepped(plan, source.derive_seeds(0, 0, count), 1)
    with contextlib.closing(running), definition.define(name, **settings).make() as original:
        original.reset(seed=0)
        yield running, original


def copy_maze(state, maze):
    """Puts MiniGrid's `maze` in EnvPool's `state`, whose grid may have rooms out of reach."""
    cells, inside = (
        np.reshape(each, (state.width, state.height, 3))[: maze.width, : maze.height]
        for each in (state.grid, state.grid_contains)
    )
    maze.grid = grid.Grid.decode(cells)[0]
    for x, y in np.argwhere(inside[..., 0]):  # ObstructedMaze's boxes
        maze.grid.get(x, y).contains = world_object.WorldObj.decode(*inside[x, y])
        maze.grid.get(x, y).color = maze.box_color
    maze.agent_pos, maze.agent_dir = state.agent_pos, state.agent_dir
    maze.success_pos, maze.failure_pos = state.success_pos, state.failure_pos
    doors = {each.color: each for each in maze.grid.grid if each and each.type == "door"}
    maze.red_door, maze.blue_door = doors.get("red"), doors.get("blue")
    maze.door = next(iter(doors.values()), None)
    if hasattr(maze, "obj"):
        maze.obj = maze.grid.get(*state.target_pos)


def wander(maze, rng):
    """A random action that is likely to be of use."""
    ahead = maze.grid.get(*maze.front_pos)
    is_locked = any(getattr(each, "is_locked", False) for each in maze.grid.grid)
    if rng.random() < 0.1:
        return rng.randrange(7)
    if ahead is None or ahead.can_overlap():
        can_drop = maze.carrying is not None and not (is_locked and maze.carrying.type == "key")
        return rng.choice([LEFT, RIGHT, FORWARD, FORWARD, FORWARD, *[DROP] * can_drop])
    wanted = {"door": [TOGGLE], "key": [PICK_UP] * is_locked, "ball": [PICK_UP]}
    wanted["box"] = [TOGGLE if ahead.contains else PICK_UP]
    return rng.choice([LEFT, RIGHT, *wanted.get(ahead.type, []) * 4])


def maze_endings(name, **settings):
    """Steps both side by side. Yields None, or an episode's reward, discount and length."""
    rng = random.Random(SEED)
    with pool_and_original(name, **settings) as (running, original):
        maze, step = original.unwrapped, running.reset()
        while True:
            if step.step_type == FIRST:
                original.reset()
                copy_maze(running.env.native.debug_states()[0], maze)
                seen = maze.gen_obs()
            expected = [seen[leaf.path[0]] for leaf in running.layout.leaves]
            assert all(map(np.array_equal, (frame[0] for frame in step.frames), expected))
            if step.step_type == LAST:
                yield float(step.reward[0]), float(step.discount[0]), maze.step_count
                step = running.step(np.array([rng.randrange(7)]))
                assert step[:3] == (FIRST, 0, 1)
                continue
            yield None
            action = wander(maze, rng)
            step = running.step(np.array([action]))
            seen, reward, terminated, truncated, _ = original.step(action)
            step_type = LAST if terminated or truncated else MID
            assert step[:3] == (step_type, pytest.approx(reward), not terminated)


@pytest.mark.parametrize("name", [name for name in EASIEST.values() if name in MAZES])
def test_a_family_of_mazes_is_the_same_step_for_step_to_its_goal(name):
    endings = zip(range(20_000), maze_endings(name), strict=False)
    assert any(ending and ending[0] > 0 and count > 150 for count, ending in endings)


@pytest.mark.parametrize("name", MAZES)
def test_each_maze_looks_the_same(name):
    assert len(list(zip(range(25), maze_endings(name), strict=False))) == 25


@pytest.mark.parametrize("limit", [{"max_episode_steps": 3}, {"env_kwargs": {"max_steps": 3}}])
def test_a_termination_on_the_last_step_allowed_is_one(limit):
    endings = zip(range(600), maze_endings("MiniGrid-LavaGapS5-v0", **limit), strict=False)
    assert {(0, 0, 3), (0, 1, 3)} <= {ending for _, ending in endings}


def traits(maze):
    """What lies where, what there is of each colour, and how keys and the target fit in."""
    things = [(place, each) for place, each in enumerate(maze.grid.grid) if each]
    found = {(place, each.type) for place, each in things}
    found |= {(each.encode(), each.contains and each.contains.type) for _, each in things}
    keys = {(each.contains or each).color for _, each in things if each.type in ("key", "box")}
    locks = {each.color for _, each in things if each.type == "door" and each.is_locked}
    target = maze.obj.encode() if hasattr(maze, "obj") else None
    x, y = maze.agent_pos
    doors = sum(each.type == "door" for _, each in things)
    facts = {"x": x, "y": y, "facing": maze.agent_dir, "doors": doors, "target": target}
    return found | set(facts.items()) | {("has its keys", locks <= keys)}


def largest_difference(name, count):
    """Between the shares of mazes that have a trait, in standard errors."""
    theirs, ours = collections.Counter(), collections.Counter()
    with pool_and_original(name, count, max_episode_steps=1) as (running, original):
        maze = original.unwrapped
        running.reset()
        for _ in range(2):  # on to the second episodes
            running.step(np.zeros(count, int))
        for state in running.env.native.debug_states():
            maze.agent_pos = (-1, -1)
            maze._gen_grid(maze.width, maze.height)
            theirs.update(traits(maze))
            copy_maze(state, maze)
            ours.update(traits(maze))
    errors = {
        trait: abs(ours[trait] - theirs[trait]) / np.sqrt(both * (1 - both / (2 * count)))
        for trait, both in (ours + theirs).items()
        if both < 2 * count
    }
    return max(((error, str(trait)) for trait, error in errors.items()), default=(0, ""))


@pytest.mark.parametrize("name", [name for name in EASIEST.values() if name in MAZES])
def test_a_family_draws_the_same_mazes(name):
    assert largest_difference(name, 300)[0] < 4.5


def test_the_comparison_finds_that_the_full_obstructed_maze_has_other_doors(monkeypatch):
    monkeypatch.setitem(envpool_families.FAMILIES, "any", ".*")
    assert largest_difference("MiniGrid-ObstructedMaze-Full-v0", 100)[0] > 4.5


def state_of(name, seen):
    if name == "Acrobot-v1":
        return np.array([np.arctan2(seen[1], seen[0]), np.arctan2(seen[3], seen[2]), *seen[4:]])
    return seen


@pytest.mark.parametrize("name", [name for name in OFFERED if name not in MAZES])
def test_classic_control_is_the_same_step_for_step(name):
    rng, discounts = np.random.default_rng(0), set()
    with pool_and_original(name) as (running, original):
        step, space = running.reset(), original.action_space
        for count in range(1300):
            seen = np.float64(step.frames[0][0])
            # Pushing the way that it already moves swings it up. Later episodes are left to chance.
            push = np.sign(seen[-1] + 1e-9) if count < 250 else rng.uniform(-1.5, 1.5)
            is_box = isinstance(space, gymnasium.spaces.Box)
            action = (
                np.float32([push])
                if is_box
                else int(np.clip(push + 1, 0, 2) * (space.n - 1) / 2 + 0.5)
            )
            was_last, step = step.step_type == LAST, running.step(np.array([action]))
            if was_last:
                original.reset()
                assert step[:3] == (FIRST, 0, 1)
                continue
            original.unwrapped.state = state_of(name, seen)
            action = action.clip(space.low, space.high) if is_box else action
            after, reward, terminated, truncated, _ = original.step(action)
            step_type = LAST if terminated or truncated else MID
            assert step[:3] == (step_type, pytest.approx(reward, abs=1e-4), not terminated)
            assert np.abs(step.frames[0][0] - after).max() < 1e-4
            discounts |= {not terminated} if step_type == LAST else set()
    assert discounts >= ({0} if "CartPole" in name else {0, 1})
    with pool_and_original(name, 1000) as (running, original):
        starts = running.reset().frames[0], np.array([original.reset()[0] for _ in range(1000)])
    ours, theirs = (np.quantile(each, [0.01, 0.25, 0.5, 0.75, 0.99], 0) for each in starts)
    assert (np.abs(ours - theirs) <= 0.1 * np.ptp(theirs, axis=0)).all()


def test_a_batch_has_the_originals_specs_task_and_steps(load):
    actions = np.random.default_rng(0).choice(7, (90, 3), p=[0.15, 0.2, 0.45, *[0.05] * 4])
    pooled, plain = (
        load(MAZE, 3, 0, backend=backend, max_episode_steps=13)
        for backend in ("envpool", "gymnasium")
    )
    assert pooled.time_step_spec() == plain.time_step_spec()
    assert pooled.action_spec() == plain.action_spec()
    ours, theirs = ([env.reset(), *map(env.step, actions)] for env in (pooled, plain))
    np.testing.assert_equal(ours, theirs)  # this maze has no chance in it
    assert {d for step in ours for d in step.discount[step.step_type == LAST]} == {0, 1}
    task = loading.inspect_environment(MAZE).task
    assert loading.inspect_environment(MAZE, backend="envpool").task == task
    assert loading.inspect_environment(f"EnvPool/{MAZE}").task != task


def test_a_stream_depends_only_on_the_seed_and_the_index(load):
    def views(count, seed, **options):
        options |= {"backend": "envpool", "max_episode_steps": 2}
        env = load("MiniGrid-DoorKey-8x8-v0", count, seed, **options)
        steps = [env.reset(), *map(env.step, np.ones((7, count), np.int32))]
        return np.stack([step.observation["image"] for step in steps], 1)

    whole = views(5, 3)
    np.testing.assert_array_equal(whole[2:], views(3, 3, first_index=2, num_threads=1))
    assert (whole != views(5, 4)).any() and (whole != whole[0]).any()


def test_stored_runs_keep_the_tasks_that_they_were_trained_on(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # ViZDoom leaves its settings in the working directory
    maze = "MiniGrid-ObstructedMaze-1Dlh-v0"
    for name, backend, colour in ((f"EnvPool/{maze}", "gymnasium", 2), (maze, "envpool", 5)):
        cells = load(name, 16, 0, backend=backend).reset().observation["image"]
        assert set(cells[cells[..., 0] == BOX][:, 1]) == {colour}
    np.ones((300, 300)) @ np.ones((300, 300))  # starts OpenBLAS's threads, which a fork must stop
    stored = {"train_eval.env_name": "'MyWayHome-v1'", "load_environment.backend": "'envpool'"}
    upgraded = migrations.upgrade_settings(stored, 2)
    name, backend = (ast.literal_eval(upgraded[setting]) for setting in stored)
    screens = load(name, 2, 0, backend=backend).reset().observation
    assert screens.shape == (2, 84, 84, 4) and screens[..., 3].std() > 5


def test_the_users_plots_keep_their_backend(load):
    load(MAZE, 1, 0, backend="envpool")
    assert "envpool" not in os.environ.get("MPLCONFIGDIR", "")
    assert os.environ.get("MPLBACKEND") == BACKEND


@pytest.mark.parametrize(
    "name",
    ["MiniGrid-MultiRoom-N6-v0", "Pong-v5", "MyWayHome-v1", "Taxi-v3", "Catch-v0", "Pendulum-v1"],
)
def test_any_other_id_is_refused_by_name(name):
    with pytest.raises(tfa_ext.ConfigError, match=f"{name} is not offered.*DoorKey"):
        loading.inspect_environment(name, backend="envpool")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"env_kwargs": {"size": 6}}, "follow size"),
        ({"wrappers": ["gymnasium.Wrapper"]}, "wrappers"),
    ],
)
def test_what_it_cannot_do_is_refused(load, options, words):
    with pytest.raises(tfa_ext.ConfigError, match=words):
        load(MAZE, backend="envpool", **options)


def test_only_a_run_that_would_gain_is_told_and_once(capsys):
    for _ in range(2):
        tfa_ext.train_eval(env_name=MAZE, use_rnd=False, dry_run=True)
    assert capsys.readouterr().err.count("backend='envpool'") == 1
    assert not loading.inspect_environment(MAZE, backend="envpool").gains_from_envpool
    for name in ("CartPole-v1", "MiniGrid-MultiRoom-N6-v0"):
        assert not loading.inspect_environment(name).gains_from_envpool
