"""How much of each row's last group was right, and which rows data.pass_rate passes over for that."""

import io
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np

from syncline.config.inputs import PassRateConfig
from syncline.data.forms.cells import is_missing
from syncline.data.rows import Rows
from syncline.data.table import RowError, excerpt
from syncline.errors import InputError

NAME = "pass_rates.npy"  # in a checkpoint's folder
# A row that is out of range sits out 4 to 7 epochs, by its index, so that such rows don't all come back at once.
_LEAST_REST, _SPREAD = 4, 4
_STORED = np.dtype([("row", "<i8"), ("pass_rate", "<f8"), ("retry_epoch", "<i8")])


class PassRates:
    def __init__(self, size: int, wanted: PassRateConfig | None = None) -> None:
        self.wanted = wanted
        self._rates = np.zeros(size)
        self._retry_epochs = np.zeros(size, np.int64)  # 0 for a row with no rate
        self._marked: dict[int, tuple[float, int]] = {}  # of the rows that have changed since `mark`
        self._given = np.full(size if wanted else 0, np.nan)  # by the rows' own column

    def is_out_of_range(self, row: int) -> bool:
        if self.wanted is None or not self._retry_epochs[row]:
            return False
        return not self.wanted.min <= self._rates[row] <= self.wanted.max

    def rests(self, row: int, epoch: int) -> bool:
        """Whether it is passed over in that epoch of its source."""
        return self.is_out_of_range(row) and bool(epoch < self._retry_epochs[row])

    @property
    def last_retry_epoch(self) -> int:
        return int(self._retry_epochs.max()) if self.wanted else 0

    def note(self, row: int, rate: float | None, epoch: int) -> None:
        self._marked.setdefault(row, (self._rates[row], self._retry_epochs[row]))
        self._set(row, rate, epoch)

    def forget(self, rows: range) -> None:
        """All but the column's rates, which a resume would bring back."""
        for row in filter(rows.__contains__, np.flatnonzero(self._retry_epochs).tolist()):
            is_given = self.wanted and not np.isnan(self._given[row])
            self.note(row, self._given[row] if is_given else None, -1)

    def mark(self) -> None:
        self._marked = {}

    def dump(self) -> dict[str, bytes]:
        """The rates as of the last `mark`, since a batch that is half done is drawn again after a resume."""
        rates, retry_epochs = self._rates.copy(), self._retry_epochs.copy()
        for row, marked in self._marked.items():
            rates[row], retry_epochs[row] = marked
        rows, file = np.flatnonzero(retry_epochs), io.BytesIO()
        np.save(file, np.rec.fromarrays([rows, rates[rows], retry_epochs[rows]], dtype=_STORED))
        return {NAME: file.getvalue()} if len(rows) else {}

    def read_checkpoint(self, folder: Path, mended_rows: Collection[int] = ()) -> None:
        if not (folder / NAME).exists():
            return
        try:
            stored = np.load(folder / NAME)
            stored = stored[~np.isin(stored["row"], list(mended_rows))]
            self._rates[stored["row"]] = stored["pass_rate"]
            self._retry_epochs[stored["row"]] = stored["retry_epoch"]
        except (ValueError, LookupError, EOFError) as error:
            raise InputError(f"{folder / NAME}: not the pass rates of these rows ({error!r}).") from error

    def read_column(self, rows: Rows, start: int) -> None:
        """Takes the rows' own `pass_rate`, as if they had been seen just before the first epoch. `start` is the
        index of their first among those of all sources."""
        if self.wanted is None or "pass_rate" not in rows.column_names:
            return
        for index, row in enumerate(rows):
            try:
                rate = _as_rate(row.get("pass_rate"))
            except RowError as error:
                raise rows.fault(index, error) from None
            self._given[start + index] = np.nan if rate is None else rate
            self._set(start + index, rate, -1)

    def require_some_in_range(self, rows: range, key: str) -> None:
        if self.wanted and all(map(self.is_out_of_range, rows)):
            raise InputError(
                f"data.pass_rate is from {self.wanted.min:g} to {self.wanted.max:g}, and no row of {key} has a "
                '"pass_rate" in that range. Widen it, or use other rows.'
            )

    def _set(self, row: int, rate: float | None, epoch: int) -> None:
        self._rates[row] = rate or 0.0
        self._retry_epochs[row] = 0 if rate is None else epoch + 1 + _LEAST_REST + row % _SPREAD


def _as_rate(value: object) -> float | None:
    """In a CSV file it is text."""
    if is_missing(value):
        return None
    with suppress(ValueError):
        if 0 <= (rate := float(str(value))) <= 1:
            return rate
    raise RowError(
        f'"pass_rate" is {excerpt(value)}. Make it a number from 0 to 1, or give the column another name: '
        "data.columns.row_pass_rate=pass_rate."
    )
