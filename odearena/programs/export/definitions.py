"""Reads the top-level definitions of a module from its source, and trims them for a program."""

import ast
import importlib.util
import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache, lru_cache
from typing import NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SECTION = re.compile(r"\n\n *(Args|Attributes|Returns):\n")


class Import(NamedTuple):
    """`import module`, or `from module import member`, with an alias if it has one."""

    module: str
    member: str = ""
    alias: str = ""

    @property
    def name(self) -> str:
        """The name that it binds."""
        return self.alias or self.member or self.module.partition(".")[0]


class Use(NamedTuple):
    """A place at which a definition uses a global name."""

    node: ast.Name
    is_eager: bool  # the name is needed as the definition is run, and not only when it is called


class Parsed(NamedTuple):
    """A definition without its own imports, since a program has those at the top."""

    text: str
    statement: ast.stmt
    imports: list[Import]
    uses: list[Use]
    local_names: set[str]  # which no global that it uses may be given
    member_names: set[str]  # by which it may reach a field or a method of some object


@cache
def top_level(module: str) -> dict[str, list[str | Import]]:
    """Gives what binds each of a module's global names: its imports, or its definitions' texts.

    Imports that are only for type checkers count too, since a program has no reason to avoid them.
    """
    source = inspect.getsource(importlib.import_module(module))
    lines = source.split("\n")
    bindings: dict[str, list[str | Import]] = {}
    statements = ast.parse(source).body
    for statement in statements:
        if isinstance(statement, ast.If) and ast.unparse(statement.test).endswith("TYPE_CHECKING"):
            statements.extend(statement.body)
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            for entry in _imports(statement, module):
                bindings.setdefault(entry.name, []).append(entry)
        else:
            first = _first_line(statement, lines)
            text = "\n".join(lines[first - 1 : statement.end_lineno])
            for name in _bound_in([statement]):
                bindings.setdefault(name, []).append(text)
    return bindings


def _imports(statement: ast.Import | ast.ImportFrom, module: str) -> list[Import]:
    if isinstance(statement, ast.Import):
        return [Import(alias.name, "", alias.asname or "") for alias in statement.names]
    origin = statement.module or ""
    if statement.level:
        package = importlib.import_module(module).__package__
        origin = importlib.util.resolve_name("." * statement.level + origin, package)
    return [Import(origin, alias.name, alias.asname or "") for alias in statement.names]


def _first_line(statement: ast.stmt, lines: list[str]) -> int:
    """Gives the number of its first line, with its decorators and the comment just above."""
    first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
    while first > 1 and lines[first - 2].lstrip().startswith("#"):
        first -= 1
    return first


def _without(text: str, statements: Collection[ast.stmt]) -> str:
    """Removes whole statements, and the empty lines that this would leave in odd places."""
    lines = text.split("\n")
    dropped: set[int] = set()
    for statement in statements:
        dropped.update(range(_first_line(statement, lines), (statement.end_lineno or 0) + 1))
    kept: list[str] = []
    for number, line in enumerate(lines, start=1):
        follows_a_gap = not line and number - 1 in dropped
        is_spare = follows_a_gap and (not kept[-1] or kept[-1].endswith((":", '"""')))
        if number not in dropped and not is_spare:
            kept.append(line)
    return "\n".join(kept).rstrip()


@cache
def dataclass_members(text: str) -> frozenset[str]:
    """Gives the names of a dataclass's fields and methods, and none for any other definition."""
    (definition,) = ast.parse(text).body
    if not isinstance(definition, ast.ClassDef):
        return frozenset()
    decorators = [ast.unparse(decorator) for decorator in definition.decorator_list]
    is_dataclass = any(decorator.startswith("dataclass") for decorator in decorators)
    return frozenset(_bound_in(definition.body) if is_dataclass else ())


@cache
def without_members(text: str, names: frozenset[str]) -> str:
    """Removes the fields and methods of a class that have those names."""
    (definition,) = ast.parse(text).body
    assert isinstance(definition, ast.ClassDef)
    return _without(text, [member for member in definition.body if _bound_in([member]) & names])


