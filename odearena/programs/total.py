"""From the experiments' sums of squares to the problem's loss. Exported programs hold this code."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from odearena.model.arrays import Array, Indices
from odearena.model.codegen import Framework, Function, generate
from odearena.model.derivative import push_forward
from odearena.model.experiment import Experiment
from odearena.model.graph import Graph
from odearena.model.guard import guard_branches
from odearena.model.likelihood import Likelihood
from odearena.model.printing.casadi_dialect import CasadiPrinter
from odearena.model.printing.names import Labels
from odearena.model.priors import Prior
from odearena.model.problem import Problem


def summed(parts: Iterable[tuple[Experiment, Function, Any]], p: Array) -> tuple[Any, Array]:
    """Adds up the losses and gradients that each part's function gives for its own p and data."""
    total = 0.0
    gradient = np.zeros(p.shape)
    for experiment, loss_and_gradient, data in parts:
        loss, slopes = loss_and_gradient(experiment.own(p), data)
        total += loss
        gradient += experiment.among(slopes, p.shape[-1])
    return total, gradient


@dataclass(frozen=True, eq=False)
class Posterior:
    """Turns the mean square of the residuals into the negative log-likelihood, with any priors.

    Where sigma is fitted, a residual's square already holds 2 log(sigma).
    """

    scale: float
    constant: float
    prior_terms: Callable[[Array], Array] | None = None  # gives each one, and then each one's slope
    places: Indices | None = None  # of the parameters that have a prior

    def __call__(self, p: Array, mean: float, gradient: Array) -> tuple[float, Array]:
        loss = self.scale * mean + self.constant
        gradient = self.scale * gradient
        if self.prior_terms:
            terms, slopes = self.prior_terms(p).reshape(2, -1)
            loss += terms.sum()
            gradient[self.places] += slopes
        return loss, gradient


def posterior_of(problem: Problem, likelihood: Likelihood) -> Posterior:
    scale = likelihood.count / 2
    constant = likelihood.of_backend(0.0)
    graph = Graph()
    terms = _prior_terms(graph, problem)
    if not terms:
        return Posterior(scale, constant)
    # Each term depends on one parameter, so one sweep gives all the slopes.
    slopes = push_forward(graph, list(terms.values()), lambda _: graph.constant(1))
    roots = [*terms.values(), *slopes]
    function = generate(graph, roots, "p", "numpy", name="prior_terms", labels=_labels(problem))
    return Posterior(scale, constant, function, np.array(list(terms)))


def printed_prior(problem: Problem, dialect: Framework | Literal["casadi"]) -> Function:
    """Prints minus the log of the priors, which is infinite outside their parameters' bounds."""
    graph = Graph()
    infinite = graph.constant(math.inf)
    total = graph.constant(0)
    for place, term in _prior_terms(graph, problem).items():
        parameter = problem.parameters[place]
        x = graph.variable("p", place)
        if parameter.lower > -math.inf:
            is_below = graph.apply("less", x, graph.constant(parameter.lower))
            term = graph.apply("where", is_below, infinite, term)
        if parameter.upper < math.inf:
            is_above = graph.apply("less", graph.constant(parameter.upper), x)
            term = graph.apply("where", is_above, infinite, term)
        total = graph.apply("add", total, term)
    labels = _labels(problem)
    if dialect == "casadi":
        printer = CasadiPrinter(graph, "p", name="prior", labels=labels)
        return printer.compile(guard_branches(graph, [total]))
    return generate(graph, [total], "p", dialect, name="prior", labels=labels)


def _labels(problem: Problem) -> Labels:
    return Labels(entries={"p": [parameter.name for parameter in problem.parameters]})


def _prior_terms(graph: Graph, problem: Problem) -> dict[int, int]:
    """Gives the node of minus the log of each prior's density, by its parameter's place."""
    graph.variable("p", 0, (len(problem.parameters),))
    return {
        place: _minus_log_density(graph, problem.priors[parameter.name], graph.variable("p", place))
        for place, parameter in enumerate(problem.parameters)
        if parameter.name in problem.priors
    }


def _minus_log_density(graph: Graph, prior: Prior, x: int) -> int:
    """The reference has these in closed form, in `Prior.at`, and so checks them."""

    def node(op: str, *operands: int | float) -> int:
        nodes = (each if isinstance(each, int) else graph.constant(each) for each in operands)
        return graph.apply(op, *nodes)

    a = float(prior.a)
    b = float(prior.b)
    z = node("divide", node("log", x), float(prior.log_unit)) if prior.log_unit else x
    standard = node("divide", node("subtract", z, a), b)
    match prior.family:
        case "normal":
            term = node("multiply", 0.5, node("power", standard, 2.0))
            constant = math.log(b * math.sqrt(math.tau))
        case "laplace":
            term = node("abs", standard)
            constant = math.log(2 * b)
        case "cauchy":
            term = node("log", node("add", 1.0, node("power", standard, 2.0)))
            constant = math.log(math.pi * b)
        case "gamma":
            term = node("subtract", node("divide", z, b), node("multiply", a - 1, node("log", z)))
            constant = math.lgamma(a) + a * math.log(b)
        case "rayleigh":
            square = node("power", node("divide", z, b), 2.0)
            term = node("subtract", node("multiply", 0.5, square), node("log", z))
            constant = 2 * math.log(b)
        case _:  # uniform
            term = graph.constant(0)
            constant = math.log(b - a)
    if prior.log_unit and prior.is_of_x:  # the density of x is that of z, times dz/dx
        term = node("add", term, node("log", x))
        constant += math.log(prior.log_unit)
    return node("add", term, constant + prior.log_mass)
