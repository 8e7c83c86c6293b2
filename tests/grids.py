"""Run a seeded sample of a large grid of test cases, and mark the rest as exhaustive."""

import random

import pytest


def sampled(cases, count):
    """Return parameters for all `cases`, of which a seeded sample of `count` runs by default.

    A case that is a tuple gives one value to each parameter of the test.
    """
    cases = [case if isinstance(case, tuple) else (case,) for case in cases]
    chosen = random.Random(0).sample(range(len(cases)), count)
    return [
        pytest.param(*case) if number in chosen else exhaustive(*case)
        for number, case in enumerate(cases)
    ]


def seeds(total, *, default):
    """Return `total` seeds as parameters, of which the first `default` run by default."""
    return [seed if seed < default else exhaustive(seed) for seed in range(total)]


def exhaustive(*values):
    """Return one case of a parametrised test that does not run by default."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)
