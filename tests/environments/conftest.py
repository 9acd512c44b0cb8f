import gin
import pytest

from tfa_ext.environments import loading, notices


@pytest.fixture(autouse=True)
def fresh_gin_and_notices():
    gin.clear_config()
    notices.notify.cache_clear()
    yield
    gin.clear_config()


@pytest.fixture
def load():
    """`load_environment`, closing whatever it loaded when the test ends."""
    loaded = []

    def load_and_remember(*args, **kwargs):
        loaded.append(loading.load_environment(*args, **kwargs))
        return loaded[-1]

    yield load_and_remember
    for env in loaded:
        env.close()
