"""Large test matrices: `make test` takes a spread of their cases, and `make test-all` every one."""

from itertools import combinations, product

import pytest


def case(*values, always):
    return pytest.param(*values, marks=() if always else pytest.mark.exhaustive)


def all_pairs(*factors):
    """Every combination. Those that `make test` takes are few, yet any two factors' values meet in one of them."""
    pairs = {values: set(combinations(enumerate(values), 2)) for values in product(*factors)}
    unmet, taken = set().union(*pairs.values()), []
    while unmet:
        taken.append(max(pairs, key=lambda values: len(pairs[values] & unmet)))
        unmet -= pairs[taken[-1]]
    return [case(*values, always=values in taken) for values in pairs]
