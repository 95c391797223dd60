"""Rewrites a function's simple branches into calls of `predicates.py`, which need no further path.

Three kinds are simple: a conditional expression, an `if` whose sides only assign or append, and a
function that only assigns to its own names and returns. Any other branch is left as it is.
"""

import ast
import copy
import itertools
import linecache
import warnings
from collections import defaultdict
from functools import lru_cache
from types import CodeType

# The builtin name under which rewritten code finds the module `predicates`.
PREDICATES = "_odearena_predicates"

_MARK = "_odearena_branch"  # a keyword of each function that is added here
_OPERATORS: dict[type[ast.operator], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
}
# These mean something else inside a further function.
_BOUND_TO_THEIR_FUNCTION = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)


def with_merged_branches(code: CodeType) -> CodeType:
    """The rewritten code, or the same if its source is not to be had or has changed."""
    source = "".join(linecache.getlines(code.co_filename))
    return _rewritten(source, code.co_filename).get(code, code)


@lru_cache(maxsize=32)
def _rewritten(source: str, file: str) -> dict[CodeType, CodeType]:
    """The rewritten code of each function in a file, by the code that it has as it is written."""
    try:
        with warnings.catch_warnings(action="ignore"):
            before = _by_place(compile(source, file, "exec", dont_inherit=True))
            tree = ast.fix_missing_locations(_Rewriter().visit(ast.parse(source)))
            after = _by_place(compile(tree, file, "exec", dont_inherit=True))
    except SyntaxError:
        return {}
    return {
        old: new
        for place in before
        if len(before[place]) == len(after[place])
        for old, new in zip(before[place], after[place], strict=True)
        if old.co_freevars == new.co_freevars
    }


def _by_place(module: CodeType) -> dict[tuple[str, int], list[CodeType]]:
    """The code of the user's own functions, by their names and first lines."""
    places = defaultdict(list)

    def visit(code: CodeType) -> None:
        if _MARK not in code.co_varnames:
            places[code.co_name, code.co_firstlineno].append(code)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                visit(constant)

    visit(module)
    return places


