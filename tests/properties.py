"""What property tests share. They try the same inputs on every run; EXAMPLES=5000 tries more."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st


def seeded(examples):
    return settings(
        max_examples=int(os.environ.get("EXAMPLES", examples)),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def nested(leaves, keys):
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=5,
    )


@st.composite
def damaged(draw, clean, noise):
    """`clean` with a few short stretches replaced by pieces of `noise`."""
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.sampled_from(range(len(clean))))
        clean = clean[:at] + draw(st.sampled_from([b"", *noise])) + clean[at + draw(st.integers(0, 2)) :]
    return clean
