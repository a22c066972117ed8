"""The pictures in a request. Only `data:` URLs are read: nothing is ever fetched or opened."""

import asyncio
import base64
import re
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import xxhash

from syncline.data.table import excerpt
from syncline.data.tokens.parts import Processor
from syncline.episodes.endpoint.question import ApiError, Question
from syncline.messages import image_parts, with_image_parts
from syncline.pictures import MAX_BYTES, TOO_LARGE, Picture, PictureError

MOST_PICTURES = 256  # in a request
_KEPT_BYTES, _ENTRY_BYTES = 2**28, 2**12
_THREADS = 2  # each may hold a few copies of the largest picture
_HEADER = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class PictureReader:
    """For use on the endpoint's loop. It keeps the latest, since each call sends its whole history again."""

    def __init__(self, processor: Processor | None) -> None:
        self._processor, self._room = processor, _KEPT_BYTES
        self._threads = ThreadPoolExecutor(_THREADS, "syncline_pictures")
        self._kept: dict[bytes, tuple[Future[Picture], int]] = {}  # by the URL's digest, the oldest first

    async def read(self, question: Question) -> Question:
        """With a `Picture` for each URL."""
        messages: Any = question.prompts[0]
        if not (messages and isinstance(messages[0], dict) and (parts := image_parts(messages))):
            return question
        param, found = question.param, []
        if len(parts) > MOST_PICTURES:
            raise ApiError(f"{param} has over {MOST_PICTURES} pictures, the limit. Send fewer.", param)
        for number, part in enumerate(parts, 1):
            try:
                found.append(await asyncio.shield(asyncio.wrap_future(self._reading(part.get("image")))))
            except PictureError as error:
                raise ApiError(f"{param}: picture {number} {error}", param, "invalid_image") from None
        pictures = iter(found)
        return replace(
            question, prompts=[with_image_parts(messages, lambda part: part | {"image": next(pictures)})]
        )

    def _reading(self, given: Any) -> Future[Picture]:
        url = given.get("url") if isinstance(given, dict) else given
        if not isinstance(url, str) or not (header := _HEADER.match(url)):
            raise PictureError(
                f"is {excerpt(url)}, and the endpoint fetches nothing. Send it as data:image/png;base64,..."
            )
        if (size := (len(url) - header.end()) * 3 // 4) > MAX_BYTES + 2:
            raise PictureError(TOO_LARGE)
        if (entry := self._kept.pop(key := xxhash.xxh3_128_digest(url.encode()), None)) is None:
            entry = self._threads.submit(self._decode, url[header.end() :]), size + _ENTRY_BYTES
            self._room -= entry[1]
        self._kept[key] = entry
        while self._room < 0:
            self._room += self._kept.pop(next(iter(self._kept)))[1]
        return entry[0]

    def _decode(self, text: str) -> Picture:
        if self._processor is None:
            raise PictureError("can't be shown, as this model reads only text. Take it out.")
        try:
            data = base64.b64decode("".join(text.split()), validate=True)
        except ValueError:
            raise PictureError("is not valid base64. Encode its file's bytes.") from None
        self._processor.show(picture := Picture.of(data))  # which is slow for a size that is new to it
        return picture
