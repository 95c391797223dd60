"""Removes credentials and home folders from text, before it is stored or shown.

Every output passes through `redacted`: stored JSON and CSV, logs, pages and the terminal. Text that
is shortened passes through it first, since half of a secret would no longer be recognised.
"""

import os
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from urllib.parse import quote, unquote

HIDDEN = "***"
_SHORTEST = 4  # characters; hiding a shorter value would garble ordinary text
_ANYWHERE = 8  # characters, from which a secret is also hidden inside a longer word

_SECRET_NAME = re.compile(
    r"TOKEN(?!IZ|S)|SECRET|PASSW|PASS$|PASSPHRASE|CREDENTIAL|WEBHOOK|(API|ACCESS|PRIVATE)_?KEY"
    r"|(^|_)(PASS|PW|AUTH|AUTHORIZATION|COOKIE|DSN|JWT|LICEN[CS]E|PAT|SIGNATURE)(_|$)|_PWD$",
    re.IGNORECASE,
)
# Such a variable often holds a mere name, so it counts only if its value looks like a token.
_KEY_NAME = re.compile(r"^(?!.*(CACHE|PUBLIC))(.*_)?KEYS?(_|$)", re.IGNORECASE)
_LIKE_A_TOKEN = re.compile(r"(?=.*[a-zA-Z])(?=.*\d)\S{8,}|(?=.*[a-z])(?=.*[A-Z])\S{8,}|\S{16,}")
# The address of a private package index may have its token anywhere, as in its path.
_PRIVATE_ADDRESS = re.compile(r"INDEX|PROXY|FIND_LINKS|CHANNEL|REGISTRY", re.IGNORECASE)
_NO_SECRET = re.compile(r"true|false|none|null|auto|default|[-+\d.e]{,5}", re.IGNORECASE)
_LABEL = r"(?:passw(?:or)?d|passphrase|secret|(?:api|access|secret|private)[-_]?key)"
_VALUE = r"""(?P<secret>(?<=")[^"\n]+|(?<=')[^'\n]+|[^\s"'&;,]+)"""
# In each of these, the group `secret` is the credential.
_CREDENTIALS = [
    re.compile(pattern)
    for pattern in (
        r"(?<!ssh)://(?P<secret>[^\s/\"']+)@",
        rf"(?i)(?<![a-z])(?:{_LABEL}|token|credentials?)=[\"']?{_VALUE}",
        rf"(?i)[?&](?:[a-z-]+-)?(?:sig|signature|key|auth)={_VALUE}",
        rf"(?i)(?<![a-z])(?:{_LABEL}|[a-z]+[-_]token|token(?=[\"']))[\"']?: +[\"']?{_VALUE}",
        rf"(?:PASS|PASSWORD|TOKEN|[A-Z]_(?:PWD|KEY|PAT|AUTH))(?:=|[\"']: +)[\"']?{_VALUE}",
        rf"(?i)--(?:[a-z]+-)*(?:{_LABEL}|token|pass) +[\"']?{_VALUE}",
        r"(?: -u| --user)[ =][\"']?[^\s:]+:(?P<secret>[^\s\"']+)",
        rf"(?i)(?:authorization[\"']?: *[\"']?(?:[a-z]+ )?|\bbearer (?=\S*[\d.]\S)){_VALUE}",
        r"\b(?P<secret>(?:gh[opsur]_|github_pat_|glpat-|pypi-Ag|hf_|xox[abp]-)[\w-]{20,})",
    )
]
# A path can start after these too: a step up, an escaped line end, a colour, a compiler's flag.
_PATH_START = r"(?:(?<![\w.~*-])|(?<=\.\.)|(?<=\\[nrt])|(?<=\[[Km])|(?<=\dm)|(?<=-[IL]))"
_NAME_END = r"(?![\w-]|\.\w)"
# A run may have been made on a cluster, or by someone else.
_OTHERS_HOME = re.compile(
    rf"({_PATH_START}(?:/mnt/\w)?/(?:home|Users)/|:(?:\\\\?|/)Users(?:\\\\?|/))"
    r"[\w.@-]*\w(?: [A-Z]\w+(?=[\\/]))?"
)

_secrets: set[str] = set()


