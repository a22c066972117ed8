"""Tells a credential from an ordinary value: by the name it is given under, or by its own shape."""

import re
from collections.abc import Iterator
from functools import lru_cache

HIDDEN = "(hidden-credential)"
REFERENCE = re.compile(r"\$\{[A-Za-z_]\w*\}", re.ASCII)
Span = tuple[int, int]

# Names are matched as lower-case words joined by "_". The less a name says, the more its value has to.
_SURE_NAME = re.compile(
    r"(secret|passphrase|credential|cookie|authori[sz]ation|authentication|bearer"
    r"|(api|access|auth|secret|private|subscription|account|refresh|session|hf|hub)_?(key|token))s?$"
    r"|(^|_)(o?auth|pwd|pw|jwt|creds|access_key_id|session_?id|webhook(_url)?)$|(api_?key|passw(or)?d)s?(_|$)"
)
_DOUBTFUL_NAME = re.compile(r"(key|token|secret|credential|(^|_)(o?auth|pass|pat|sig|signature))s?(_|$)")
_USUALLY_HARMLESS_NAME = re.compile(
    r"(^|_)(answer|solution|label|truth|target|reference|gold|prompt|question|column|field|text|input|output"
    r"|score|reward|metric|result|response|sort|group|cache|primary|public|json|dict|row|data"
    r"|[be]os|eot|pad|unk|sep|cls|mask|stop|start|end|begin|special|think|yes|no|good|bad|step|first|last|per)"
    r"_?(key|token)s?$"
)
_ABOUT_ONE = re.compile(
    r"_(env|var|variable|name|file|path|dir|(?<!webhook_)url|field|column|pattern|regex|prompt|type|length)s?$"
)
_HARMLESS_HEADER = re.compile(r"^(accept|content|cache)(_|$)|(agent|version|beta|referer|title|host|origin)$")
_SURE_PARAMETERS = ("key", "token", "sig", "signature", "appid")
_NAME_ENDING = re.compile(r"(_(value|header|string|str|b64|base64|\d+))+$")

