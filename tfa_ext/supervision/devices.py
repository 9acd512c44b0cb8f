"""Finds out which devices really work, without risking the calling process on a bad driver."""

import os
import shutil
import sys
from importlib import metadata
from typing import NamedTuple

from tfa_ext.supervision.process.isolated import Outcome, run_isolated

GPU_FIX = (
    "Check that `nvidia-smi` works, and install the `cuda` extra, which brings "
    "'tensorflow[and-cuda]'. On Windows, TensorFlow reaches a GPU only under WSL2. To use the CPU "
    "without this check, set CUDA_VISIBLE_DEVICES=-1."
)
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, ROCm

# Runs in a process of its own, after a line that sets KIND. It lists the devices first, so that
# a hang or a crash can be laid at the door of the first one that has no result.
_PROBE = """
import ctypes
os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
import tensorflow as tf

def free_bytes(index):
    # TensorFlow cannot say, and nvidia-smi may number the devices differently. So ask CUDA.
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    device, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    failed = (
        cuda.cuDeviceGet(ctypes.byref(device), index)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        or cuda.cuCtxSetCurrent(context)
        or cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    )
    return None if failed else free.value

tf.config.set_soft_device_placement(False)
devices = tf.config.list_physical_devices(KIND)
details = [tf.config.experimental.get_device_details(device) for device in devices]
report(names=[each.get("device_name", KIND) for each in details])
for index in range(len(devices)):
    try:
        with tf.device(f"/{KIND}:{index}"):
            product = tf.matmul(tf.ones([64, 64]), tf.ones([64, 64]))
            image = tf.nn.conv2d(tf.ones([2, 16, 16, 4]), tf.ones([3, 3, 4, 8]), 1, "VALID")
            # These need CUDA's compiler and its solver, which a partial install lacks.
            compiled = tf.function(lambda x: 16 * tf.exp(x), jit_compile=True)(tf.zeros([8]))
            eigenvalues = tf.linalg.eigh(tf.ones([8, 8]))[0]
            results = (product, image, compiled, eigenvalues)
            answers = tuple(float(tf.reduce_max(result)) for result in results)
    except tf.errors.OpError as error:
        report(error="failed with " + " ".join(error.message.split())[:300])
        continue
    if all(abs(answer - right) < 0.1 for answer, right in zip(answers, (64, 36, 16, 8))):
        report(free_bytes=free_bytes(index) if KIND == "GPU" else None)
    else:
        report(error=f"gave {answers} where (64, 36, 16, 8) is right")
"""


class Device(NamedTuple):
    """A device that got a matrix product, a convolution, XLA and an eigendecomposition right."""

    number: int  # its position in `tf.config.list_physical_devices`
    name: str
    free_bytes: int | None  # None where the driver does not say


class Probe(NamedTuple):
    """The devices that work, and a sentence on each that does not."""

    usable: tuple[Device, ...] = ()
    problems: tuple[str, ...] = ()
    fix: str = ""


def probe_gpus(timeout_secs: float) -> Probe:
    """Tries each GPU in a subprocess. Returns an empty result at once if none can be there."""
    if not gpu_may_be_present():
        return Probe()
    return _probe("GPU", timeout_secs, GPU_FIX)


def probe_cpu(timeout_secs: float) -> Probe:
    """Tries the same operations on the CPU."""
    fix = "Reinstall TensorFlow. Its x86 wheels need AVX, which some virtual machines hide."
    return _probe("CPU", timeout_secs, fix)


def gpu_may_be_present() -> bool:
    """Whether there is a GPU driver, and CUDA_VISIBLE_DEVICES leaves some device visible."""
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if not (first_visible.isdigit() or first_visible.startswith(("GPU-", "MIG-"))):
        return False
    if sys.platform == "darwin":
        return any(metadata.distributions(name="tensorflow-metal"))
    if sys.platform == "win32":
        return shutil.which("nvidia-smi") is not None
    return any(map(os.path.exists, _DRIVER_FILES))


def _probe(kind: str, timeout_secs: float, fix: str) -> Probe:
    usable, problems = _read(kind, run_isolated(f"KIND = {kind!r}\n{_PROBE}", timeout_secs))
    return Probe(tuple(usable), tuple(problems), fix if problems else "")


def _read(kind: str, outcome: Outcome) -> tuple[list[Device], list[str]]:
    if not outcome.reports:
        return [], [f"The search for a {kind} {outcome.failure}."]
    listing, *results = outcome.reports
    if not listing["names"]:
        return [], [f"A {kind} driver is installed, but TensorFlow finds no {kind} it can use."]
    if outcome.failure:
        results.append({"error": outcome.failure})
    results += [{"error": "was not reached"}] * len(listing["names"])
    usable, problems = [], []
    for number, (name, result) in enumerate(zip(listing["names"], results, strict=False)):
        if "error" in result:
            problems.append(f"The test of {kind} {number} ({name}) {result['error']}.")
        else:
            usable.append(Device(number, name, result["free_bytes"]))
    return usable, problems
