import pytest
import torch

from tests.cache.conftest import cache_on  # noqa: F401


@pytest.fixture(autouse=True)
def aot_compile_on():
    with torch._dynamo.config.patch(enable_aot_compile=True):
        yield
