"""A picture as a row holds it: a path or bytes, with a hash and a header that is checked. A draw decodes it."""

import base64
import io
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote

from xxhash import xxh3_128_hexdigest

from syncline.data.table import Row, RowError, excerpt
from syncline.pictures import MAX_BYTES, TOO_LARGE, Picture, PictureError, as_file, map_leaves, opened

# With no "data:" before it: how PNG, JPEG, WebP and GIF begin, or else longer than any path.
BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|UklGR|R0lGOD)[\w+/=\s]{20}|[\w+/]{999}")
_URL = re.compile(r"[a-z][a-z0-9+]+://", re.I)
_KEPT_FILES = 4096  # many rows may ask about one picture


class Stored:
    """Two are equal if their bytes are. It is no dataclass, whose path would count in its row's digest."""

    def __init__(self, name: str, source: Path | bytes, digest: str, size: tuple[int, int]) -> None:
        self.name, self.source, self.digest, self.size = name, source, digest, size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stored) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def outline(self) -> Picture:
        """Enough to count its tokens, but for any rotation."""
        return Picture(b"", self.digest, self.size)

    def load(self) -> Picture:
        try:
            picture = Picture.of(self.source if isinstance(self.source, bytes) else _read(self.source))
        except PictureError as error:
            raise RowError(f"{self.name} {error}") from None
        if picture.digest != self.digest:
            raise RowError(f"{self.name} has changed since the run started. Put it back, or run again.")
        return picture


def with_loaded(row: Row, load: Callable[[Stored], Picture]) -> Row:
    return map_leaves(row, Stored, cache(load))


class PictureReader:
    """Reads the pictures of one source's rows."""

    def __init__(self, reads_columns: bool = True) -> None:
        self.reads_columns = reads_columns
        self.folder: Path | None = None  # where a relative path starts; None: the current one
        self.has_read = False
        # The columns in which a row has had a picture, and those in which one has had something else.
        self.columns, self.other_columns = set[str](), set[str]()
        self._file = lru_cache(_KEPT_FILES)(lambda path: _measured(_read(path)))
        self._names = lru_cache(_KEPT_FILES)(_names_in)

    def read(self, value: Any, name: str) -> Stored:
        """`name` says where in the row it is. Raises RowError."""
        try:
            source = self._source(value)
            if isinstance(source, Path):
                name = f"the picture {source}"
            stored = Stored(
                name, source, *(self._file(source) if isinstance(source, Path) else _measured(source))
            )
        except PictureError as error:
            raise RowError(f"{name} {error}") from None
        self.has_read = True
        return stored

    def finds(self, text: str) -> bool:
        """Whether it is the path of a picture, which needn't have a suffix."""
        with suppress(PictureError):
            if os.path.isfile(path := self._path(text)):
                with opened(path):
                    return True
        return False

    def _source(self, value: Any) -> Path | bytes:
        if isinstance(value, Mapping):  # as `datasets` stores one, or OpenAI's `image_url`
            keys = ("bytes", "path", "image", "url", "image_url")
            if found := [value[key] for key in keys if value.get(key) not in (None, "", b"")]:
                return self._source(found[0])
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if isinstance(value, Picture) or hasattr(value, "getbands"):
            return value.data if isinstance(value, Picture) else as_file(value)
        if not isinstance(value, str | os.PathLike):
            raise PictureError(
                f"is {excerpt(value)}. Give a path, a file's bytes, a data: URL or a PIL image."
            )
        text = os.fspath(value).strip()
        if text[:5].lower() == "data:" or BASE64.match(text):
            try:
                return base64.b64decode(unquote(text.rpartition(",")[2]) + "==", altchars="-_")
            except ValueError:
                raise PictureError("is not valid base64. Encode the file again.") from None
        if text.lower().startswith("file://"):
            return self._path(unquote("/" + text[7:].partition("/")[2]))
        if _URL.match(text):
            raise PictureError(
                f"is the URL {excerpt(text)}, and none is fetched. Download the picture, and give its path."
            )
        return self._path(text)

    def _path(self, text: str) -> Path:
        folder = self.folder or Path.cwd()
        path = folder / (os.path.expanduser(text) if text.startswith("~/") else text)
        if os.path.exists(path):
            return path
        for part in Path(text.replace("\\", "/")).parts:  # Windows writes backslashes
            if not os.path.exists(folder / part):
                if len(alike := self._names(folder).get(_folded(part), [])) != 1:
                    return path
                part = alike[0]
            folder /= part
        return folder


def _folded(name: str) -> str:
    """Windows and macOS ignore case, and macOS may store an accent apart from its letter."""
    return normalize("NFD", name).casefold()


def _names_in(folder: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    with suppress(OSError):
        for name in os.listdir(folder):
            names.setdefault(_folded(name), []).append(name)
    return names


def _read(path: Path) -> bytes:
    if not os.path.isfile(path):
        raise PictureError("is no file. Mend the path: a relative one starts at the data file's folder.")
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise PictureError(TOO_LARGE)
            return file.read()
    except OSError as error:
        raise PictureError(f"can't be read ({error.strerror}).") from None


def _measured(data: bytes) -> tuple[str, tuple[int, int]]:
    """Its digest, and the size in its header."""
    if len(data) > MAX_BYTES:
        raise PictureError(TOO_LARGE)
    with opened(io.BytesIO(data)) as image:
        return xxh3_128_hexdigest(data), image.size
