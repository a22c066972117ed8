"""Tells a credential from an ordinary value: by the name it is given under, or by its own shape."""

import re
from collections.abc import Iterator
from functools import lru_cache

HIDDEN = "(hidden-credential)"
REFERENCE = re.compile(r"\$\{[A-Za-z_]\w*\}", re.ASCII)
Span = tuple[int, int]

# Names are matched as lower-case words joined by "_".
_SURE_NAME = re.compile(
    r"(secret|passw(or)?d|passphrase|credential|cookie|authori[sz]ation|authentication|bearer"
    r"|(api|access|auth|secret|private|subscription|account|refresh|session|hf|hub)_?(key|token))s?$"
    r"|(^|_)(o?auth|pass|pwd|pw|pat|jwt|creds|access_key_id|session_?id|webhook(_url)?)$"
)
_DOUBTFUL_NAME = re.compile(r"(key|token)$")
_HARMLESS_NAME = re.compile(
    r"(^|_)(answer|solution|label|truth|target|reference|gold|prompt|question|column|field|text|input|output"
    r"|score|reward|metric|result|response|sort|group|cache|primary|public|json|dict|row|data"
    r"|[be]os|eot|pad|unk|sep|cls|mask|stop|start|end|begin|special|think|yes|no|good|bad|step|first|last|per)"
    r"_?(key|token)$|(^|_)(must|on|all|to|per|first|second|one|two|single|if|for|min|max)_pass$"
)
_HARMLESS_HEADER = re.compile(r"^(accept|content|cache)(_|$)|(agent|version|beta|referer|title|host|origin)$")
_SECRET_PARAMETER = re.compile(r"(^|_)(key|token|sig|signature|code|appid)$")
_NAME_ENDING = re.compile(r"(_(value|header|string|str|b64|base64|\d+))+$")
# A column's name, a number or a tag.
_PLAIN = re.compile(
    r"(?!.*(secret|pass|key|token))[A-Za-z][a-z]{0,9}([_.][a-z]{1,9})?|.{0,5}|[\d.]{,9}|[<\[].*[>\]]"
)

_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(sk-(?=[\w-]{0,40}[\dA-Z])[\w-]{16,}|(hf|gsk|gh[pousr]|r8|[sr]k_(live|test))_[A-Za-z0-9]{20,}"
    r"|(github_pat_|glpat-|xox[abprs]-|xai-|nvapi-|pplx-|tgp_v1_|wandb_v1_|AIza|ya29\.)[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|(?<![_-])eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*"
    r"|-----BEGIN [A-Z ]{,20}PRIVATE KEY-----[^-]+(-----END [A-Z ]{,20}-----)?)",
    re.ASCII,
)
_BEARER = re.compile(r"\b[Bb]earer +([\w.~+/=-]{6,})", re.ASCII)
# One slash is enough, as that is what is left of a URL that was taken for a path.
_LOGIN = re.compile(r"(?<=[a-z0-9]:/)(?:/|(?=[^\s/:]{1,256}:))([^\s/?\"'<>]{1,2048})@")
_PARAMETER = re.compile(r"[?&#]([\w.-]{1,64})=([^\s&#\"'<>\\]+)")
_ASSIGNMENT = re.compile(r"(?<![\w-])(?:([\w-]{1,64})[\"']?(?: ?=|:) ?|(--[\w-]{1,64}) +)[\"']?", re.ASCII)
_ASSIGNED = re.compile(r"(?:(?:Basic|Bearer|Token) )?([\w.~+/%@!*-][\w.~+/=%@!*:-]{5,2048})", re.ASCII)
_HEADER_LINE = re.compile(r"([\w-]{1,64}): *(.+)")
_BESIDE_REFERENCE = re.compile(r"\$\{\w+\}|\(hidden-credential\)|[\w.~+/%-]+[=:](?=\$)|([\w.~+/%-]{8,})")


def is_credential(name: str, value: str, *, is_header: bool = False) -> bool:
    """Whether the name says that the whole value is one. `key` and `token` often name other things."""
    words = _words(name)
    if _HARMLESS_NAME.search(words):
        return False
    if _SURE_NAME.search(words):
        return True
    is_doubtful = _DOUBTFUL_NAME.search(words) or (is_header and not _HARMLESS_HEADER.search(words))
    has_scheme = value.startswith(("Bearer ", "Basic ", "Token "))
    return bool(is_doubtful) and (has_scheme or not (_PLAIN.fullmatch(value) or " " in value.strip()))


def holds_credentials(name: str) -> bool:
    """Whether all that lies under this name is secret, whatever its own name, as with `auth`."""
    return is_credential(name, "")


def literal_spans(value: str, start: int = 0) -> Iterator[Span]:
    """Of a value that is a credential, what is written out: all of it, unless it names a variable."""
    if REFERENCE.search(value):
        runs = (found.span(1) for found in _BESIDE_REFERENCE.finditer(value) if found[1])
        yield from ((start + low, start + high) for low, high in runs)
    elif value.strip():
        yield start, start + len(value)


def evident_spans(text: str) -> Iterator[Span]:
    """What is a credential in any text: a well-known kind of key, a bearer token, or part of a URL."""
    yield from (found.span() for found in _SHAPES.finditer(text))
    yield from (found.span(1) for found in _BEARER.finditer(text) if not _PLAIN.fullmatch(found[1]))
    for found in _LOGIN.finditer(text):
        user, _, password = found[1].partition(":")
        if REFERENCE.search(user):
            yield from literal_spans(password, found.end(1) - len(password))
        elif password or not _PLAIN.fullmatch(user):
            yield from literal_spans(found[1], found.start(1))
    for found in _PARAMETER.finditer(text):
        if _SECRET_PARAMETER.search(_words(found[1])) or is_credential(found[1], found[2]):
            yield from literal_spans(found[2], found.start(2))


def named_spans(text: str, *, is_header: bool = False) -> Iterator[Span]:
    """What a setting's text names as a credential: `x-api-key: ...`, `password=...`, `--token ...`."""
    line = _HEADER_LINE.fullmatch(text)
    if is_header and line and is_credential(line[1], line[2], is_header=True):
        yield from literal_spans(line[2], line.start(2))
    done = 0
    for found in _ASSIGNMENT.finditer(text):
        name = found[1] or found[2]
        value = found.start() >= done and _may_name_one(name) and _ASSIGNED.match(text, found.end())
        if value and not _PLAIN.fullmatch(value[1]) and is_credential(name, value[1]):
            done = value.end()
            yield value.span(1)


def _may_name_one(name: str) -> bool:
    return is_credential(name, "Bearer x")


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+(?:64)?|\d+", name[-100:])
    return _NAME_ENDING.sub("", "_".join(words).lower())
