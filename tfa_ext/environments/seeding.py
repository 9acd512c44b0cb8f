"""Seeds every generator that an environment may draw from."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import seeding as gymnasium_seeding

from tfa_ext.environments import habits

CREATION, FIRST_RESET, _SPACES = range(3)  # streams apart from that of `np_random`


@contextlib.contextmanager
def new_generators(seed: int, stream: int) -> Iterator[None]:
    """Seeds each generator that Gymnasium makes in the block, unless it is given a seed.

    A constructor takes no seed, and Gymnasium has no other way to reach what it draws from.
    """
    make, spare = gymnasium_seeding.np_random, _spare_seeds(seed, stream)
    gymnasium_seeding.np_random = lambda seed=None: make(next(spare) if seed is None else seed)
    try:
        yield
    finally:
        gymnasium_seeding.np_random = make


def seed_environment(env: Any, seed: int) -> None:
    """Seeds `np_random`, which a `reset` may forget to, and every space of every wrapper."""
    gymnasium.Env.reset(env.unwrapped, seed=seed)
    spare = _spare_seeds(seed, _SPACES)
    for layer in habits.layers(env):
        of_class = {k: v for cls in type(layer).__mro__[::-1] for k, v in vars(cls).items()}
        for name, space in sorted((of_class | vars(layer)).items()):  # a worker's order may differ
            if isinstance(space, gymnasium.Space):
                space.seed(next(spare))
                if name not in vars(layer):  # or all copies would draw from the class's one
                    setattr(layer, name, copy.deepcopy(space))


def first_reset(env: gymnasium.Env, seed: int) -> Any:
    with new_generators(seed, FIRST_RESET):
        seed_environment(env, seed)
        return env.reset(seed=seed)


def seed_global_generators(seed: int) -> None:
    """For environments that draw from these, and not from their own `np_random`."""
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
    if "tensorflow" in sys.modules:
        sys.modules["tensorflow"].random.set_seed(seed)


def _spare_seeds(seed: int, stream: int) -> Iterator[int]:
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream,)))
    while True:
        yield int(rng.integers(2**31))
