"""Sharing a program must never give one function another's result."""

import gc

import numpy as np
import tensorflow as tf
from commands import TINY_NETWORK

import tfa_ext
from tfa_ext import xla_cache


def looping(start, factor=2.0, op=tf.add, swap=False):
    """Returns a variable, a function that changes it inside a loop, and the program's name."""
    total = tf.Variable(start, name=f"total_{int(start)}")

    def body(i, x):
        pair = (total * factor, x)
        total.assign(op(*pair[:: -1 if swap else 1]))
        return i + 1, x

    def run(x):
        tf.while_loop(lambda i, _: i < 2, body, (0, x))
        return total.read_value()

    function = tf.function(run, autograph=False, jit_compile=True)
    trace = function.get_concrete_function(tf.constant(1.0))
    xla_cache.share_program(trace)
    return total, function, trace.inference_fn.name


def test_equal_graphs_share_a_program_and_keep_their_own_variables():
    first, second = looping(1.0), looping(5.0)
    assert first[2] == second[2] and first[1](tf.constant(1.0)) == 7
    del first
    gc.collect()
    assert second[1](tf.constant(1.0)) == 23 == second[0]


def test_a_difference_inside_a_loop_makes_another_program():
    variants = [{}, {"factor": 3.0}, {"op": tf.subtract}, {"op": tf.subtract, "swap": True}]
    made = [looping(2.0, **options) for options in variants]
    assert len({name for *_, name in made}) == 4
    np.testing.assert_equal([float(run(tf.constant(1.0))) for _, run, _ in made], [11, 22, 5, 7])


def test_a_second_run_compiles_nothing_new(tmp_path, monkeypatch):
    names, share = {0: set(), 1: set()}, xla_cache.share_program
    for seed, seen in names.items():
        monkeypatch.setattr(
            xla_cache,
            "share_program",
            lambda x, seen=seen: share(x) or seen.add(x.inference_fn.name),
        )
        tfa_ext.train_eval(
            tmp_path / str(seed),
            env_name="CartPole-v1",
            rollout_length=8,
            num_environment_steps=8,
            random_seed=seed,
            gin_param=["RndBonus.warm_up_steps = 8", *TINY_NETWORK],
        )
    assert names[0] == names[1] and len(names[0]) >= 3