_SWITCH = re.compile(r"none|null|true|false|basic|bearer", re.IGNORECASE)  # as in `auth: none`
_PROSE = re.compile(r"[A-Za-z][a-z]{0,9}[.!?]?|.{0,5}")
_RUN = re.compile(r"[A-Za-z0-9]+")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_WORD = re.compile(r"(?=.{,20}$)([A-Z]*|[a-z]+)([A-Z][a-z]+){,4}[A-Z]*\d{,2}[a-z]?")  # groundTruth, gsm8k
_HEX = re.compile(r"[0-9a-f]{24}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_CALLS_ITSELF_ONE = re.compile(r"SECRET|(?i:^sk-|(secret|key|token)-|-(secret|key|token))")

_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(sk-(?=[\w-]{0,40}[\dA-Z])[\w-]{16,}|(hf|gsk|gh[pousr]|r8|[sr]k_(live|test))_[A-Za-z0-9]{20,}"
    r"|(github_pat_|glpat-|xox[abprs]-|xai-|nvapi-|pplx-|tgp_v1_|wandb_v1_|AIza|ya29\.)[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|(?<![_-])eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*"
    r"|-----BEGIN [A-Z ]{,20}PRIVATE KEY-----[^-]+(-----END [A-Z ]{,20}-----)?)",
    re.ASCII,
)
_BEARER = re.compile(r"\b[Bb]earer +([\w.~+/=-]{6,})", re.ASCII)
# One slash is enough, as that is what is left of a URL that was taken for a path.
_LOGIN = re.compile(
    r"(?<=[a-z0-9]:/)(?:/|(?=[^\s/:]{1,256}:))"
    r"([^\s/?\"'<>]{1,2048}|[\w.%+-]{,256}:(?!\d+[/?]|\$)[^\s\"'<>]{1,256})@"
)
_CURL_LOGIN = re.compile(r"\s(?:-u|--user|--proxy-user)[ =]?[\"']?([^\s:\"']{,256}:[^\s\"']*)")
_URL_PATH = re.compile(r"\b(?:http|ws)s?://[^\s/\"'<>]{1,2048}(/[^\s?#\"'<>]*)")
_BY_DIGEST = re.compile(r"\b(resolve|revision|raw|blobs?|tree|commits?|archive|sha\d+)\b")
# A value that opens with a bracket is a part of a regex or a template.
_PARAMETER = re.compile(r"[?&#]([\w.-]{1,64})=(?![(\[{])([^\s&#\"'<>\\]+)")
_ASSIGNMENT = re.compile(
    r"(?<![\w?&-])(?:([\w-]{1,64})[\"']?(?: ?=|:) ?|(--[\w-]{1,64}) +(?!-))[\"']?", re.ASCII
)
_ASSIGNED = re.compile(r"(?:(?:Basic|Bearer|Token) )?(?![(\[{<$\\=])([^\s;\"']{,2048}[^\s;\"',)\]}\\])")
_CALL = re.compile(r"[\w.]+[(\[]")
_HEADER_LINE = re.compile(r"([\w-]{1,64}): *(.+)")
_BESIDE_REFERENCE = re.compile(r"\$\{\w+\}|\(hidden-credential\)|[\w.~+/%-]+[=:](?=\$)|([\w.~+/%-]{8,})")


def is_random(text: str) -> bool:
    """Whether a part of it is as a generator makes them: hex digits, or a long jumble of cases and digits."""
    runs = (run for run in _RUN.findall(text) if len(run) >= 16)
    return bool(_HEX.search(text)) or any(len(run) < 3.5 * len(_PIECE.findall(run)) for run in runs)


def is_key_like(text: str) -> bool:
    """Whether it is something else than words, a name in a program, a number or a tag."""
    if is_random(text):
        return True
    if len(text) < 8 or re.search(r"\s|^[<\[].*[>\]]$|^[\d.]{,15}$", text.strip()):
        return False
    return bool(_CALLS_ITSELF_ONE.search(text)) or not all(map(_WORD.fullmatch, _RUN.findall(text)))


def is_credential(name: str, value: str, *, is_header: bool = False) -> bool:
    """Whether the whole value is one, under this name. `key` and `token` often name other things."""
    words = _words(name)
    if _ABOUT_ONE.search(words) or _SWITCH.fullmatch(value):
        return False
    if _SURE_NAME.search(words):
        return True
    if _USUALLY_HARMLESS_NAME.search(words):
        return is_random(value)
    is_doubtful = _DOUBTFUL_NAME.search(words) or (is_header and not _HARMLESS_HEADER.search(words))
    return bool(is_doubtful) and (value.startswith(("Bearer ", "Basic ", "Token ")) or is_key_like(value))


def holds_credentials(name: str) -> bool:
    """Whether all that lies under this name is secret, whatever it looks like, as with `auth`."""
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
    yield from (found.span(1) for found in _BEARER.finditer(text) if not _PROSE.fullmatch(found[1]))
    for found in _LOGIN.finditer(text) if "@" in text else ():
        yield from _login_spans(found)
    for found in _PARAMETER.finditer(text):
        words = _words(found[1])
        is_code = words.endswith("code") and is_key_like(found[2])
        if words in _SURE_PARAMETERS or is_code or is_credential(found[1], found[2]):
            yield from literal_spans(found[2], found.start(2))


def setting_spans(text: str, *, is_header: bool = False) -> Iterator[Span]:
    """What is one in a setting's text: `x-api-key: ...`, `password=...`, `--token ...`, a URL's random folder."""
    line = _HEADER_LINE.fullmatch(text)
    if is_header and line and is_credential(line[1], line[2], is_header=True):
        yield from literal_spans(line[2], line.start(2))
    yield from _assigned_spans(text)
    for found in _CURL_LOGIN.finditer(text) if "curl" in text else ():
        yield from _login_spans(found)
    for found in _URL_PATH.finditer(text):
        if not _BY_DIGEST.search(found[0]):
            parts = re.compile(r"[\w:-]+").finditer(text, *found.span(1))
            yield from (part.span() for part in parts if is_random(part[0]))


def _login_spans(found: re.Match[str]) -> Iterator[Span]:
    user, _, password = found[1].partition(":")
    if REFERENCE.search(user):
        yield from literal_spans(password, found.end(1) - len(password))
    elif password or is_key_like(user):
        yield from literal_spans(found[1], found.start(1))


def _assigned_spans(text: str) -> Iterator[Span]:
    done = 0
    for found in _ASSIGNMENT.finditer(text):
        name = found[1] or found[2]
        value = found.start() >= done and _may_name_one(name) and _ASSIGNED.match(text, found.end())
        if not value or not is_credential(name, value[1]):
            continue
        is_spaced = found[1] and found[0].endswith(" ")  # as prose and code are
        if not (is_spaced and (_PROSE.fullmatch(value[1]) or _CALL.match(value[1]))):
            done = value.end()
            yield from literal_spans(value[1], value.start(1))


def _may_name_one(name: str) -> bool:
    return is_credential(name, "f" * 32)


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+(?:64)?|\d+", name[-100:])
    return _NAME_ENDING.sub("", "_".join(words).lower())
