"""A data file as a stream of text, with \\n line ends and no byte-order mark, so that lines keep their numbers."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterator
from typing import IO

from syncline.config.text import require_text
from syncline.data.table import MAX_ROW_BYTES, TOO_BIG
from syncline.errors import InputError

BLOCK = 2**16
# Around what was pasted from a README or a chat.
_OPENING_FENCE, _CLOSING_FENCE = re.compile(r"\A```\w* *(?=\n)"), re.compile(r"^```\s*\Z", re.MULTILINE)


class TextFile:
    """A decoded file that can be read from its start again and again. `named` is data.encoding."""

    def __init__(self, file: IO[bytes], name: str, named: str | None) -> None:
        self.name, self._file, self._named = name, file, named
        require_text(start := next(self._bytes(), b""), name)
        unicode = json.detect_encoding(start)
        self.encoding = named or unicode
        if self.encoding == "utf-8" and b"\0" in start.partition(b"\n")[0]:
            raise InputError(
                f"{name}, line 1: has zero bytes. If it is UTF-16 or UTF-32 with no byte-order mark, name that, "
                "as in data.encoding=utf-16-le."
            )
        # A code page is for the files that aren't Unicode. It takes almost any bytes, and would garble the others.
        if not codecs.lookup(self.encoding).name.startswith("utf") and self._is_in(unicode):
            self.encoding = unicode

    def blocks(self, longest_line: int) -> Iterator[str]:
        """Each ends with a line's end, unless that line is longer than `longest_line`."""
        try:
            with io.TextIOWrapper(self._from_start(), self.encoding) as text:
                block = text.read(BLOCK) + text.readline(longest_line)
                block, fences = _OPENING_FENCE.subn("", block.removeprefix("\ufeff"))
                while following := text.read(BLOCK) + text.readline(longest_line):
                    # A mark at a line's start is left by joining files end to end.
                    yield block.replace("\n\ufeff", "\n")
                    block = following.removeprefix("\ufeff") if block.endswith("\n") else following
                yield (_CLOSING_FENCE.sub("", block) if fences else block).replace("\n\ufeff", "\n")
        except UnicodeError:
            raise self._undecodable() from None

    def lines(self) -> Iterator[str]:
        """Without their ends."""
        count = 0
        for block in self.blocks(MAX_ROW_BYTES + 1):
            lines = block.removesuffix("\n").split("\n")
            count += len(lines)
            if len(lines[-1]) > MAX_ROW_BYTES:
                yield from lines[:-1]
                raise InputError(f"{self.name}, line {count}: {TOO_BIG}")
            yield from lines

    def _is_in(self, unicode: str) -> bool:
        """Bytes of 7 bits pass for UTF-8, but may be ISO-2022."""
        says_nothing = unicode == "utf-8" and all(map(bytes.isascii, self._bytes()))
        return not says_nothing and self._bad_line(unicode) is None

    def _from_start(self) -> io.BufferedReader:
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        return open(self._file.fileno(), "rb", closefd=False)

    def _bytes(self) -> Iterator[bytes]:
        with self._from_start() as file:
            while block := file.read(BLOCK):
                yield block

    def _bad_line(self, encoding: str) -> int | None:
        """The first that doesn't decode."""
        decoder, line = codecs.getincrementaldecoder(encoding)(), 1
        try:
            for block in self._bytes():
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].decode(encoding, "replace").count("\n")
        except UnicodeError:  # "utf-16" was named, and the file has no mark
            return line
        return None

    def _undecodable(self) -> InputError:
        fix = "Save the file as UTF-8."
        if self._named:
            fix = "Name the file's own encoding in data.encoding, or save it as UTF-8."
        elif self.encoding == "utf-8":
            fix = (
                "Save the file as UTF-8, or name its code page, which its bytes can't tell: such as "
                "data.encoding=cp1252 (Western), cp1254 (Turkish), cp1251 (Cyrillic) or gb18030 (Chinese)."
            )
        return InputError(
            f"{self.name}, line {self._bad_line(self.encoding)}: not valid {self.encoding.upper()} text. {fix}"
        )
