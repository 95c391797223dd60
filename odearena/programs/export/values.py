"""Writes the objects that a row times as Python that makes them again, with their data."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import partial
from itertools import groupby
from types import ModuleType
from typing import Any

import numpy as np

from odearena.programs.export.bundle import Bundle, ProgramSection
from odearena.programs.export.definitions import Import
from odearena.programs.export.expressions import (
    LONGEST_LISTED,
    Call,
    Datum,
    Expression,
    Text,
    Varying,
    is_range,
    is_uniform,
    laid_out,
    literal,
    merged,
)


class Values:
    """Turns values into expressions, and those into the assignments of a bundle."""

    def __init__(self, bundle: Bundle, substitute: Callable[[Any], Any], data_file: str) -> None:
        """`substitute` may swap a dataclass for another. Without a `data_file`, all is listed."""
        self.arrays: dict[str, np.ndarray] = {}  # for the data file
        self._bundle = bundle
        self._substitute = substitute
        self._data_file = data_file
        self._known: dict[int, tuple[Any, Expression]] = {}
        self._stored: dict[Datum, str] = {}

    def expression(self, value: Any, label: str) -> Expression:
        """Gives the expression that makes a value. `label` is what its owner calls it."""
        if id(value) not in self._known:  # the value is kept, so that its id stays its own
            self._known[id(value)] = (value, self._expression(value, label))
        return self._known[id(value)][1]

    def _expression(self, value: Any, label: str) -> Expression:
        if value is None:
            return Text("None")
        if isinstance(value, Enum):
            return Text(f"{self._bundle.name_of(type(value))}[{literal(value.name)}]")
        if type(value) in (bool, int, float, str, np.ndarray) or isinstance(value, np.generic):
            return Datum.of(value, label)
        if isinstance(value, slice):
            return Text(repr(value))
        if isinstance(value, partial):
            opening = f"{self._bundle.imported(Import('functools', 'partial'))}("
            return self._call(opening, (value.func, *value.args), value.keywords, label)
        if inspect.ismethod(value):
            self._bundle.used_members.add(value.__name__)
            owner = self.expression(value.__self__, label)
            # In plain brackets, an owner that takes several lines would become a tuple.
            return Call("getattr(", (("", owner), ("", Text(literal(value.__name__)))), ")")
        if inspect.isfunction(value) and hasattr(value, "source"):
            return Text(self._printed(value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._instance(self._substitute(value), label)
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return self._call(f"{self._bundle.name_of(type(value))}(", (), value._asdict(), label)
        if type(value) in (list, tuple, dict):
            return self._collection(value, label)
        return Text(self._bundle.name_of(value))

    def _call(
        self, opening: str, arguments: Iterable[Any], keywords: dict[str, Any], label: str
    ) -> Call:
        items = [("", self.expression(argument, label)) for argument in arguments]
        items += [(f"{name}=", self.expression(value, name)) for name, value in keywords.items()]
        return Call(opening, tuple(items), ")")

    def _instance(self, instance: Any, label: str) -> Call:
        kind = type(instance)
        keywords = {
            field.name: getattr(instance, field.name)
            for field in dataclasses.fields(instance)
            if field.init and self._bundle.keeps(kind, field.name)
            if field.default is not None or getattr(instance, field.name) is not None
        }
        call = self._call(f"{self._bundle.name_of(kind)}(", (), keywords, label)
        return dataclasses.replace(call, variable=label.upper())

    def _collection(self, collection: Any, label: str) -> Expression:
        if isinstance(collection, dict):
            self._bundle.used_members.update(key for key in collection if isinstance(key, str))
            pairs = ((f"{literal(k)}: ", self.expression(v, label)) for k, v in collection.items())
            return Call("{", tuple(pairs), "}")
        kinds = {type(entry) for entry in collection}
        is_flat = len(kinds) == 1 and kinds <= {int, float, str}
        if isinstance(collection, list) and is_flat and len(collection) > LONGEST_LISTED:
            return Datum.of(np.array(collection), label, is_list=True)
        items = tuple(("", self.expression(entry, label)) for entry in collection)
        if isinstance(collection, list):
            return Call("[", items, "]")
        return Call("(", items, ",)" if len(items) == 1 else ")")

    def _printed(self, function: Any) -> str:
        """Adds one of the model's functions. Two with the same text and constants become one."""
        used = {}
        for name, value in function.__globals__.items():
            if name == "__builtins__" or not re.search(rf"\b{name}\b", function.source):
                continue
            if isinstance(value, ModuleType):
                used[name] = self._bundle.module(value, name)
            else:
                used[name] = self.variable(name, self.expression(value, name))
        name = self._bundle.claim(function.__name__, (function.source, *used.items()))
        if name not in self._bundle.definitions:
            self._bundle.define(
                name, function.source, ProgramSection.MODEL, lambda x: used.get(x, x)
            )
        return name

    def folded(self, values: Sequence[Any], label: str) -> Expression:
        """Gives the expression of a list, in which objects of one kind are made in a loop."""
        items: list[tuple[str, Expression]] = []
        expressions = [self.expression(value, label) for value in values]
        for _, group in groupby(expressions, key=lambda each: getattr(each, "form", None)):
            run = list(group)
            if len(run) == 1:
                items.append(("", run[0]))
                continue
            loop = Call("[", (("", merged(run)),), f" for k in range({len(run)})]")
            if len(run) == len(values):
                return loop
            items.append(("*", loop))
        return Call("[", tuple(items), "]")

    def variable(self, wanted: str, expression: Expression) -> str:
        """Gives the name of a variable with that value. Equal expressions share one."""
        if isinstance(expression, Text) and expression.text.isidentifier():
            return expression.text
        name = self._bundle.claim(wanted, expression)
        if name not in self._bundle.definitions:
            self.assign(name, expression)
        return name

    def assign(self, name: str, expression: Expression) -> None:
        if isinstance(expression, Call):
            expression = dataclasses.replace(expression, variable="")
        self._define(name, laid_out(self._written(expression), f"{name} = "), ProgramSection.DATA)

    def _define(self, name: str, text: str, section: ProgramSection) -> None:
        if "np." in text:
            self._bundle.imported(Import("numpy", "", "np"))
        self._bundle.define(name, text, section, lambda used: used, uses_members=False)

    def _written(self, expression: Expression) -> Text | Call:
        """Gives it with names for the objects that are made once, and with its data written out."""
        match expression:
            case Call(variable=""):
                items = tuple((prefix, self._written(item)) for prefix, item in expression.items)
                return dataclasses.replace(expression, items=items)
            case Call():
                return Text(self.variable(expression.variable, expression))
            case Datum():
                return Text(self._datum(expression))
            case Varying():
                return self._varying(expression.options)
        return expression

    def _datum(self, datum: Datum) -> str:
        value = datum.value
        if isinstance(value, str) and "\n" in value and re.fullmatch(r"[\n !#-\[\]-~]*", value):
            # Such a text is the model in a library's own language, and has no quote or backslash.
            name = self._bundle.claim(datum.label.upper(), datum)
            self._define(name, f'{name} = """\\\n{value}"""', ProgramSection.MODEL)
            return name
        if not isinstance(value, np.ndarray):
            return literal(value)
        suffix = ".tolist()" if datum.is_list else ""
        if is_uniform(value) or is_range(value):
            return literal(value) + suffix
        if self._data_file and value.size > LONGEST_LISTED:
            if datum not in self._stored:
                self._stored[datum] = self._store(datum.label, {"": value})
            return f'{self._data()}["{self._stored[datum]}"]{suffix}'
        return literal(value.tolist() if datum.is_list else value)

    def _varying(self, options: Sequence[Expression]) -> Text | Call:
        """Gives the k-th of the options, with their data or the choice between them in the file."""
        data = [option for option in options if isinstance(option, Datum)]
        kinds = {(type(datum.value), datum.is_list) for datum in data}
        if len(data) < len(options) or len(kinds) > 1:
            distinct = list(dict.fromkeys(options))
            items = tuple(("", self._written(option)) for option in distinct)
            if len(distinct) == len(options):
                return Call("[", items, "][k]")
            choice = np.array([distinct.index(option) for option in options])
            return Call(
                "[", items, f'][{self._data()}["{self._store("choice", {"": choice})}"][k]]'
            )
        values = [datum.value for datum in data]
        if not isinstance(values[0], np.ndarray):
            key = self._store(data[0].label, {"": np.array(values)})
            return Text(f'{self._data()}["{key}"].item(k)')
        key = self._store(data[0].label, {f"_{k}": value for k, value in enumerate(values)})
        return Text(f'{self._data()}[f"{key}_{{k}}"]{".tolist()" if data[0].is_list else ""}')

    def _store(self, label: str, arrays: dict[str, np.ndarray]) -> str:
        """Puts arrays into the data file under one new key and its suffix, and gives the key."""
        stem = re.sub("[^a-z0-9]+", "_", label.lower())
        key = stem
        number = 1
        while any(key + suffix in self.arrays for suffix in arrays):
            number += 1
            key = f"{stem}{number}"
        self.arrays |= {key + suffix: array for suffix, array in arrays.items()}
        return key

    def _data(self) -> str:
        name = self._bundle.claim("DATA", "the data file")
        path = self._bundle.imported(Import("pathlib", "Path"))
        text = f"{name} = dict(np.load({path}(__file__).with_name({literal(self._data_file)})))"
        self._define(name, text, ProgramSection.DATA)
        return name
