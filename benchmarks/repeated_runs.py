"""Calls `train_eval` twenty times in one process, and reports how much the process grows."""

import contextlib
import gc
import io
import tempfile
import time

import harness
import psutil

import tfa_ext

CALLS = 20


def main() -> None:
    sizes, times = [], []
    for seed in range(CALLS):
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            tfa_ext.train_eval(
                folder, gin_file="rnd/cartpole.gin", num_environment_steps=4096, random_seed=seed
            )
        times.append(time.monotonic() - start)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss / 2**20)
        print(f"call {seed + 1}: {sizes[-1]:.0f} MiB, {times[-1]:.1f} s", flush=True)
    harness.publish(
        "memory.md",
        "repeated",
        f"The process held {sizes[0]:,.0f} MiB after the first call, {sizes[1]:,.0f} MiB after the "
        f"second and {sizes[-1]:,.0f} MiB after the last.",
    )


if __name__ == "__main__":
    main()
