"""Run as a script, since Numba chooses between CUDA and its simulator as it is imported."""

import re
import sys
import threading
import types
from unittest import mock

import numpy as np
import pytest

from tfa_ext import errors
from tfa_ext.environments.atari import choice, protocol
from tfa_ext.environments.atari.console import gpu, records
from tfa_ext.environments.atari.console.batch import Batch
from tfa_ext.environments.atari.console.settings import Settings
from tfa_ext.environments.spaces.preprocessing import Preprocessing


def simulate():
    """Through a restart, a truncation, hidden and shown frames, and a copy between rows."""
    from numba.cuda.simulator import kernel

    # The simulator spins while a block's threads run. Ours never meet, so they may run in turn.
    start = kernel.BlockThread.start
    kernel.BlockThread.start = lambda thread: (start(thread), thread.join())
    settings = Settings("pong", frame_skip=3, noop_max=2, max_episode_frames=6, size=(12, 20))
    on_cpu, on_gpu = Batch(settings, [0, 1]), Batch(settings, [0, 1], backend="cuda")
    on_cpu.reset()
    on_cpu.step(np.array([2, 3]))
    on_cpu.restart(1)
    on_gpu.load(slice(None), on_cpu.save(with_screens=True))
    for actions in np.array([[3, 0], [0, 4]]):
        expected, steps = on_cpu.step(actions), on_gpu.step(actions)
        np.testing.assert_array_equal(steps.frames.copy_to_host(), expected.frames)
        np.testing.assert_array_equal(steps[1:], expected[1:])
        np.testing.assert_array_equal(
            on_gpu.save(with_screens=True), on_cpu.save(with_screens=True)
        )
    assert expected.frames.std() > 0 and expected.is_first.tolist() == [True, False]
    on_gpu.copy(0, 1)
    np.testing.assert_array_equal(on_gpu.save(1), on_cpu.save(0))

    rules = protocol.Rules("montezuma_revenge", 1, 0.0, 0, 99, False, False, False, {})
    firsts = [
        choice.open_games(rules, Preprocessing(size=(36, 36)), emulator, {0: 0}, 1)[0].reset()
        for emulator in ("console", "cuda")
    ]
    np.testing.assert_equal(*firsts)


def compile_to_ptx():
    import numba
    from numba import cuda

    # numba-cuda asks the GPU for this, even when it is given one to compile for.
    cuda.dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=(8, 0))
    kinds = records.MACHINE, records.TELEVISION, records.GAME
    machines, televisions, games = (numba.from_dtype(each)[:, ::1] for each in kinds)
    vector, matrix = numba.int64[::1], numba.int64[:, ::1]
    frames = numba.uint8[:, :, :, ::1]
    for kernel, args in {
        gpu.advance: (machines, televisions, games, vector, numba.int64, matrix),
        gpu.pool: (machines, televisions, games, frames),
        gpu.shrink: (games, frames, frames),
        gpu.exchange: (matrix, vector, numba.int64, matrix, numba.boolean),
    }.items():
        ptx, _ = cuda.compile_ptx(kernel.py_func, args, cc=(8, 0))
        assert ".entry" in ptx and ".extern .func" not in ptx, kernel
        assert len(re.findall(r"ld\S*\.u8", ptx)) < 500, "Words are read byte by byte."
        constants = sum(map(int, re.findall(r"^\.const .*?\[(\d+)\]", ptx, re.M)))
        assert constants <= 2**16, "A GPU has 64 KiB of constant memory."


def refuse():
    """No GPU is visible. Then one seems to be, but its driver or its step never answers."""
    with pytest.raises(errors.ConfigError, match="no GPU that works: .+ Use the CPU's backend"):
        Batch(Settings("pong"), [0], backend="cuda")
    gpu.PROBE_SECS = gpu.STEP_SECS = 0.05
    gpu.cuda = mock.MagicMock()
    gpu.cuda.gpus.__len__.side_effect = threading.Event().wait
    with pytest.raises(errors.ConfigError, match="no answer in 0.05 s"):
        Batch(Settings("pong"), [0], backend="cuda")
    gpu.cuda = mock.MagicMock()
    gpu.cuda.current_context().device.name = b"Stuck 9000"
    gpu.cuda.event().query.return_value = False
    gpu.exchange = mock.MagicMock()
    with pytest.raises(errors.ConfigError, match="Stuck 9000 did not finish a step"):
        Batch(Settings("pong"), [0], backend="cuda")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
