"""The books of the paged KV cache: which pages are in use, by how many sequences, and for which tokens."""

from array import array
from collections.abc import Sequence

PAGE_TOKENS = 8
_Content = tuple[int | None, tuple[int, ...]]  # the page before it, and its own tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """A page can be found by its content only while a sequence holds it, so none outlives its weights."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._holders: list[int] = []
        self._free: list[int] = []
        self._by_content: dict[_Content, int] = {}
        self._content_of: dict[int, _Content] = {}

    @property
    def high_water(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.capacity - self.high_water + len(self._free)

    def take(self) -> int:
        if not self._free:
            self._free.append(len(self._holders))
            self._holders.append(0)
        self._holders[page := self._free.pop()] = 1
        return page

    def take_many(self, count: int) -> list[int]:
        pages = [self.take() for _ in range(min(count, len(self._free)))]
        start = len(self._holders)
        self._holders += [1] * (count - len(pages))
        return [*pages, *range(start, len(self._holders))]

    def share(self, pages: Sequence[int]) -> array:
        holders = self._holders
        for page in pages:
            holders[page] += 1
        return array("q", pages)

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def release(self, pages: Sequence[int]) -> None:
        holders = self._holders
        for page in pages:
            holders[page] -= 1
            if not holders[page]:
                self._free.append(page)
                if page in self._content_of:
                    del self._by_content[self._content_of.pop(page)]

    def publish(self, pages: Sequence[int], tokens: Sequence[int], start: int, stop: int) -> None:
        """Offers to other sequences the pages that are full once positions `start` to `stop` are written."""
        first, end = start // PAGE_TOKENS, stop // PAGE_TOKENS
        if first == end:
            return
        before = pages[first - 1] if first else None
        by_page = zip(*[iter(tokens[first * PAGE_TOKENS : end * PAGE_TOKENS])] * PAGE_TOKENS, strict=True)
        for page, own in zip(pages[first:end], by_page, strict=True):
            if self._by_content.setdefault(content := (before, own), page) == page:
                self._content_of[page] = content
            before = page

    def match(self, tokens: Sequence[int], held: Sequence[int] = ()) -> list[int]:
        """The pages after `held` that already hold more of `tokens`. The last token is left, for its logits."""
        pages = list(held)
        for index in range(len(held), (len(tokens) - 1) // PAGE_TOKENS):
            if (page := self._by_content.get(_content(pages, tokens, index))) is None:
                break
            pages.append(page)
        return pages[len(held) :]


def _content(pages: Sequence[int], tokens: Sequence[int], index: int) -> _Content:
    return pages[index - 1] if index else None, tuple(tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS])
