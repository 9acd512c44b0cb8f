"""Writing, reading and sending a checkpoint's arrays, and the memory that this takes."""

import collections
import errno
import os
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

import tfa_ext
from tfa_ext.run_folder import atomic, migrations, npy, restoring
from tfa_ext.run_folder.checkpoints import Checkpoints, Counters, Snapshot
from tfa_ext.run_folder.history import History, Setup
from tfa_ext.state import ArrayState
from tfa_ext.supervision.memory import usage
from tfa_ext.training import build, train_eval
from tfa_ext.training.chief import Workers


def saved(folder, arrays, steps=0):
    store = Checkpoints(folder)
    store.save(Snapshot(Counters(steps), History(Setup({}, {})), arrays), keep=2)
    return store


def state_of_each_kind(seed):
    rng = np.random.default_rng(seed)
    arrays = {
        "rows": rng.integers(99, size=(7, 31)),
        "columns": np.asfortranarray(rng.normal(size=(13, 9))),
        "strided": rng.normal(size=(11, 10)).astype(np.float32)[:, ::2],
        "scalar": np.array(rng.integers(2**40)),
        "empty": np.zeros((0, 3)),
        "constant": np.broadcast_to(np.arange(5), (9, 5)),
    }
    state = {f"own/{name}": ArrayState(array.view) for name, array in arrays.items()}
    state["weights"] = tf.Variable(rng.normal(size=(17, 3)), dtype=tf.float32)
    state["running"] = tf.Variable(rng.normal(size=3 + seed), shape=[None])
    return state


def values_of(state):
    return {name: np.array(variable.numpy()) for name, variable in state.items()}


def test_every_kind_of_state_comes_back_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(npy, "BLOCK_BYTES", 40)
    theirs, ours = state_of_each_kind(0), state_of_each_kind(1)
    restoring.restore(saved(tmp_path, theirs).latest(), ours)
    np.testing.assert_equal(values_of(ours), values_of(theirs))


def workers_that_share_a_queue():
    """The chief's half of each sum is all that is sent to another worker."""
    queue = collections.deque()

    class Chief:
        def sum_over_workers(self, x):
            queue.append(x)
            return x

    class Other:
        def sum_over_workers(self, x):
            return x + queue.popleft()

    pair = [Workers(tf.distribute.get_strategy()) for _ in range(2)]
    for each, replicas in zip(pair, (Chief(), Other()), strict=True):
        each.size, each.is_chief, each._replicas = 2, each is pair[0], replicas
    return *pair, queue


def test_a_worker_gets_the_chiefs_state_in_blocks(monkeypatch):
    monkeypatch.setattr(npy, "BLOCK_BYTES", 200)
    chief, other, queue = workers_that_share_a_queue()
    theirs, ours = state_of_each_kind(0), state_of_each_kind(1)
    chief.take_chiefs_state(theirs)
    assert max(x.numpy().nbytes for x in queue) == 200
    other.take_chiefs_state(ours)
    np.testing.assert_equal(values_of(ours), values_of(theirs))
    data = np.random.default_rng(0).bytes(1003)
    assert chief.bytes_from_chief(data) == data == other.bytes_from_chief(b"") and not queue


def test_resuming_holds_no_copy_of_a_large_array(tmp_path):
    theirs, ours = np.arange(2**23), np.zeros(2**23, np.int64)
    store = saved(tmp_path, {"own/counts": theirs})
    store.save_best(store.latest())
    state = {"own/counts": ArrayState(ours.view)}
    tracemalloc.start()
    try:
        snapshot, best = store.latest(), store.best()
        restoring.restore(snapshot, state)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert best and peak < theirs.nbytes / 4
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("ours", "cause"),
    [
        ({"own/a": np.zeros(2), "own/b": np.zeros(2)}, "lacks own/b.*classes as they were"),
        ({"own/a": np.zeros(2, np.int64)}, "own/a is float64 there, int64 here"),
    ],
)
def test_a_users_state_that_the_checkpoint_cannot_fill_is_refused(tmp_path, ours, cause):
    snapshot = saved(tmp_path, {"own/a": np.full(2, 0.5)}).latest()
    state = {name: ArrayState(array.view) for name, array in ours.items()}
    with pytest.raises(tfa_ext.ConfigError, match=f"(?s){cause}"):
        restoring.restore(snapshot, state)


def test_format_1_gains_the_state_of_a_users_subclass():
    fresh = {"network/0": tf.Variable(1.0), "bonus/own/counts": tf.Variable(5)}
    upgraded = migrations.upgrade_state(1, {"network/0": np.float32(2)}, fresh, {})
    assert upgraded == {"network/0": 2, "bonus/own/counts": 5}


def test_clips_of_another_task_are_not_restored(tmp_path):
    state = {"clips/gaps": tf.Variable(0.0), "network/0": tf.Variable(0.0)}
    snapshot = saved(tmp_path, dict.fromkeys(state, np.float32(3))).latest()
    restoring.restore(snapshot, state, Setup({}, {"env_kwargs.size": "9"}))
    assert values_of(state) == {"clips/gaps": 0, "network/0": 3}


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_is_never_saved(tmp_path, bad):
    with pytest.raises(tfa_ext.TrainingError, match="network/0 is not finite"):
        saved(tmp_path, {"network/0": np.array([1.0, bad, -2.0])})
    assert not Checkpoints(tmp_path).exist()


def test_any_damaged_byte_of_data_is_noticed(tmp_path):
    for steps in range(5):
        saved(tmp_path, {"w": np.full(50, steps, np.float32)}, steps)
    older, newest = sorted(tmp_path.iterdir())
    whole = newest.read_bytes()
    for position in range(0, len(whole), 3):
        newest.write_bytes(
            whole[:position] + bytes([whole[position] ^ 0x55]) + whole[position + 1 :]
        )
        found = Checkpoints(tmp_path).latest()  # the newest only if the byte meant nothing
        assert (np.asarray(found.arrays["w"]) == found.counters.env_steps).all()
        assert found.counters in (Counters(3), Counters(4))


def test_a_full_disk_says_so_and_keeps_the_old_file(tmp_path):
    atomic.write_text(tmp_path / "kept", "old")
    with (
        pytest.raises(tfa_ext.TrainingError, match="disk is full"),
        atomic.atomic_file(tmp_path / "kept") as file,
    ):
        file.write(b"ne")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kept": "old"}


class Counting(tfa_ext.Bonus):
    def __init__(self, size):
        super().__init__()
        self.counts = np.zeros(size, bool)

    def visit(self, observation, memory):
        return observation[:, 0]


def test_the_plan_counts_an_array_whose_zeros_take_no_memory_yet(monkeypatch):
    monkeypatch.setattr(usage, "tree_rss", lambda: 2**30)

    def plan(size):
        sources = build.Sources(
            [], {"RndPpoAgent.bonus": Counting(size)}, {"env_name": "CartPole-v1"}
        )
        return train_eval.rehearse(sources).planned_peak_bytes

    assert plan(2**28 + 5) - plan(5) == 2**28
