"""Text files as people save them: whatever the encoding and line ends, the reader gets plain UTF-8."""

import codecs
import logging
import re
from pathlib import Path

from syncline.errors import InputError

logger = logging.getLogger(__name__)

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# What a file may be in spite of its name, by its first bytes.
_IMPOSTORS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook, not text. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Office file, not text. Save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip, not text. Unpack it",
    b"PAR1\x15": "Parquet, not text. End its name in .parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
}
_FENCE = re.compile(rb"\A```\w* *(\n.*\n)```\s*\Z", re.DOTALL)


def read_utf8(path: Path, name: str) -> bytes:
    """The file in UTF-8 with no byte-order mark and \\n line ends. Lines keep their numbers."""
    return as_utf8(read_bytes(path, name), name)


def read_bytes(path: Path, name: str, most: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise InputError(f"{name}: can't be read ({error.strerror}). Check the path: {path}") from None


def as_utf8(data: bytes, name: str) -> bytes:
    for start, kind in _IMPOSTORS.items():
        if data.startswith(start):
            raise InputError(f"{name}: this is {kind}.")
    encoding = _declared_encoding(data)
    if encoding != "utf-8" or not data.isascii():
        data = _decode(data, encoding, name).encode()
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    data = data.replace(b"\n" + codecs.BOM_UTF8, b"\n")  # left by joining files end to end
    fenced = _FENCE.match(data)  # pasted from a README or a chat
    return fenced[1] if fenced else data


def _declared_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Configs and tables start with an ASCII character, which UTF-16 pads with a zero byte.
    if data[:2].count(0) == 1:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"


def _decode(data: bytes, encoding: str, name: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
    if encoding == "utf-8" and _could_be_windows_1252(data):
        logger.warning("%s, line %d: not UTF-8, so the file is read as Windows-1252.", name, line)
        return data.decode("cp1252")
    raise InputError(f"{name}, line {line}: not valid {encoding.upper()} text. Save the file as UTF-8.")


def _could_be_windows_1252(data: bytes) -> bool:
    """Almost any bytes decode as Windows-1252, so rule out damaged UTF-8 and other scripts first."""
    undefined_or_other_script = re.search(rb"[\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{4}", data)
    return not undefined_or_other_script and data.decode("utf-8", "ignore").isascii()
