"""Bessel's and Airy's functions, and sums of powers, across their ranges and at their poles."""

import pytest
import torch
from torch import special

from tests.passes.lowering.tables import awkward, check_gradients, check_table, named

BESSEL = named(
    special,
    """bessel_j0 bessel_j1 bessel_y0 bessel_y1 modified_bessel_k0 modified_bessel_k1 airy_ai
    scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0""",
)
POLYGAMMA = {order: lambda x, order=order: torch.polygamma(order, x) for order in (2, 3, 6)}


def spread(device="cpu", dtype=torch.float32):
    far = torch.logspace(-30, 1.5, 100)
    return torch.cat([torch.linspace(-12, 12, 481), far, -far, awkward(torch.float32, "cpu")]).to(
        device, dtype
    )


def test_bessel_and_airy(device):
    check_table(BESSEL, spread(device), rtol=1e-5, atol=2e-6)


def test_decaying_functions_keep_their_digits():
    table = {name: each for name, each in BESSEL.items() if "k" in name}
    check_table(table, torch.logspace(-30, 1.9, 400), rtol=2e-6, atol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-6), (torch.float64, 1e-12)], ids=str)
def test_polygamma(dtype, tolerance):
    check_table(POLYGAMMA, spread(dtype=dtype), rtol=tolerance, atol=max(tolerance, 1e-10))


def test_polygamma_and_its_gradient(device):
    check_gradients(POLYGAMMA, torch.linspace(-2.8, 30.2, 34, device=device), rtol=2e-5, atol=0)


def test_zeta():
    powers = torch.tensor([-1, 0.5, 1, 1.001, 1.5, 2, 3, 7, 12.5, 40, 1e6, torch.nan])
    check_table({"zeta": special.zeta}, powers[:, None], spread()[-216:], rtol=2e-6, atol=1e-30)
