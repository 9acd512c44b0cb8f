"""The package. Tool settings are in pyproject.toml."""

import os
import re
import sys
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
PRESETS = {f"tfa_ext.presets.{p.name}": f"gin/{p.name}" for p in sorted(HERE.glob("gin/*"))}
REPORT = ["imageio-ffmpeg>=0.5", "jinja2>=3.1", "matplotlib>=3.8"]
ENVPOOL = ['envpool>=1.2.5,<1.3; python_version >= "3.11"']
NUMBA_CUDA = 'numba-cuda[cu12]>=0.30,<0.31; sys_platform == "linux"'
# 5.1 fails with SQLAlchemy 2.0.24, the last that pip can install beside the pins of TF-Agents.
SWEEP = ["optuna>=5,<5.1"]
TOOLS = [
    "hypothesis",
    "imageio",
    "mujoco",
    "ipykernel",
    "minigrid",
    "mlflow-skinny>=3",
    "mypy",
    "nbclient",
    "onnxruntime",
    "pytest",
    "pytest-xdist",
    "ruff",
    "tf2onnx",
]

# pip sets this variable for the builds that it starts; uv does not.
if sys.version_info >= (3, 12) and "PIP_BUILD_TRACKER" in os.environ:
    sys.exit(
        "\npip cannot install tfa_ext on Python 3.12 or later: TF-Agents pins pygame 2.1.3, which "
        "has no wheel there.\nIn a checkout, with your environment active, run this instead:\n\n"
        "    pip install uv\n    uv pip install --override overrides.txt .\n"
    )

setup(
    name="tfa-ext",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "tfa_ext/__init__.py").read_text())[0],
    description="RND-PPO, ACKTR (K-FAC), DQN and EfficientZero for TF-Agents",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.10,<3.14",
    packages=[*find_packages(include=["tfa_ext*"]), *PRESETS],
    package_dir=PRESETS,
    package_data={"": ["*.gin", "*.jinja", "py.typed"]},
    install_requires=[
        "absl-py>=2,<3",
        "ale-py>=0.12.1,<0.13",
        # It has no wheel for Linux on ARM, where only LunarLander and its kin are lost.
        'box2d>=2.3.10,<2.4; sys_platform != "linux" or platform_machine != "aarch64"',
        "cloudpickle>=2",
        "filelock>=3.32",
        "gin-config==0.5.0",  # tfa_ext.configuration.gin_internals reads its internals
        "gymnasium>=1.3,<1.5",
        "ml-dtypes!=0.7.0",  # TensorFlow imports it, and that release takes a second to load
        "numba>=0.68,<0.69",  # the Atari console emits LLVM code through its extension API
        "numpy>=2,<2.4",  # 2.4 breaks TF-Agents' CategoricalProjectionNetwork
        "opencv-python-headless>=4.10,<6",
        "packaging>=23",
        "psutil>=5.9",
        "setuptools>=68",  # provides distutils, which TF-Agents imports, on Python 3.12 and later
        "tensorboard>=2.22,<2.23",
        "tensorflow>=2.22,<2.23",
        "tf-agents==0.19.0",  # its last release
        "tf-keras>=2.22,<2.23",
        "tqdm>=4.66",
        "wrapt>=2.2",  # with 1.17 or 2.1, tracing fails on the dicts that TensorFlow tracks
    ],
    extras_require={
        "cuda": ['tensorflow[and-cuda]>=2.22,<2.23; sys_platform == "linux"', NUMBA_CUDA],
        "envpool": ENVPOOL,
        "report": REPORT,
        "sweep": SWEEP,
        "test": [*REPORT, *SWEEP, *ENVPOOL, NUMBA_CUDA, *TOOLS],
    },
    entry_points={"console_scripts": ["tfa-ext = tfa_ext.cli:main"]},
)
