"""The pictures of the rows that `syncline sample` writes, as paths that can be read from its folder."""

from collections.abc import Mapping

from syncline.data.forms.columns import Renamer
from syncline.data.stored_pictures import Stored
from syncline.data.table import Row
from syncline.pictures import Picture, file_kind, map_leaves
from syncline.report.folder import RunFolder

_FOLDER = "pictures"


class SamplePictures:
    """A file of the data's stays where it is. Any other picture becomes a file in the folder, named by its digest.

    `columns` is data.columns.
    """

    def __init__(self, folder: RunFolder, columns: Mapping[str, str]) -> None:
        self._folder, self._columns, self._rename = folder, columns, Renamer(columns)

    def in_written(self, written: Row, standard: Row) -> Row:
        """The source's row, in which each column that has pictures is as the standard row has it."""
        sources = self._rename({name: name for name in written})
        for name, value in standard.items():
            path = [sources[name]] if name in sources else self._columns.get(name, "").split(".")
            if _stored_in(value) and path[0] in written:
                written = _replaced(written, path, map_leaves(value, Stored, self._path))
        return written

    def in_answer(self, answer: Row, standard: Row) -> Row:
        """For a row that was made of a completion."""
        own = {each.digest: each for each in _stored_in(standard)}
        return map_leaves(answer, Picture, lambda each: self._path(own.get(each.digest, each)))

    def _path(self, picture: Stored | Picture) -> str:
        source = picture.source if isinstance(picture, Stored) else picture.data
        if not isinstance(source, bytes):
            return str(source.absolute())
        name = f"{_FOLDER}/{picture.digest}.{file_kind(source)}"
        if not (self._folder.path / name).exists():
            with self._folder.writing(_FOLDER):
                (self._folder.path / _FOLDER).mkdir(exist_ok=True)
            self._folder.write(name, [source])
        return name


def _stored_in(value: object) -> list[Stored]:
    found: list[Stored] = []
    map_leaves(value, Stored, found.append)
    return found


def _replaced(row: Row, path: list[str], value: object) -> Row:
    return row | {path[0]: _replaced(row[path[0]], path[1:], value) if path[1:] else value}
