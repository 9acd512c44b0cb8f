"""Lets `import gin.tf` work. It needs `tf.estimator`, which TensorFlow has dropped."""

import importlib.machinery
import sys
import types
from collections.abc import Sequence
from typing import Any

CONFIGURABLES = "gin.tf.external_configurables"  # the module that defines gin's `tf.` names


class _Importer(importlib.machinery.SourceFileLoader):
    """TensorFlow has an `estimator` only while that one module of gin's runs."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name != "gin.tf.utils" or hasattr(sys.modules["tensorflow"], "estimator"):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: types.ModuleType) -> None:
        tf: Any = sys.modules["tensorflow"]  # gin.tf has imported it
        tf.estimator = types.SimpleNamespace(SessionRunHook=tf.compat.v1.train.SessionRunHook)
        try:
            super().exec_module(module)
        finally:
            del tf.estimator


def allow_import() -> None:
    sys.meta_path.insert(0, _Importer)
