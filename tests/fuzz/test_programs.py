"""A quick, seeded part of the random programs, and proof that the search finds and shrinks a fault."""

import dataclasses
from collections import Counter

import pytest

from compilebackend.passes.ir import values
from tests.fuzz import chains
from tests.fuzz.generate import generate
from tests.fuzz.planting import planted
from tests.fuzz.trial import first_difference, report

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # about statements that were only tried


def agreeing(programs, device):
    tally = Counter()
    for program in programs:
        if found := first_difference(program, device, tally):
            pytest.fail(report(program, device, found), pytrace=False)
    return tally


def test_programs_agree_on_the_cpu():
    tally = agreeing(map(generate, range(80)), "cpu")
    assert tally["generated code"] >= 75
    assert all(
        tally[path] for path in ("gradients", "split reductions", "reused operands", "scatters", "threads")
    )


def test_programs_agree_on_the_gpu(cuda):
    assert agreeing(map(generate, range(8)), cuda)["packed launches"]


def test_programs_with_symbolic_sizes_agree():
    assert agreeing((generate(seed, dynamic=1) for seed in range(3)), "cpu")["symbolic sizes"]


def test_chains_of_products_agree():
    tally = agreeing(map(chains.generate, range(12)), "cpu")
    assert tally["products in blocks"] >= 6 and tally["skipped columns"] and tally["gradients"]


def test_a_seed_always_gives_the_same_program():
    assert generate(5).script("cpu") == generate(5).script("cpu") != generate(6).script("cpu")


def test_a_planted_fault_is_found_and_shrunk_to_a_script_that_shows_it():
    programs = (dataclasses.replace(generate(seed), chunk=None) for seed in range(1000))
    candidates = (each for each in programs if each.direct and ".sin()" in each.source())
    with planted("sin", lambda value: values.where(value > 0.9, 0.9, value)):
        program, found = next(
            (each, found) for each in candidates if (found := first_difference(each, "cpu"))
        )
        script = report(program, "cpu", found)
        with pytest.raises(AssertionError, match="differ"):
            exec(script, {})
    statements = script.partition("def program")[2].partition("return")[0].splitlines()[1:-1]
    assert len(statements) <= 2 < len(program.statements)
