import gc

import gin
import pytest

import tfa_ext  # noqa: F401  (selects Keras 2 before any test imports TensorFlow)


@pytest.fixture(autouse=True)
def _clean_gin():
    yield
    gin.clear_config()


@pytest.fixture(autouse=True, scope="module")
def _skip_old_objects():
    """Or each collection would walk the millions that TensorFlow and earlier tests have left."""
    gc.collect()
    gc.freeze()
