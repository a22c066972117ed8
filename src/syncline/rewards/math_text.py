"""Finds the result that a text gives. math-verify would join boxes that are far apart, or pick from a list."""

import re
from decimal import Decimal

_ANSWER_TAG = re.compile(r"<answer>|<solution>", re.IGNORECASE)
_ANSWER_END = re.compile(r"</answer>|</solution>", re.IGNORECASE)
# Only a number that ends its line: "#### 1. Add the eggs" is a Markdown heading.
_GSM8K_RESULT = re.compile(r"####[ \t]*\$?(-?\d[\d,]*(?:[./]\d+)?)\.?[ \t\r]*$", re.MULTILINE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{(?!\s*\})")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_OR = r"or(?:,? (?:maybe|perhaps|possibly|else))?"
_BETWEEN_BOXES = re.compile(
    rf"(?:[\s$,;/{{}}()]|\\[\[\](),; ]|\\q?quad|\\text|and|{_OR}|[a-z](?:_\w)?\s*=)*+", re.IGNORECASE
)
_IN_ONE_SENTENCE = re.compile(r"(?=.*(?:\band\b|,))[^.!?]*+", re.DOTALL)
_RETRACTION = re.compile(r"\b(?:no[,.!]|wait|actually|sorry|oops|wrong|incorrect|mistake)", re.IGNORECASE)
_NEW_ANSWER = re.compile(r"answer(?: is:?|:)[\s$]*-?\d", re.IGNORECASE)
# Markdown's but not 2**3, and LaTeX's dollar sign.
_MARKUP = re.compile(r"`|(?<![\w)])\*\*|\*\*(?![\w(-])|\\\$")
_BARE_BOX = re.compile(r"\\boxed +(-?\d+(?:\.\d+)?)")
_CHOICE = re.compile(r"\(?([A-J])(?:\)|[.:](?= ))(?:\s|\\[ ,;])*+([^-+*/^=(].*|-\d.*)", re.DOTALL)  # "(C) 12"
_NUMBER = r"\$?-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:[./]\d+)?(?!\d)"
_AND = rf"(?:,? (?:and|{_OR}) |, )"
_NUMBERS = re.compile(
    rf"(?<![^\s*]){_NUMBER}(?:(?:{_AND}{_NUMBER})++(?=\**(?:\.?\s*$|\.\s))|(?:,? {_OR} {_NUMBER})+)",
    re.MULTILINE,
)
_COUNT = re.compile(  # such as "18 eggs"
    rf"({_NUMBER}) (?!percent|squared|cubed|hundred|thousand|[a-z]+llion)(?:[a-z]{{4,}}(?: [a-z]+)*|[a-z]{{2,}}/[a-z]+)"
)
_JOINER = re.compile(rf",?\s+(?:and|{_OR})\s+")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mbox)\s*\{([^{}]*)\}")
_LATEX_DELIMITER = re.compile(r"\$.+\$|\\\(|\\\[", re.DOTALL)
_WORD = re.compile(
    r"(?<![\\A-Za-z])[A-Za-z]{3,}\s|\s[A-Za-z]{3,}|[A-Za-z]:|\b(?i:is|it|so|be|we)\b|[^\W\x00-\u03ff\uff10-\uff19]"
)
_CLAIM = re.compile(r"\b(?:is|are)\b:?|(?<=[A-Za-z]{2}):")
_NO_FORMULA = re.compile(r"\.\s+\S|\?|^[^\\]*\n|^\d+!$")
_OTHER_CHOICE = re.compile(r"\b[A-J](?:[).:]|$)")
# As spreadsheets and pandas write numbers, in any script's digits. "2e-5" is left to mean 2e minus 5.
_SHEET_NUMBER = re.compile(r"-?(\d+|\d{1,3}(\s\d{3})+)(\.\d+)?([eE](\d\d?|[-+]\d\d))?")
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|\\ )\s?(?=\d{3}(?!\d))")
_WORDS = re.compile(r"[^\W\d_]+(?:(?:,? |['-])[^\W\d_]+)*")
_UNIT = re.compile(r"\d[\s~]*(?:\\[,; ]\s*)?([mck]?m|[mk]?g|m?[lL]|m?s|min|h)\W*\Z")