def redacted(text: str) -> str:
    """The text with `***` for each credential or other user, and `~` for the home folder."""
    return _redacted(text) if len(text) < 1000 else _redacted.__wrapped__(text)


def learn_secrets(*words: str) -> None:
    """Notes the secrets in the environment and in those words, to hide them wherever they occur."""
    found = {secret for text in (*words, *os.environ.values()) for secret in _credentials_in(text)}
    for name, value in os.environ.items():
        if is_secret_variable(name, value):
            found.update(line.strip() for line in value.splitlines())
            found.update(_tokens_in_addresses(value))
    _learn(found)


def learn_secrets_of_command(command: str) -> None:
    """A shell command may hold a token without any label, and its output may repeat that."""
    words = re.findall(r"(?<![\w./-])[^\W_]{10,}(?![\w./-])", command)
    _learn({*_tokens_in_addresses(command), *filter(_LIKE_A_TOKEN.fullmatch, words)})


def _learn(found: set[str]) -> None:
    for secret in filter(_can_be_secret, found):
        # An error message or an address may show it escaped.
        _secrets.update([secret, repr(secret)[1:-1], quote(secret, safe="", errors="replace")])
        _secrets.update(filter(_can_be_secret, [unquote(secret)]))
    _known.cache_clear()
    _redacted.cache_clear()


def _tokens_in_addresses(text: str) -> Iterator[str]:
    """An installer repeats the token of an index in each address that it makes from it."""
    for path in re.findall(r"https?://[^\s/]+/([^\s,\"']+)", text):
        parts = re.split("[/?&=]", path)
        # A project's name may be as long as a token, and has dashes between its words.
        yield from (
            part
            for part in parts
            if _LIKE_A_TOKEN.fullmatch(part) and not re.fullmatch(r".*\..*|\D*[-_]\D*", part)
        )


def is_secret_variable(name: str, value: str) -> bool:
    if _PRIVATE_ADDRESS.search(name) and "://" in value:
        return True
    is_file = value.startswith(os.sep) and os.path.lexists(value)  # which only holds the secret
    is_key = _KEY_NAME.search(name) and (_LIKE_A_TOKEN.fullmatch(value) or "\n" in value)
    return bool(_SECRET_NAME.search(name) or is_key) and not is_file


def _can_be_secret(value: str) -> bool:
    return len(value) >= _SHORTEST and not _NO_SECRET.fullmatch(value)


def _credentials_in(text: str) -> Iterator[str]:
    for pattern in _CREDENTIALS:
        for found in pattern.finditer(text):
            yield found["secret"]
            yield found["secret"].rpartition(":")[2]  # the password without its user


@lru_cache(maxsize=4096)
def _redacted(text: str) -> str:
    secrets, homes = _known()
    text = secrets.sub(HIDDEN, text)
    for pattern in _CREDENTIALS:
        text = pattern.sub(_without_secret, text)
    return _OTHERS_HOME.sub(rf"\1{HIDDEN}", homes.sub("~", text))


def _without_secret(found: re.Match[str]) -> str:
    if _NO_SECRET.fullmatch(found["secret"]):
        return found[0]
    start, end = (place - found.start() for place in found.span("secret"))
    return found[0][:start] + HIDDEN + found[0][end:]


@cache
def _known() -> tuple[re.Pattern[str], re.Pattern[str]]:
    """The patterns of the secrets that were learnt, and of this user's home folder."""
    secrets = [
        re.escape(each) if len(each) >= _ANYWHERE else rf"(?<![^\W_]){re.escape(each)}(?![^\W_])"
        for each in sorted(_secrets, key=len, reverse=True)
    ]
    home = Path(os.path.expanduser("~"))  # noqa: PTH111, since Path.home raises if there is none
    spellings = set()
    for each in (home, home.resolve()) if home.is_absolute() and home.name else ():
        # A short one, such as /root, could also be a part of another path.
        start = _PATH_START if len(each.parts) < 3 else ""
        spellings |= {
            start + re.escape(x) for x in (str(each), each.as_posix(), repr(str(each))[1:-1])
        }
    homes = "|".join(sorted(spellings, key=len, reverse=True)) or "(?!)"
    return re.compile("|".join(secrets) or "(?!)"), re.compile(f"(?:{homes}){_NAME_END}")


learn_secrets()
