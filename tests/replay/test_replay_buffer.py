"""The replay buffer and its files against plain lists of steps."""

import collections
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tf_agents.trajectories.trajectory import Trajectory

from tfa_ext import ConfigError, ReplayBuffer
from tfa_ext.acting.frames import gather_rows
from tfa_ext.learning.returns import n_step_returns
from tfa_ext.replay.sum_tree import SumTree
from tfa_ext.run_folder import replay_files

FIRST, MID, LAST, GAMMA, ALPHA = 0, 1, 2, 0.9, 0.7
Step = collections.namedtuple("Step", "type stack action reward discount")


def spec(depth):
    number, real = tf.TensorSpec([], tf.int32), tf.TensorSpec([])
    frames = tf.TensorSpec([2 * depth], tf.int32, f"observation_stack{depth}")
    return Trajectory(number, frames, number, (), number, real, real)


class Game:
    """Keeps every step with its whole stack. No two frames are alike."""

    def __init__(self, rng, index, depth):
        self.rng, self.index, self.depth, self.steps = rng, index, depth, []
        self.observe(FIRST)

    def observe(self, kind):
        earlier = [0] * 2 * self.depth if kind == FIRST else self.steps[-1].stack
        frame = [1 + self.index, int(self.rng.integers(1, 2**30))]
        self.steps.append(Step(kind, [*earlier[2:], *frame], 0, 0.0, 1.0))

    def play(self):
        now, luck = self.steps[-1], self.rng.random()
        if now.type == LAST:
            return self.observe(FIRST)
        discount = float(not 0.1 < luck < 0.25)  # a time limit, a termination, or a lost life
        action, reward = int(self.rng.integers(5)), float(self.rng.integers(-3, 9))
        self.steps[-1] = now._replace(action=action, reward=reward, discount=discount)
        return self.observe(LAST if luck < 0.2 else MID)

    def restart(self, keeps_last):
        self.steps[-1:] = [self.steps[-1]._replace(type=LAST)] * keeps_last
        self.observe(FIRST)


def rollout(games, length):
    for game in games:
        for _ in range(length):
            game.play()
    kind, stack, *rest = (
        np.array([[getattr(s, name) for s in game.steps[-1 - length :]] for game in games], dtype)
        for name, dtype in zip(Step._fields, ["i4", "i4", "i4", "f4", "f4"], strict=True)
    )
    return Trajectory(kind, stack, rest[0], (), np.roll(kind, -1, 1), *rest[1:])