def result_of(text: str, is_several: bool = False) -> tuple[str, bool]:
    """The part of `text` with its result, and whether that is a formula with no words or delimiters around it.

    With `is_several`, the question has several answers, which one sentence may box apart.
    """
    parts = (_ANSWER_END.split(part)[0].strip() for part in reversed(_ANSWER_TAG.split(text)))
    text = _MARKUP.sub("", next(filter(None, parts), "")).replace("\u2212", "-").strip()
    text = _BARE_BOX.sub(r"\\boxed{\1}", text)
    marked, end = _last_boxes(text, is_several)
    if (lines := list(_GSM8K_RESULT.finditer(text))) and lines[-1].end() > end:
        marked, end = lines[-1][1].replace(",", ""), lines[-1].end()
    if marked is not None:
        retracted = _RETRACTION.search(text, end)
        if not (later := retracted and _NEW_ANSWER.search(text, retracted.end())):
            return _formula(marked), True
        text = text[later.start() :]
    if not _LATEX_DELIMITER.search(text):
        claim = _CLAIM.split(text)[-1].strip()
        for part in (claim, text) if re.search(r"[\d\\]", claim) else (text,):
            bare = _formula(part.strip("*"))
            if bare and not _NO_FORMULA.search(part) and not _WORD.search(_TEXT_COMMAND.sub("", bare)):
                return bare, True
    return _NUMBERS.sub(_as_list, text), False


def is_claimed(text: str) -> bool:
    """Whether a sentence ends by giving a formula as its result."""
    *before, claim = _CLAIM.split(text)
    return bool(before) and "?" not in claim and not _WORD.search(claim)


def choice_of(result: str) -> tuple[str, str] | None:
    """The letter and the text of an answer to a multiple-choice question that gives both."""
    found = _CHOICE.fullmatch(_CLAIM.split(_TEXT_COMMAND.sub(r"\1", result))[-1].strip())
    return (found[1], found[2]) if found and not _OTHER_CHOICE.search(found[2]) else None


def words_of(result: str) -> str | None:
    """In lower case, if the result is only words. A sentence gives those after its last "is" or colon."""
    plain = re.sub(r"[*$\"()]|\\[() ]", " ", _TEXT_COMMAND.sub(r"\1", result))
    plain = " ".join(_CLAIM.split(plain)[-1].split()).rstrip(".! ")
    return _JOINER.sub(", ", plain).casefold() if _WORDS.fullmatch(plain) else None


def is_a_word(words: str) -> bool:
    """As against a letter, or a product such as xy."""
    return words != "pi" and (len(words) > 2 or not words.isascii() or words in ("no", "on", "up"))


def unit_of(result: str) -> str | None:
    found = _UNIT.search(_TEXT_COMMAND.sub(r"\1", result))
    return found[1].lower() if found else None


def _last_boxes(text: str, is_several: bool) -> tuple[str | None, int]:
    """The contents of the last box and of those listed with it, and where it ends."""
    contents: list[str] = []
    end = 0
    while box := _BOX.search(text, end):
        gap = text[end : box.start()]
        is_listed = is_several and _IN_ONE_SENTENCE.fullmatch(gap) and not _RETRACTION.search(gap)
        if not (is_listed or _BETWEEN_BOXES.fullmatch(gap)):
            contents = []
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            if not (depth := depth + (brace[0] == "{") - (brace[0] == "}")):
                break
        else:
            return "", len(text)  # it was cut off
        contents.append(text[box.end() : brace.start()].strip())
        end = brace.end()
    return ", ".join(dict.fromkeys(contents)) if contents else None, end


def _formula(text: str) -> str:
    text = _THOUSANDS.sub("", text.strip().removesuffix(".")).lstrip("$\u20ac\xa3\xa5")
    text = text.removeprefix(r"\approx")
    if counted := _COUNT.fullmatch(" ".join(_TEXT_COMMAND.sub(r" \1", text).split())):
        text = counted[1]
    if _SHEET_NUMBER.fullmatch(text):
        return format(Decimal("".join(text.split())), "f")
    # math-verify drops text at the end, as a unit, and with it a second guess.
    text = _TEXT_COMMAND.sub(
        lambda found: f" {found[1]} " if re.search(r"\b(and|or)\b", found[1]) else found[0], text
    )
    return _JOINER.sub(", ", " ".join(text.split()))


def _as_list(numbers: re.Match[str]) -> str:
    return f"${', '.join(re.sub('[$,]', '', each) for each in re.findall(_NUMBER, numbers[0]))}$"
