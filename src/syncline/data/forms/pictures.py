"""The columns and the messages' parts that hold a row's pictures."""

import ast
import re
from contextlib import suppress
from typing import Any

from syncline.data.forms.cells import is_missing, maybe_json
from syncline.data.forms.columns import TEXT_COLUMNS
from syncline.data.stored_pictures import BASE64, PictureReader, Stored
from syncline.data.table import Row, RowError, excerpt, quoted
from syncline.pictures import Picture

PICTURE_COLUMNS = ("images", "image", "image_url")
MEDIA_COLUMNS = (*PICTURE_COLUMNS, "video", "videos", "audio", "audios")
_MEDIA_FILE = re.compile(
    r"^(data:|(https?|file)://)|^\S{999}"
    r"|\.(png|jpe?g|jfif|gif|webp|bmp|tiff?|heic|avif|svg|wav|mp3|flac|ogg|m4a|mp4|avi|mov|mkv|webm)$",
    re.I,
)


def read_columns(row: Row, reader: PictureReader) -> bool:
    """Puts `Stored` pictures in their columns, and says whether there are any. Refuses video and audio."""
    found: dict[str, list[Stored]] = {}
    for column in MEDIA_COLUMNS:
        # Beside a picture, its URL only says where it came from.
        if column not in row or (found and column == "image_url"):
            continue
        if _is_empty(value := _from_cell(row[column])):
            continue
        if not _is_media(value, reader):
            reader.other_columns.add(column)
            continue
        if column not in PICTURE_COLUMNS:
            raise RowError(f'the row has "{column}", but video and audio are not supported. {_hide(column)}')
        reader.columns.add(column)
        is_list = isinstance(value, list | tuple)
        try:
            found[column] = [
                reader.read(each, f'picture {number} of "{column}"' if is_list else f'"{column}"')
                for number, each in enumerate(value if is_list else [value], 1)
                if not _is_empty(each)
            ]
        except RowError as error:
            raise (error if reader.has_read else RowError(f"{error} {_hide(column)}")) from None
        _replace(row, column, found[column] if is_list else found[column][0])
    if len({*map(tuple, found.values())}) > 1:
        raise RowError(f'the row has {quoted(found)}, which differ. Put all its pictures in "images".')
    return bool(found)


def _hide(column: str) -> str:
    return f"If the model needn't see it, give the column another name: data.columns.row_{column}={column}."


def check_column(row: Row, column: str) -> None:
    """For a column that has pictures in other rows, where anything else is more likely a bad path than meant."""
    if not _is_empty(value := _from_cell(row.get(column))) and not stored_in(value):
        raise RowError(
            f'"{column}" is {excerpt(value)}, which is no picture, as it is in other rows. Mend it, or leave it empty.'
        )


def stored_in(value: Any) -> list[Any]:
    """A column's pictures, once they are read."""
    found = value if isinstance(value, list) else [value]
    return found if found and isinstance(found[0], Stored | Picture) else []


def _from_cell(value: Any) -> Any:
    if getattr(value, "dtype", None) == "object":  # pandas holds lists as arrays
        return value.tolist()
    if not isinstance(value, str):
        return value
    if isinstance(value := maybe_json(value), str) and value.lstrip().startswith(("['", "[{'", "{'")):
        with suppress(ValueError, TypeError, SyntaxError, MemoryError):
            return ast.literal_eval(value.strip())  # how pandas writes a list into a cell
    return value


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_empty, value.values() if isinstance(value, dict) else value))
    return is_missing(value) or (isinstance(value, bytes) and not value)


def _is_media(value: Any, reader: PictureReader) -> bool:
    """A coding task's "image" may name a container."""
    if _is_empty(value):
        return False
    if isinstance(value, str):
        text = value.strip()
        return bool(_MEDIA_FILE.search(text.rstrip("'\"]} ")) or BASE64.match(text)) or reader.finds(text)
    if isinstance(value, list | tuple | dict):
        return any(_is_media(each, reader) for each in (value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) and getattr(value, "size", 1) != 0


def _replace(row: Row, column: str, value: Any) -> None:
    """Also under the other spellings that `Renamer` keeps it by."""
    row |= {name: value for name in row if name.strip().lower() == column and row[name] is row[column]}


def read_parts(row: Row, reader: PictureReader) -> None:
    """Puts `Stored` pictures in the messages' image parts that bring their own."""
    for column in TEXT_COLUMNS:
        if isinstance(messages := row.get(column), list) and any(map(_has_own_picture, messages)):
            row[column] = [
                _with_stored(each, reader, f'a picture in message {number} of "{column}"')
                for number, each in enumerate(messages, 1)
            ]
            if column == "messages" and "conversations" in row:  # which would hold the files again
                row["conversations"] = row[column]


def _has_own_picture(message: Any) -> bool:
    """A column that is only for reward functions may hold anything."""
    parts = message.get("content") if isinstance(message, dict) else None
    return isinstance(parts, list) and any(map(_is_own_picture, parts))


def _is_own_picture(part: Any) -> bool:
    return isinstance(part, dict) and part.keys() == {"type", "image"} and part["type"] == "image"


def _with_stored(message: Any, reader: PictureReader, name: str) -> Any:
    if not _has_own_picture(message):
        return message
    parts = [
        part | {"image": reader.read(part["image"], name)} if _is_own_picture(part) else part
        for part in message["content"]
    ]
    return message | {"content": parts}
