"""Chooses threads, devices and the distribution strategy, before TensorFlow runs its first op."""

import contextlib
import os
import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import tensorflow as tf

import tfa_ext
from tfa_ext import compat, console, errors
from tfa_ext.compute import placement
from tfa_ext.configuration import gin_internals, unused
from tfa_ext.supervision import devices
from tfa_ext.supervision.memory import limits
from tfa_ext.training.cluster import Cluster
from tfa_ext.training.settings import Settings

_PROBE_SECS = 120.0
_USUAL_WIDTHS = (64, 64)
_PACKAGES = ("tensorflow", "tf-keras", "tf-agents", "gymnasium", "ale-py", "numpy")


class Hardware(NamedTuple):
    strategy: tf.distribute.Strategy
    num_threads: int
    device: str
    gpu_free_bytes: int | None  # the least over the GPUs in use; None on a CPU or if unknown
    has_tf32: bool = False  # whether float32 products keep only 10 bits of each factor

    @property
    def has_gpu(self) -> bool:
        return self.device != "CPU"

    def on_cpu(self) -> "Hardware":
        return self._replace(device="CPU", gpu_free_bytes=None, has_tf32=False)

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Keeps a run that chose the CPU off any GPU that its process has."""
        is_beside_gpu = not self.has_gpu and tf.config.get_visible_devices("GPU")
        return tf.device("CPU:0") if is_beside_gpu else contextlib.nullcontext()

    def describe(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "replicas": self.strategy.num_replicas_in_sync,
            "threads": self.num_threads,
            "cpu": _cpu_name(),
            "cpu_limit": limits.cpu_limit(),
            "memory_bytes": psutil.virtual_memory().total,
            "platform": platform.platform(),
        }


def wants_gpu(settings: Settings, observation_spec: Any) -> bool:
    """Call it under the run's bindings. A user's own network may be of any size."""
    if settings.device != "auto" or settings.num_devices > 1:
        return settings.device != "cpu"
    bound = list(gin_internals.BOUND.values())
    if any(each.get(name) is not None for each in bound for name in ("network", "encoder_fn")):
        return True
    given = (each.get("hidden_sizes") for each in bound)
    sizes = [size for each in given if isinstance(each, list | tuple) for size in each]
    widths = [size for size in sizes if isinstance(size, int)]  # the network refuses any other
    return placement.gains_from_accelerator(observation_spec, widths or _USUAL_WIDTHS)


def set_threads(settings: Settings, cluster: Cluster | None) -> None:
    if not compat.is_initialized():
        threads = settings.num_threads or limits.cpu_limit()
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        # Each op already uses every core, so more ops side by side would only fight for them.
        side_by_side = settings.num_devices + (cluster is not None)
        tf.config.threading.set_inter_op_parallelism_threads(side_by_side)


def choose_hardware(
    settings: Settings, cluster: Cluster | None, hides_gpus: bool = False
) -> Hardware:
    """With `hides_gpus`, the run takes the CPU, and TensorFlow neither tests nor starts any GPU."""
    free_bytes = None
    set_threads(settings, cluster)
    if not compat.is_initialized():
        free_bytes = _choose_devices(settings.num_devices, hides_gpus)
    threads = tf.config.threading.get_intra_op_parallelism_threads() or limits.cpu_limit()
    if settings.num_threads not in (None, threads):
        why = f"TensorFlow already runs {threads} threads, which only a new process can change"
        unused.declare(why, "train_eval.num_threads")
    strategy = cluster.join() if cluster else None
    gpus = [] if hides_gpus or settings.device == "cpu" else tf.config.get_visible_devices("GPU")
    if settings.device == "gpu" and not gpus:
        message = f"There is no usable GPU for --device=gpu. {devices.GPU_FIX}"
        raise errors.ConfigError(message, "train_eval.device")
    local = tf.config.list_logical_devices("GPU" if gpus else "CPU")
    if len(local) < settings.num_devices:
        wanted = f"at most {len(local)}, the number of usable devices"
        raise errors.refuse("train_eval.num_devices", settings.num_devices, wanted)
    if strategy is None and settings.num_devices > 1:
        strategy = tf.distribute.MirroredStrategy(local[: settings.num_devices])
    details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {"device_name": "CPU"}
    strategy, name = strategy or tf.distribute.get_strategy(), details.get("device_name", "GPU")
    return Hardware(strategy, threads, name, free_bytes if gpus else None, uses_tf32(details))


def uses_tf32(details: Mapping[str, Any]) -> bool:
    is_capable = (details.get("compute_capability") or (0, 0)) >= (8, 0)
    return is_capable and tf.config.experimental.tensor_float_32_execution_enabled()


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "tfa-ext": tfa_ext.__version__}
    first = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return found | {name: each.version for name, each in first.items() if each}


def _choose_devices(count: int, hides: bool) -> int | None:
    """Leaves `count` working GPUs visible, or else splits the CPU. Returns free GPU memory."""
    probe = devices.Probe() if hides else devices.probe_gpus(_PROBE_SECS)
    for problem in probe.problems:
        fallback = "It is left out." if probe.usable else "Training falls back to the CPU."
        console.warn(f"Warning: {problem} {fallback} {probe.fix}")
    chosen = probe.usable[:count]
    if probe.problems and not chosen:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # even listing devices can hang on a bad driver
    gpus = [tf.config.list_physical_devices("GPU")[device.number] for device in chosen]
    tf.config.set_visible_devices(gpus, "GPU")
    if gpus:  # tuning Triton's products takes longer than they save. The user's own flags win.
        os.environ["XLA_FLAGS"] = f"--xla_gpu_enable_triton_gemm=false {os.getenv('XLA_FLAGS', '')}"
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)
    if not gpus and count > 1:
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * count
        )
    return min((device.free_bytes for device in chosen if device.free_bytes), default=None)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()
