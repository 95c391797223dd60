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
    r"TOKEN(?!IZ)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|WEBHOOK|APIKEY"
    r"|(^|_)(PASS|PW|KEYS?|AUTH|AUTHORIZATION|COOKIE|DSN|LICEN[CS]E|PAT|SIGNATURE)(_|$)|_PWD$",
    re.IGNORECASE,
)
# The address of a private package index may have its token anywhere, as in its path.
_PRIVATE_ADDRESS = re.compile(r"INDEX|PROXY|FIND_LINKS|CHANNEL|REGISTRY", re.IGNORECASE)
_NO_SECRET = re.compile(r"true|false|none|null|auto|default|[-+\d.e]{,7}", re.IGNORECASE)
_LABEL = r"(?:passw(?:or)?d|passphrase|secret|credentials?|(?:api|access|secret|private)[-_]?key)"
_VALUE = r"""(?P<secret>(?<=")[^"\n]+|(?<=')[^'\n]+|[^\s"'&;,]+)"""
# In each of these, the group `secret` is the credential.
_CREDENTIALS = [
    re.compile(pattern)
    for pattern in (
        r"(?<!ssh)://(?P<secret>[^\s/\"']+)@",
        rf"(?i)(?<![a-z])(?:{_LABEL}|token|signature|sig(?==))=[\"']?{_VALUE}",
        rf"(?i)(?<![a-z])(?:{_LABEL}|[a-z]+[-_]token|token(?=[\"']))[\"']?: +[\"']?{_VALUE}",
        rf"(?:PASSWORD|TOKEN|[A-Z]_(?:PASS|PWD|KEY|PAT|AUTH))[\"']?(?:=|: +)[\"']?{_VALUE}",
        rf"(?i)--(?:[a-z]+-)*(?:{_LABEL}|token|pass) +[\"']?{_VALUE}",
        r"(?: -u| --user)[ =][\"']?[^\s:]+:(?P<secret>[^\s\"']+)",
        rf"(?i)(?:authorization[\"']?: *[\"']?(?:[a-z]+ )?|\bbearer ){_VALUE}",
        r"\b(?P<secret>(?:gh[opsur]_|github_pat_|glpat-|pypi-Ag|hf_|xox[abp]-)[\w-]{20,})",
    )
]
# Another machine's too, since a run may have been made on a cluster or by someone else.
_ANY_HOME = r"/(?:home|Users)/[\w.@-]*\w|[A-Za-z]:(?:\\\\?|/)Users(?:\\\\?|/)[\w.@-]*\w"

_secrets: set[str] = set()


def redacted(text: str) -> str:
    """The text with `***` for each credential, and `~` for each home folder."""
    return _redacted(text) if len(text) < 1000 else _redacted.__wrapped__(text)


def learn_secrets(*words: str) -> None:
    """Notes the secrets in the environment and in those words, to hide them wherever they occur."""
    found = {secret for text in (*words, *os.environ.values()) for secret in _credentials_in(text)}
    for name, value in os.environ.items():
        if is_secret_variable(name, value):
            found.update(line.strip() for line in value.splitlines())
    for secret in filter(_can_be_secret, found):
        # An error message or an address may show it escaped.
        _secrets.update([secret, repr(secret)[1:-1], quote(secret, safe="", errors="replace")])
        _secrets.update(filter(_can_be_secret, [unquote(secret)]))
    _known.cache_clear()
    _redacted.cache_clear()


def is_secret_variable(name: str, value: str) -> bool:
    if _PRIVATE_ADDRESS.search(name) and "://" in value:
        return True
    is_file = value.startswith(os.sep) and os.path.lexists(value)  # which only holds the secret
    return bool(_SECRET_NAME.search(name)) and not is_file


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
    return homes.sub("~", text)


def _without_secret(found: re.Match[str]) -> str:
    if _NO_SECRET.fullmatch(found["secret"]):  # such as a parameter named `sig`
        return found[0]
    start, end = (place - found.start() for place in found.span("secret"))
    return found[0][:start] + HIDDEN + found[0][end:]


@cache
def _known() -> tuple[re.Pattern[str], re.Pattern[str]]:
    """The patterns of the secrets that were learnt, and of home folders."""
    secrets = [
        re.escape(each) if len(each) >= _ANYWHERE else rf"(?<![^\W_]){re.escape(each)}(?![^\W_])"
        for each in sorted(_secrets, key=len, reverse=True)
    ]
    home = Path(os.path.expanduser("~"))  # noqa: PTH111, since Path.home raises if there is none
    own = {str(each) for each in (home, home.resolve()) if home.is_absolute() and each.name}
    homes = "|".join([*map(re.escape, sorted(own, key=len, reverse=True)), _ANY_HOME])
    # A home folder starts a path, also after a compiler's -I or -L.
    whole = rf"(?:(?<![\w.~*-])|(?<=-[IL]))(?:{homes})(?![\w-]|\.\w)"
    return re.compile("|".join(secrets) or "(?!)"), re.compile(whole)


learn_secrets()
