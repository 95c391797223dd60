"""Rewrites the checks in a model's text that Rumoca would drop without a word.

Among the equations, it keeps an assertion only if no `if` or `when` on a variable is around it,
and it never keeps terminate() or a function that is called only for its own assertions.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

# An assertion with this at the start of its message stands for something that is refused. It is
# in the flat model only if its class is used.
REFUSED = "odearena refuses: "

_TOKEN = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/)|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[\w.]+|[<>=]=|\S""",
    re.S,
)
_ENDS_A_BODY = (
    *("", "end", "else", "elseif", "elsewhen", "annotation"),
    *("equation", "algorithm", "public", "protected"),
)
_HARMLESS_CALLS = re.compile(r"connect|Connections\.\w+|(.*\.)?print")


class _Token(NamedTuple):
    text: str
    start: int
    is_spaced: bool  # from the one before


class _Check(NamedTuple):
    """An assertion, inside loops with these heads."""

    condition: str
    rest: str  # its other arguments
    loops: tuple[str, ...] = ()

    def __str__(self) -> str:
        text = f"assert({self.condition}, {self.rest}); "
        for head in reversed(self.loops):
            text = f"for {head} loop {text}end for; "
        return text


def with_checks_kept(text: str, variables: Collection[str]) -> str:
    """Each such check is repeated as a plain assertion before its statement, on the same line.

    `variables` are the last parts of the names of all that is no parameter or constant.
    """
    insertions = _Reader(text, {"time", *variables}).insertions()
    for start, added in sorted(insertions, reverse=True):
        text = text[:start] + added + text[start:]
    return text


class _Reader:
    """It reads text that has compiled, and so meets no syntax error."""

    def __init__(self, text: str, variables: set[str]) -> None:
        self._tokens = []
        end = 0
        for each in _TOKEN.finditer(text):
            if not each["comment"]:
                word = each[0].replace("\n", " ")
                self._tokens.append(_Token(word, each.start(), each.start() > end))
                end = each.end()
        self._tokens.append(_Token("", len(text), is_spaced=False))
        self._variables = variables
        self._at = 0
        self._insertions: list[tuple[int, str]] = []

    def insertions(self) -> list[tuple[int, str]]:
        while self._next:
            if self._take() == "equation":
                self._body(is_dropped=False)
        return self._insertions

    @property
    def _next(self) -> str:
        return self._tokens[self._at].text

    def _take(self) -> str:
        word = self._next
        self._at += bool(word)
        return word

    def _until(self, *ends: str) -> list[_Token]:
        """The tokens before the first of these that is outside all brackets and if-expressions."""
        tokens = []
        depth = 0
        open_ifs = 0
        while word := self._take():
            if not depth:
                if word in ends and not (word == "then" and open_ifs):
                    break
                open_ifs += (word in ("if", "elseif")) - (word == "then")
            depth += (word in "([{") - (word in ")]}")
            tokens.append(self._tokens[self._at - 1])
        return tokens

    def _body(self, *, is_dropped: bool) -> list[_Check]:
        """Its checks, if they are dropped here. Otherwise each statement sees to its own."""
        checks = []
        while self._next not in _ENDS_A_BODY:
            if self._next == "initial" and self._tokens[self._at + 1].text != "(":
                break
            start = self._tokens[self._at].start
            lost = self._statement(is_dropped=is_dropped)
            if is_dropped:
                checks += lost
            elif lost:
                self._insertions.append((start, "".join(map(str, lost))))
        return checks

    def _statement(self, *, is_dropped: bool) -> list[_Check]:
        if self._next == "for":
            self._take()
            head = _joined(self._until("loop"))
            checks = self._body(is_dropped=is_dropped)
            self._until(";")
            return [each._replace(loops=(head, *each.loops)) for each in checks]
        if self._next == "if":
            return self._if(is_dropped=is_dropped)
        if self._next == "when":
            has_checks = any(checks for _, checks in list(self._branches(is_dropped=True)))
            return [_refusal("a when-clause is not supported")] if has_checks else []
        return self._call(is_dropped=is_dropped)

    def _if(self, *, is_dropped: bool) -> list[_Check]:
        start = self._at
        kept = len(self._insertions)
        branches = list(self._branches(is_dropped=is_dropped))
        names = {part for tokens, _ in branches for each in tokens for part in each.text.split(".")}
        if not is_dropped and names & self._variables:
            self._at = start
            del self._insertions[kept:]
            return self._if(is_dropped=True)
        found = []
        earlier = ""
        for tokens, checks in branches:
            condition = _joined(tokens) or "true"
            for each in checks:
                guarded = f"({earlier}if {condition} then ({each.condition}) else true)"
                found.append(each._replace(condition=guarded))
            earlier += f"if {condition} then true else "
        return found

    def _branches(self, *, is_dropped: bool) -> Iterator[tuple[list[_Token], list[_Check]]]:
        while (word := self._take()) not in ("end", ""):
            condition = [] if word == "else" else self._until("then")
            yield condition, self._body(is_dropped=is_dropped)
        self._until(";")

    def _call(self, *, is_dropped: bool) -> list[_Check]:
        """Gives the checks of a call. An equation has none, and shows by an = outside brackets."""
        start = self._at
        words = [each.text for each in self._until("=", ";")]
        if self._tokens[self._at - 1].text == "=":
            self._until(";")
            return []
        if len(words) < 2 or words[1] != "(" or _HARMLESS_CALLS.fullmatch(words[0]):
            return []
        if words[0] == "terminate":
            return [_Check("false", '"terminate() ends the simulation here"')]
        if words[0] != "assert":
            cause = f"a call of {words[0]} without a result is not supported"
            return [_refusal(f"{cause}; write its assertions among the equations")]
        return [self._assertion(start + 2)] if is_dropped else []

    def _assertion(self, first: int) -> _Check:
        end = self._at
        self._at = first
        arguments = {}
        for position in ("condition", "message", "level"):
            match self._until(",", ")"):
                case [name, _Token(text="="), *value]:
                    arguments[name.text] = _joined(value)
                case value:
                    arguments[position] = _joined(value)
            if self._tokens[self._at - 1].text == ")":
                break
        self._at = end
        rest = (arguments[name] for name in ("message", "level") if name in arguments)
        return _Check(arguments["condition"], ", ".join(rest))


def _joined(tokens: list[_Token]) -> str:
    """As they are written, but on one line and without comments."""
    return "".join(f" {each.text}" if each.is_spaced else each.text for each in tokens)


def _refusal(cause: str) -> _Check:
    return _Check("false", f'"{REFUSED}{cause}"')
