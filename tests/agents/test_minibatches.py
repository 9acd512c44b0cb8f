import types

import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tfa_ext.compute import minibatches

quick = settings(max_examples=30, deadline=None, derandomize=True, database=None)


def worker(index, count):
    return types.SimpleNamespace(num_workers=count, worker_index=index)


def deal(envs, length, count, seed, replicas, proportion=1.0):
    step_type, seed = tf.zeros([envs, length + 1]), tf.constant([seed, 0], tf.int64)
    batches = minibatches.shuffled_samples(step_type, seed, replicas, count, proportion).numpy()
    return [batch[batch >= 0] + replicas.worker_index * envs * (length + 1) for batch in batches]


@quick
@given(
    st.integers(1, 4), st.integers(1, 9), st.integers(1, 7), st.integers(1, 3), st.integers(0, 99)
)
def test_each_sample_is_used_once_however_many_workers_share_them(
    envs, length, count, workers, seed
):
    alone = deal(envs * workers, length, count, seed, worker(0, 1))
    transitions = [b * (length + 1) + t for b in range(envs * workers) for t in range(length)]
    assert sorted(np.concatenate(alone)) == transitions
    assert np.ptp([len(batch) for batch in alone]) <= 1
    shares = [deal(envs, length, count, seed, worker(i, workers)) for i in range(workers)]
    for batch, *parts in zip(alone, *shares, strict=True):
        assert sorted(batch) == sorted(np.concatenate(parts))


def test_the_update_proportion_keeps_each_sample_equally_often():
    kept = [np.concatenate(deal(3, 8, 2, seed, worker(0, 1), 0.25)) for seed in range(400)]
    assert {len(rows) for rows in kept} == {6}
    shares = np.bincount(np.concatenate(kept), minlength=27).reshape(3, 9) / 400
    np.testing.assert_allclose(shares[:, :-1], 0.25, atol=0.08)
    assert not shares[:, -1].any()


def test_sequences_stay_whole_and_in_order():
    seed = tf.constant([3, 0], tf.int64)
    batches = minibatches.shuffled_sequences(tf.zeros([6, 5]), seed, worker(0, 1), 3).numpy()
    assert batches.shape == (3, 2, 4)
    assert sorted(batches[..., 0].ravel()) == [0, 5, 10, 15, 20, 25]
    assert (np.diff(batches) == 1).all()
