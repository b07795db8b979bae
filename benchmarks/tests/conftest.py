"""The fixtures of `tests`, whose simulated device has to be in place before torch is imported."""

from tests.conftest import cuda, fresh_compiler, simulator  # noqa: F401

# isort: split
from tests.bench.conftest import brief_measurements  # noqa: F401
