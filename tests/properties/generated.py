"""What the property tests draw from. They draw the same on every run."""

from itertools import pairwise

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from stepscope.store.intervals import Intervals

repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=100)

# Few distinct times, so that ties, empty spans and partial overlaps are the usual case.
span = st.tuples(st.integers(0, 20), st.integers(0, 12)).map(lambda pair: (pair[0], sum(pair)))
spans = st.lists(span, min_size=1, max_size=25)
disjoint = st.lists(st.integers(0, 32), max_size=12).map(lambda times: list(pairwise(sorted(times)))[::2])


def as_intervals(pairs):
    return Intervals(*np.array(pairs, np.int64).reshape(-1, 2).T)
