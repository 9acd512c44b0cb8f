"""Has a user's function make its `VectorEnv` in a form that our own paths can step.

What must change is settled in the constructors, so they are replaced while that function runs.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

Maker = Callable[[], gymnasium.Env]
Substitute = Callable[[list[Maker]], list[Maker]]


class WasAsync(SyncVectorEnv):
    """Stands for an `AsyncVectorEnv`, whose forks would each count the trainer's memory again."""


def is_bare(env: Any) -> bool:
    """Whether it does nothing but step plain environments."""
    return type(env) in (SyncVectorEnv, WasAsync)


@contextlib.contextmanager
def constructors(substitute: Substitute = list) -> Iterator[None]:
    """In the block, an `AsyncVectorEnv` starts no process, and ALE clips no reward unless asked.

    `substitute` gets the `env_fns` of either of Gymnasium's two kinds, and returns those to use.
    """
    from ale_py.vector_env import AtariVectorEnv  # The function may be the first to import it.

    theirs = {kind: kind.__init__ for kind in (SyncVectorEnv, AsyncVectorEnv, AtariVectorEnv)}

    def of_sync(self: Any, env_fns: Iterable[Maker], *args: Any, **kwargs: Any) -> None:
        with _replaced(theirs):  # a copy may have a batch of its own inside
            SyncVectorEnv.__init__(self, substitute(list(env_fns)), *args, **kwargs)

    def of_async(self: Any, *args: Any, **kwargs: Any) -> None:
        if type(self) is not AsyncVectorEnv:
            theirs[AsyncVectorEnv](self, *args, **kwargs)
            return
        given = inspect.signature(theirs[AsyncVectorEnv]).bind(self, *args, **kwargs).arguments
        given["self"].__class__ = WasAsync
        shared = inspect.signature(theirs[SyncVectorEnv]).parameters
        of_sync(**{name: value for name, value in given.items() if name in shared})

    of_ale = functools.partialmethod(theirs[AtariVectorEnv], reward_clipping=False)
    with _replaced({SyncVectorEnv: of_sync, AsyncVectorEnv: of_async, AtariVectorEnv: of_ale}):
        yield


def copies(
    make_batch: Callable[[Substitute], Any],
    count: int,
    builders: Mapping[int, Callable[[Maker], gymnasium.Env]],
) -> list[gymnasium.Env]:
    """Those rows of a bare batch of `count` that have a builder. The others are never made."""

    def substitute(makers: list[Maker]) -> list[Any]:
        if len(makers) != count:
            return makers
        built = {}
        for row, build in builders.items():
            built[row] = env = build(makers[row])
            on_failure.callback(env.close)
        return [functools.partial(built.get, row, _Elsewhere(env)) for row in range(count)]

    with contextlib.ExitStack() as on_failure:
        batch = make_batch(substitute)
        on_failure.pop_all()
    envs, batch.envs = batch.envs, []  # or it may close them when it is collected
    return [envs[row] for row in builders]


class _Elsewhere(gymnasium.Env):
    """A row that another worker makes. It takes whatever the function does to all its rows."""

    def __init__(self, like: gymnasium.Env) -> None:
        self.observation_space, self.action_space = like.observation_space, like.action_space

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        return self.observation_space.sample(), {}


@contextlib.contextmanager
def _replaced(constructors: Mapping[Any, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind, constructor in constructors.items():
            stack.callback(setattr, kind, "__init__", vars(kind)["__init__"])
            kind.__init__ = constructor
        yield
