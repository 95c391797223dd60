"""Puts the program together: a backend's template, the model's functions, and the data."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from odearena.base.errors import InputError, UnsupportedError
from odearena.model.casadi_model import symbol_kind
from odearena.model.experiment import Experiment
from odearena.model.graph import Graph
from odearena.model.guard import guard_branches
from odearena.model.likelihood import Likelihood
from odearena.model.model import parameter_nodes
from odearena.model.problem import Problem
from odearena.model.timed_switches import timed_switches
from odearena.programs.contract import Backend, Settings
from odearena.programs.export.dialects import CasadiWriter, FloatsWriter
from odearena.programs.export.literals import literal, wrapped
from odearena.programs.export.names import Names
from odearena.programs.export.source import Writer
from odearena.programs.objective import has_distinct_times
from odearena.programs.stack import Stack, as_slice, stacked

_LIBRARIES = {"jax": "jnp", "torch": "torch", "numpy": "np"}


def obstacle(problem: Problem) -> str:
    """Why no backend has a program for it, if that is so."""
    is_timed = timed_switches(problem.model, problem.experiments[0]) is not None
    return "its rate jumps at a fitted time, which no exported program follows" * is_timed


def program_text(
    problem: Problem,
    backend: Backend,
    settings: Settings,
    flags: dict[str, str],
    threads: int | None,
) -> str:
    """`flags` are the variables to set before the library starts. None is for all cores."""
    if cause := obstacle(problem):
        raise InputError(f"{problem.name}: {cause}")
    program = _Program(problem, backend, settings)
    folder = resources.files("odearena.programs.export") / "templates"
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (folder / name).read_text("utf-8")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return templates.get_template(f"{program.call['template']}.py.jinja").render(
        program.facts(), backend=backend, settings=settings, flags=flags, threads=threads
    )


class _Program:
    def __init__(self, problem: Problem, backend: Backend, settings: Settings) -> None:
        self._problem, self._model = problem, problem.model
        self._parts, self.call = _parts(problem, backend, settings)
        if not all(has_distinct_times(each, settings) for each in self._parts):
            raise InputError(f"{problem.name}: {settings.dtype} cannot tell the times apart")
        self._is_casadi, self._xp = self.call["template"] == "casadi", _LIBRARIES[backend.framework]
        if self._is_casadi:  # it maps over the members, however few
            self._parts = [e if isinstance(e, Stack) else stacked([e]) for e in self._parts]
        self._graph = Graph(self._model.nodes)
        self._names = Names(self._model.names)
        self._is_stacked = isinstance(self._parts[0], Stack)
        self._is_mapped = self._is_stacked and self.call.get("vmap", self._is_casadi)
        self._has_places = self._parts[0].places is not None

    def facts(self) -> dict[str, Any]:
        functions, split = self._functions()
        return self.call | {
            "model": "\n\n\n".join(functions),
            "split": split,
            "data": "\n".join(self._data()),
            "likelihood": self._problem.is_likelihood,
            "priors": bool(self._problem.priors),
            "stacked": self._is_stacked,
            "mapped": self._is_mapped,
            "has_places": self._has_places,
            "has_inputs": self._model.has_inputs,
            "has_events": self._model.events is not None,
            "ramps": any(each.slopes.any() for each in self._parts),
            "segments": max(len(each.levels) for each in self._parts),
            "is_scalar": self._model.is_scalar,
            "states": len(self._model.states),
            "parameters": len(self._model.parameters),
            "symbols": symbol_kind(self._model),
        }

    def _functions(self) -> tuple[list[str], str]:
        """And what the rate takes for p."""
        model, graph, own_p = self._model, self._graph, ["p"] * self._has_places * self._is_stacked
        is_batch = (self._is_stacked and not self._is_mapped) or self.call["template"] == "torchode"
        in_solve = ["y", "u", *own_p, *["t"] * self.call.get("own_times", False)] * is_batch
        rate = self._guarded(model.rate_nodes)
        parts, split, found = parameter_nodes(graph, rate), "p", []
        if self._is_casadi or "p" in in_solve:
            parts = []
        elif any(map(graph.shape, parts)):
            writer = Writer(graph, self._names, self._xp)
            found, split = [writer.function("split(p)", parts, as_tuple=True)], "split(p)"
        else:
            parts = []
        if self._xp == "np" and model.is_scalar and not (is_batch or self._is_casadi):
            writer, split = FloatsWriter(graph, self._names, "math"), "p.tolist()"
            found.append(self._writer([]).function("rate_in_numpy(t, y, u, p)", rate))
        else:
            writer = self._writer(in_solve, parts)
        found.append(writer.function("rate(t, y, u, p)", rate))
        others = {
            "initial(t, u, p)": (model.initial_nodes, ["u", "t", *own_p] * self._is_stacked),
            "jump(t, y, u, p)": (model.jump_nodes, [*in_solve, "t"] * is_batch),
            "residuals(t, y, u, p, readings, weights)": (
                self._residuals(),
                ["y", "t", "u", "readings", "weights", *own_p],
            ),
        }
        for head, (roots, leading) in others.items():
            if roots:
                found.append(self._writer(leading).function(head, self._guarded(roots)))
        return found, split

    def _writer(self, leading: Sequence[str], parts: Sequence[int] = ()) -> Writer:
        if self._is_casadi:
            return CasadiWriter(self._graph, self._names, "ca")
        return Writer(self._graph, self._names, self._xp, leading, parts)

    def _guarded(self, roots: Sequence[int]) -> list[int]:
        graph = self._graph
        return guard_branches(
            graph, [graph.concatenate(roots)] if graph.has_arrays(roots) else roots
        )

    def _residuals(self) -> list[int]:
        """Data without gaps need no test for one."""
        graph, is_whole = self._graph, all(each.weights.all() for each in self._parts)
        return graph.rewrite(
            self._model.residual_nodes,
            lambda node, _: (
                graph.constant(1) if is_whole and graph.nodes[node].op == "weights" else None
            ),
        )

    def _data(self) -> Iterator[str]:
        problem, library = self._problem, "torch" if self._xp == "torch" else "np"
        each = problem.parameters
        about = {
            "PROBLEM": problem.name,
            "NAMES": [parameter.name for parameter in each],
            "GUESS": problem.guess,
            "LOWER": problem.bounds[0],
            "UPPER": problem.bounds[1],
            "LOG": np.array([parameter.log for parameter in each]),
            "SIZES": problem.sizes,
        }
        about |= self.call.get("constants", {}) | _of_likelihood(problem)
        yield from (wrapped(f"{name.upper()} = {literal(value)}") for name, value in about.items())
        for name, value in self._names.constants.items():
            yield wrapped(f"{name} = {literal(value, library)}")
        yield "EXPERIMENTS = ["
        for part in self._parts:
            yield "    SimpleNamespace("
            for name, value in self._fields(part).items():
                yield wrapped(f"{name}={literal(value, library)},", indent=8)
            yield "    ),"
        yield "]"

    def _fields(self, part: Experiment) -> dict[str, Any]:
        used = self._graph.depends_on(self._model.residual_nodes) | {*"tu" * self._is_casadi}
        times, tables = part.times[part.rows], self.call["tables"]
        if isinstance(part, Stack) and self.call.get("vmap"):
            found = _stacked_trees([tables(part.member(b)) for b in range(part.size)])
        else:
            found = tables(part)
        fields = {
            "t0": np.asarray(part.times[0]),
            "u0": part.inputs[0],
            "tables": found,
            "rows": part.rows.tolist() if self._is_casadi else as_slice(part.rows),
            "t": times.reshape(len(times), *[-1] * self._is_stacked) if "t" in used else None,
            "u": part.inputs[part.rows] if "u" in used else None,
            "readings": part.readings,
            "weights": part.weights / self._problem.reading_count,
        }
        return fields | {"places": part.places} if self._has_places else fields


def _of_likelihood(problem: Problem) -> dict[str, Any]:
    if not (likelihood := Likelihood.of(problem)):
        return {}
    names, constant = [each.name for each in problem.parameters], likelihood.of_backend(0.0)
    priors = []
    for name, prior in problem.priors.items():
        constant += prior.log_mass + (
            math.log(prior.b - prior.a) if prior.family == "uniform" else 0
        )
        priors.append((names.index(name), *prior.in_scipy, prior.log_unit, prior.is_of_x))
    return {"READINGS": likelihood.count, "CONSTANT": constant} | (
        {"PRIORS": priors} if priors else {}
    )


def _parts(
    problem: Problem, backend: Backend, settings: Settings
) -> tuple[list[Experiment], dict[str, Any]]:
    """One stack of all experiments if the backend takes that, and how it is called."""
    assert backend.program
    if len(problem.experiments) > 1:
        with suppress(UnsupportedError):
            stack = stacked(problem.experiments)
            return [stack], backend.program(problem.model, stack, replace(settings, shared=True))
    return [*problem.experiments], backend.program(problem.model, problem.experiments[0], settings)


def _stacked_trees(trees: list[Any]) -> Any:
    if isinstance(trees[0], np.ndarray):
        return np.stack(trees)
    return type(trees[0])(_stacked_trees([*each]) for each in zip(*trees, strict=True))
