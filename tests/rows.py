"""For tests of data that has one source."""

from types import SimpleNamespace

from syncline.data.mixture import Mixture
from syncline.data.table import DataSource
from syncline.run.sources import read_sources


class _Items(list):
    rows = SimpleNamespace(key="dataset", source=DataSource("dataset", "dataset"))


class Alone(Mixture):
    """Any items, as they are, for a stream to draw."""

    def __init__(self, items):
        super().__init__([_Items(items)])

    def __getitem__(self, index):
        return self.parts[0][index]


def read_rows(*arguments, **options):
    (rows,) = read_sources(*arguments, **options)
    return rows
