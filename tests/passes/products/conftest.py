import dataclasses

import pytest

from compilebackend import devices
from compilebackend.passes.products import loops


@pytest.fixture(autouse=True)
def small_products_are_wide(monkeypatch):
    usual = devices.target
    small = lambda device: dataclasses.replace(
        usual(device), wide_bytes=1 << 14, block_bytes=1 << 14, loop_bytes=0, inlines_matmul=lambda *_: False
    )
    monkeypatch.setattr(devices, "target", small)
    monkeypatch.setattr(loops, "MIN_LENGTH", 32)