def check(buffer, games, priorities, depth, rng):
    count, horizon, head = len(games), buffer.horizon, len(games[0].steps) - 1
    oldest = head + 1 - buffer.capacity // count
    keys = [
        column * count + game.index
        for column in range(oldest + depth - 1 if oldest > 0 else 0, head + 1 - horizon)
        for game in games
        if game.steps[column].type != LAST
    ]
    assert len(buffer) == len(keys)
    if not keys:
        return None
    largest = priorities["largest"]
    wanted = np.array([priorities.setdefault(key, largest) for key in keys])
    draw = buffer.sample(2000, rng, progress=0.5)
    drawn = collections.Counter(draw.keys[0].tolist())
    assert set(drawn) <= set(keys)
    np.testing.assert_allclose([drawn[key] for key in keys], 2000 * wanted / wanted.sum(), atol=2)
    weights = np.array([priorities[key] for key in draw.keys[0]]) ** -0.7
    np.testing.assert_allclose(draw.weights[0], weights / weights.max(), rtol=1e-5)

    pairs, windows = buffer.transitions(np.array(keys), GAMMA), buffer.sequences(np.array(keys))
    for row, key in enumerate(keys):
        steps = games[key % count].steps[key // count :][: horizon + 1]
        end = next((i for i, step in enumerate(steps) if step.type == LAST), horizon)
        total, weight = 0.0, 1.0
        for step in steps[:end]:
            total, weight = total + weight * step.reward, weight * GAMMA * step.discount
        assert pairs.observation[row].tolist() == [steps[0].stack, steps[end].stack]
        assert pairs.action[row, 0] == steps[0].action
        assert (
            abs(pairs.reward[row, 0] - total) + abs(GAMMA * pairs.discount[row, 0] - weight) < 1e-4
        )
        held = [steps[min(i, end)] for i in range(horizon + 1)]
        assert windows.observation[row].tolist() == [step.stack for step in held]
        assert windows.reward[row, :end].tolist() == [step.reward for step in steps[:end]]
    return np.array(keys)


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(*(st.integers(1, most) for most in (3, 4, 4, 5, 9, 999)))
def test_it_equals_a_list_across_wraps_episode_ends_and_resumes(
    count, depth, horizon, length, extra, seed
):
    rng, capacity = np.random.default_rng(seed), 2 * count * (length + horizon + depth) + extra
    games, priorities = [Game(rng, i, depth) for i in range(count)], {"largest": 1.0}

    def reopened(root, head):
        buffer = ReplayBuffer(spec(depth), horizon, capacity=capacity, priority_exponent=ALPHA)
        buffer.state_variables()["head"].assign(np.array(head))
        files = replay_files.ReplayFiles(buffer)
        files.restore(root, count, bytes)
        files.begin(root)
        return buffer, files

    with tempfile.TemporaryDirectory() as name:
        root, late = Path(name), None
        (buffer, files), saved = reopened(root, 0), None
        for _ in range(30):
            buffer.add(rollout(games, length))
            if files.is_behind:
                files.catch_up(root)
            keys = check(buffer, games, priorities, depth, rng)
            if late is not None and keys is not None:  # some have been overwritten by now
                sizes = rng.normal(0, 2, len(late))
                buffer.update_priorities(late, sizes)
                for key, size in zip(late, sizes, strict=True):
                    if key in keys:
                        priorities[key] = (abs(size) + 1e-6) ** ALPHA
                        priorities["largest"] = max(priorities["largest"], priorities[key])
            late, luck = keys if keys is None else keys[:: 1 + len(keys) // 5], rng.random()
            if luck < 0.2:
                files.save(root, lambda: None)
                saved = ([list(game.steps) for game in games], dict(priorities))
            elif luck < 0.4 and saved:  # killed, perhaps long after the save
                for game, steps in zip(games, saved[0], strict=True):
                    game.steps = list(steps)
                (buffer, files), priorities = reopened(root, len(steps) - 1), dict(saved[1])
                late = check(buffer, games, priorities, depth, rng)
                has_begun = any(game.steps[-1].type != FIRST for game in games)
                for game in games:
                    game.restart(has_begun)
            stored = sum(len(np.load(path)["reward_0"]) - 1 for path in root.glob("*/steps-*"))
            assert stored * count <= 2.5 * capacity


def filled(root=None):
    rng = np.random.default_rng(0)
    games, buffer = [Game(rng, i, 4) for i in range(3)], ReplayBuffer(spec(4), 5, capacity=300)
    for _ in range(9):
        buffer.add(rollout(games, 7))
    if root:
        replay_files.ReplayFiles(buffer).save(root, lambda: None)
    return buffer, buffer.sample(200, rng).keys[0]


def test_packed_frames_and_the_returns_of_whole_windows_agree_with_it():
    buffer, keys = filled()
    pairs, windows = buffer.transitions(keys, GAMMA), buffer.sequences(keys)
    returns = n_step_returns(windows.step_type, windows.reward, windows.discount, GAMMA)
    np.testing.assert_allclose(returns.rewards[:, 0], pairs.reward[:, 0], atol=1e-5)
    np.testing.assert_allclose(returns.weight[:, 0], GAMMA * pairs.discount[:, 0], atol=1e-6)
    packed, rows = buffer.sequences(keys, packed=True), 6 * np.arange(200) + returns.column[:, 0]
    is_used = pairs.discount[:, 0] > 0
    later = gather_rows(packed.observation, rows).numpy()
    np.testing.assert_array_equal(later[is_used], pairs.observation[is_used, 1])


def stored_games(root, depth=4, horizon=5):
    """Three games of 127 columns, of which the newest 100 are in files. Each step has a bonus."""
    rng = np.random.default_rng(0)
    games = [Game(rng, i, depth) for i in range(3)]
    buffer = ReplayBuffer(spec(depth), horizon, capacity=300, priority_exponent=1)
    for _ in range(18):
        buffer.add(rollout(games, 7))
    keys = buffer.sample(3000, rng).keys
    buffer.update_priorities(keys, 1 + keys % 7)
    keys = buffer.ring.keys(buffer.oldest, buffer.head)
    buffer.set_bonus(keys, keys / 8)
    files = replay_files.ReplayFiles(buffer)
    files.save(root, lambda: None)
    return games, buffer


def restored(root, head, like, capacity=300):
    buffer = ReplayBuffer(spec(like.ring.depth), like.horizon, capacity=capacity)
    buffer.state_variables()["head"].assign(np.array(head))
    files = replay_files.ReplayFiles(buffer)
    files.restore(root, 3, bytes, has_bonus=True)
    files.begin(root)
    return buffer, files


def drawable(buffer):
    priorities = buffer.index()["priorities"].ravel()
    keys = buffer.ring.keys(buffer.oldest, buffer.head + 1).ravel()
    return dict(zip(keys[priorities > 0].tolist(), priorities[priorities > 0], strict=True))


@pytest.mark.parametrize("lost", [[0], [1], [-1], [1, 2], [1, 3]])
def test_a_damaged_file_costs_only_its_own_steps(lost, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tfa_ext.replay.buffer._STEPS_AT_ONCE", 20)
    games, whole = stored_games(tmp_path)
    paths, missing = sorted(tmp_path.glob("replay/steps-*")), set()
    for path in (paths[index] for index in lost):
        path.write_bytes(path.read_bytes()[: 500 * (len(lost) - 1)])
        missing |= set(range(*map(int, path.stem.split("-")[1:])))
    buffer, files = restored(tmp_path, whole.head, whole)
    held = 3 * len(set(range(whole.oldest, whole.head)) - missing)
    assert f"goes on with {held} of 297" in capsys.readouterr().err

    def is_whole(key):
        column, steps = key // 3, games[key % 3].steps
        back = next((i for i in range(3) if steps[column - i].type == FIRST), 3)
        return not missing & set(range(column - (3 if lost == [0] else back), column + 1))

    assert drawable(buffer) == {key: x for key, x in drawable(whole).items() if is_whole(key)}
    for key in drawable(buffer):
        steps, total, weight = games[key % 3].steps[key // 3 :], 0.0, 1.0
        end = next(
            i for i in range(6) if i == 5 or steps[i].type == LAST or key // 3 + i in missing
        )
        for i, step in enumerate(steps[:end]):
            total += weight * (step.reward + (key + 3 * i) / 8)
            weight *= GAMMA * step.discount
        pair = buffer.transitions(np.array([key]), GAMMA)
        assert pair.observation[0].tolist() == [steps[0].stack, steps[end].stack]
        assert pair.reward[0, 0] == pytest.approx(total, rel=1e-5)

    buffer.add(rollout([Game(np.random.default_rng(i), i, 4) for i in range(3)], 9))
    files.save(tmp_path, lambda: None)
    assert drawable(restored(tmp_path, buffer.head, whole)[0]) == drawable(buffer)


def test_an_earlier_checkpoint_goes_on_with_the_newest_buffer(tmp_path, capsys):
    whole = stored_games(tmp_path)[1]
    assert drawable(restored(tmp_path, 20, whole)[0]) == drawable(whole)
    assert drawable(restored(tmp_path, whole.head, whole, capacity=900)[0]) == drawable(whole)
    assert not capsys.readouterr().err


def test_without_its_index_no_step_is_drawn_until_it_has_its_bonus_again(tmp_path, capsys):
    whole = stored_games(tmp_path)[1]
    next(tmp_path.glob("replay/index-*")).unlink()
    buffer = restored(tmp_path, whole.head, whole)[0]
    assert "lacks the buffer's priorities" in capsys.readouterr().err and not buffer.can_sample
    for start in (40, 50):
        keys = buffer.ring.keys(start, start + 10)
        buffer.set_bonus(keys, keys / 8)
    keys = np.array([key for key in drawable(whole) if 40 <= key // 3 <= 60 - 5])
    assert drawable(buffer) == dict.fromkeys(keys, 1.0)
    np.testing.assert_array_equal(*(x.transitions(keys, GAMMA).reward for x in (buffer, whole)))


def test_a_deleted_folder_leaves_an_empty_buffer(tmp_path, capsys):
    whole = stored_games(tmp_path)[1]
    shutil.rmtree(tmp_path / "replay")
    assert restored(tmp_path, whole.head, whole)[0].head == 0
    assert "goes on with 0 of 297" in capsys.readouterr().err


def test_what_would_corrupt_it_is_refused(tmp_path):
    buffer, _ = filled(tmp_path)
    games = [Game(np.random.default_rng(i), i, 4) for i in range(3)]
    with pytest.raises(ConfigError, match="holds 3 environments"):
        buffer.add(rollout(games[:2], 7))
    with pytest.raises(ConfigError, match="must start with the last column"):
        buffer.add(rollout(games, 7)._replace(step_type=np.full((3, 8), LAST)))
    with pytest.raises(ConfigError, match="at least 354"):
        buffer.add(rollout(games, 50))
    with pytest.raises(ConfigError, match="num_parallel_environments = 2"):
        replay_files.ReplayFiles(buffer).restore(tmp_path, 2, bytes)


def test_the_tree_never_finds_an_empty_slot_and_does_not_drift():
    rng, tree = np.random.default_rng(0), SumTree(2000)
    for _ in range(200):
        tree.set(rng.integers(2000, size=50), 10.0 ** rng.uniform(-9, 9, 50))
    tree.set(np.setdiff1d(np.arange(2000), [40, 1300]), 0.0)
    tree.set(np.array([40, 1300, 40]), np.array([1e-9, 3e-9, 1e-9]))
    assert tree.total == 1e-9 + 3e-9
    assert tree.find(np.array([0, 0.9e-9, 1e-9, 4e-9, 1.0])).tolist() == [40, 40, 1300, 1300, 1300]