def _statement(template: str, at: ast.AST, **parts: ast.expr) -> ast.stmt:
    """The template's statement, on the line of `at`, with the parts in place of their names."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return parts.get(node.id, node)

    (statement,) = ast.parse(template).body
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    filled: ast.stmt = Filler().visit(statement)
    return filled


def _can_move(node: ast.AST) -> bool:
    """Whether it means the same inside a further function."""
    return not any(
        isinstance(part, _BOUND_TO_THEIR_FUNCTION)
        or (isinstance(part, ast.Name) and part.id in ("super", "locals"))
        for part in ast.walk(node)
    )


def _only_computes(statement: ast.stmt) -> bool:
    """Whether it does no more than to assign to names, to branch, to return and to raise."""
    match statement:
        case ast.If():
            return all(map(_only_computes, statement.body + statement.orelse))
        case ast.Assign():
            stored = [part for target in statement.targets for part in ast.walk(target)]
            return not any(isinstance(part, ast.Subscript | ast.Attribute) for part in stored)
        case ast.Expr():
            return isinstance(statement.value, ast.Constant)
    return isinstance(statement, ast.Return | ast.Raise | ast.Assert | ast.Pass)


def _only_assigns(statement: ast.stmt) -> bool:
    match statement:
        case ast.If():
            return all(map(_only_assigns, statement.body + statement.orelse))
        case ast.Assign(targets=[ast.Name() | ast.Subscript()]):
            return True
        case ast.AugAssign(target=ast.Name() | ast.Subscript()):
            return type(statement.op) in _OPERATORS
    return isinstance(statement, ast.Pass)


def _appended(statements: list[ast.stmt]) -> tuple[str, ast.expr] | None:
    """The list and the value, if the statements append one value to it whatever their branch."""
    match statements:
        case [ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [value], []))]:
            return name, value
        case [ast.If(test, body, orelse) as branch]:
            if_true = _appended(body)
            if_false = _appended(orelse)
            if if_true and if_false and if_true[0] == if_false[0]:
                return if_true[0], ast.copy_location(
                    ast.IfExp(test, if_true[1], if_false[1]), branch
                )
    return None


def _without_continue(body: list[ast.stmt]) -> list[ast.stmt]:
    """What follows an `if` that ends in `continue` becomes its `else`."""
    for k, statement in enumerate(body):
        match statement:
            case ast.If(test, [*before, ast.Continue() as last], []):
                skipping = [*before, ast.copy_location(ast.Pass(), last)]
                branch = ast.If(test, skipping, _without_continue(body[k + 1 :]))
                return [*body[:k], ast.copy_location(branch, statement)]
    return body


def _loaded(target: ast.expr) -> ast.expr:
    """The expression that reads what an assignment to the target would replace."""
    assert isinstance(target, ast.Name | ast.Subscript)
    loaded = copy.deepcopy(target)
    loaded.ctx = ast.Load()
    return loaded


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._numbers = itertools.count()

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        has_branch = any(isinstance(statement, ast.If) for statement in node.body)
        is_pure = all(map(_only_computes, node.body)) and _can_move(node)
        returns_early = any(
            isinstance(part, ast.Return) for early in node.body[:-1] for part in ast.walk(early)
        )
        if not (has_branch and is_pure and (returns_early or isinstance(node.body[-1], ast.If))):
            return self.generic_visit(node)
        self.generic_visit(node)
        arguments = node.args
        given = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
        given += filter(None, [arguments.vararg, arguments.kwarg])
        names = "".join(f"{argument.arg}, " for argument in given)
        inner = _statement(f"def _odearena_body({names}{_MARK}=None): pass", node)
        assert isinstance(inner, ast.FunctionDef)
        inner.body = node.body
        node.body = [inner, _statement(f"return {PREDICATES}.value(_odearena_body, {names})", node)]
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        node.body = _without_continue(node.body)
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        if not _can_move(node):
            return node
        call = _statement(f"{PREDICATES}.value(lambda {_MARK}=None: CHOICE)", node, CHOICE=node)
        assert isinstance(call, ast.Expr)
        return call.value

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        if not _can_move(node):
            return self.generic_visit(node)
        appended = _appended([node])
        if appended:
            name, value = appended
            return _statement(f"{name}.append(VALUE)", node, VALUE=self.visit(value))
        if _only_assigns(node):
            return self._on_side(f"{PREDICATES}.EVERYWHERE", [node])
        return self.generic_visit(node)

    def _on_side(self, side: str, statements: list[ast.stmt]) -> list[ast.stmt]:
        """The statements, so changed that they assign only where that side is taken."""
        changed: list[ast.stmt] = []
        for statement in statements:
            if isinstance(statement, ast.If):
                changed += self._both_sides(side, statement)
            elif isinstance(statement, ast.Assign | ast.AugAssign):
                changed.append(self._assignment(side, statement))
            else:
                changed.append(statement)
        return changed

    def _both_sides(self, outer: str, branch: ast.If) -> list[ast.stmt]:
        if_true = f"_odearena_side_{next(self._numbers)}"
        if_false = f"_odearena_side_{next(self._numbers)}"
        template = f"{if_true}, {if_false} = {outer}.sides(lambda {_MARK}=None: TEST)"
        changed = [_statement(template, branch, TEST=self.visit(branch.test))]
        for side, statements in ((if_true, branch.body), (if_false, branch.orelse)):
            if statements:
                block = ast.If(ast.Name(side, ast.Load()), self._on_side(side, statements), [])
                changed.append(ast.copy_location(block, branch))
        return changed

    def _assignment(self, side: str, statement: ast.Assign | ast.AugAssign) -> ast.stmt:
        if isinstance(statement, ast.Assign):
            (target,) = statement.targets
            call = f"assigned(VALUE, lambda {_MARK}=None: OLD"
        else:
            target = statement.target
            call = f"updated({_OPERATORS[type(statement.op)]!r}, OLD, VALUE"
        template = f"TARGET = {side}.{call}, is_entry={isinstance(target, ast.Subscript)})"
        value = self.visit(statement.value)
        return _statement(template, statement, TARGET=target, OLD=_loaded(target), VALUE=value)
