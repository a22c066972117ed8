"""For tests of data that has one source."""

from syncline.run.sources import read_sources


def read_rows(*arguments, **options):
    (rows,) = read_sources(*arguments, **options)
    return rows
