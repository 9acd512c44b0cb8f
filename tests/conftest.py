import gin
import pytest

import tfa_ext  # noqa: F401  (selects Keras 2 before any test imports TensorFlow)


@pytest.fixture(autouse=True)
def _clean_gin():
    yield
    gin.clear_config()