@cache
def with_short_docstrings(text: str) -> str:
    """Cuts the sections on arguments and attributes, since some of those may have been left out."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            whole = ast.get_docstring(node, clean=False) or ""
            if section := _SECTION.search(whole):
                summary = whole[: section.start()].partition("\n\n")[0]
                text = text.replace(f'"""{whole}"""', f'"""{summary}"""')
    return re.sub(r" *# type: ignore\[[a-z, -]+\]", "", text)


@lru_cache(maxsize=1024)
def parsed(text: str, module: str) -> Parsed:
    """Takes the imports out of a definition's functions, and finds the names that it uses."""
    statements = [
        statement
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.FunctionDef)
        for statement in node.body
        if isinstance(statement, ast.Import | ast.ImportFrom) and statement.lineno > node.lineno
    ]
    imports = [entry for statement in statements for entry in _imports(statement, module)]
    text = _without(text, statements)
    tree = ast.parse(text)
    uses = list(_global_uses(tree))
    names = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    names |= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    local_names = names - {use.node.id for use in uses}
    return Parsed(text, tree.body[0], imports, uses, local_names, set(_member_names(tree)))


def _bound_in(nodes: Collection[ast.AST]) -> set[str]:
    """Gives the names that these nodes bind in their own scope."""
    names = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif not isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
            if isinstance(node, ast.ExceptHandler) and node.name:
                names.add(node.name)
            waiting.extend(ast.iter_child_nodes(node))
    return names


def _global_uses(tree: ast.Module) -> Iterator[Use]:
    """Gives every place at which the code reads or binds a global name, in the text's order."""
    # Each entry has a node, the names of the functions around it, and those of a class around it.
    none: frozenset[str] = frozenset()
    waiting: list[tuple[ast.AST, frozenset[str], frozenset[str], bool]] = [(tree, none, none, True)]
    while waiting:
        node, local, members, is_eager = waiting.pop()
        children = [(child, local, members, is_eager) for child in ast.iter_child_nodes(node)]
        if isinstance(node, ast.Name) and node.id not in local and node.id not in members:
            yield Use(node, is_eager)
        elif isinstance(node, _FUNCTIONS):
            body = node.body if isinstance(node.body, list) else [node.body]
            arguments = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
            inside = local | arguments | _bound_in(body)
            children = [entry for entry in children if entry[0] not in body]
            children += [(child, inside, none, False) for child in body]
        elif isinstance(node, _COMPREHENSIONS):
            inside = local | _bound_in([generator.target for generator in node.generators])
            children = [(child, inside, members, is_eager) for child, *_ in children]
        elif isinstance(node, ast.ClassDef):
            children = [entry for entry in children if entry[0] not in node.body]
            earlier = none
            for child in node.body:
                own = _bound_in([child]) if isinstance(child, ast.AnnAssign | ast.Assign) else none
                children.append((child, local, earlier | own, is_eager))
                earlier |= _bound_in([child])
        waiting.extend(reversed(children))


def _member_names(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def renamed(source: Parsed, names: Mapping[str, str]) -> str:
    """Gives the global names of a definition, and so its own name too, their new spellings."""
    lines = [line.encode() for line in source.text.split("\n")]  # the tree counts columns in bytes
    places = [(use.node.lineno, use.node.col_offset, use.node.id) for use in source.uses]
    definition = source.statement
    if isinstance(definition, ast.FunctionDef | ast.ClassDef):
        keyword = re.match(rb"(def|class) +", lines[definition.lineno - 1])
        assert keyword
        places.append((definition.lineno, keyword.end(), definition.name))
    for number, column, old in sorted(places, reverse=True):
        line = lines[number - 1]
        end = column + len(old.encode())
        if line[column:end] == old.encode():
            lines[number - 1] = line[:column] + names.get(old, old).encode() + line[end:]
    return b"\n".join(lines).decode()
