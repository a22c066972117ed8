"""thumbnails.jsonl: small copies of the pictures in the samples that a report may show, a line for each step.

The line of step 0 has those of the row in example.txt.
"""

import base64
import io
import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

from markupsafe import Markup

from syncline.pictures import Picture
from syncline.report.folder import Record

SAMPLES_PER_STEP = 16  # that a report shows
_SIDE, _QUALITY = 160, 70
_MOST_KEPT, _MOST_SHOWN = 32, 48  # of a step. The page has a picture again for each sample that has it
_JPEG = re.compile(r"/9j/[A-Za-z0-9+/=]{1,32000}")  # in base64. Noise of that size takes about 20,000


def thumbnail_records(step: int, pictures: Iterable[Picture]) -> list[dict[str, Any]]:
    found = {each.digest: _thumbnail(each) for each in islice(dict.fromkeys(pictures), _MOST_KEPT)}
    return [{"step": step, "thumbnails": found}] if found else []


def _thumbnail(picture: Picture) -> str:
    picture.thumbnail(_SIDE).save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
    return base64.b64encode(file.getvalue()).decode()


class Thumbnails:
    """One step's, as a page takes them."""

    def __init__(self, record: Record) -> None:
        found: Any = record.get("thumbnails")
        self._found, self._left = found if isinstance(found, dict) else {}, _MOST_SHOWN

    @property
    def digests(self) -> list[str]:
        return [each[:100] for each in islice(self._found, _MOST_KEPT)]

    def take(self, digest: str) -> Markup | None:
        """Its URL. None if the run kept none, or the page has had enough."""
        text = self._found.get(digest)
        if not (self._left and isinstance(text, str) and _JPEG.fullmatch(text)):
            return None
        self._left -= 1
        return Markup(f"data:image/jpeg;base64,{text}")  # or a part of it may be taken for a credential
