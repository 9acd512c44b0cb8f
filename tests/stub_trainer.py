"""Steps four faulty environments under the real supervisor, with no agent and no folder.

Usage: python stub_trainer.py "{'fault': 'hang', 'step': 9}" NUM_WORKERS STALL_TIMEOUT_SECS
"""

import ast
import sys

from tfa_ext.cli import process
from tfa_ext.supervision import phases
from tfa_ext.supervision.process.supervisor import run_supervised
from tfa_ext.supervision.watch import watch


def collect(fault, num_workers, stall_timeout_secs):
    process.load_package()
    import numpy as np

    import tfa_ext

    options = {"env_kwargs": fault, "num_workers": num_workers}
    with watch(stall_timeout_secs if fault.get("when") == "init" else 60) as watching:
        with phases.phase("start-up"):
            env = tfa_ext.load_environment("fault_envs:Faulty-v0", 4, 0, **options)
            env.reset()
        watching.configure(stall_timeout_secs=stall_timeout_secs)
        with phases.phase("collect"):
            while True:
                env.step(np.zeros(4, np.int32))


if __name__ == "__main__":
    sys.exit(run_supervised(collect, *map(ast.literal_eval, sys.argv[1:])))
