"""Large test matrices: `make test` takes a spread of their cases, and `make test-all` every one."""

import pytest


def case(*values, always):
    return pytest.param(*values, marks=() if always else pytest.mark.exhaustive)
