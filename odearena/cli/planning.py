"""From the flags of `run` to its plan."""

import argparse
from dataclasses import replace
from typing import Any

from odearena.cli.methods import chosen_methods
from odearena.errors import InputError
from odearena.runner.plan import Options, Plan
from odearena.runner.profiles import PROFILES, SWEEP


def chosen_plan(args: argparse.Namespace) -> tuple[Plan, Options]:
    plan = Plan([replace(part, **_given(args)) for part in PROFILES[args.profile]])
    optimizer, recipe = chosen_methods(args, plan.backends, "lbfgs")
    return plan, Options(
        profile=args.profile,
        device=args.device,
        optimizer=optimizer,
        max_steps=args.max_steps,
        stock=args.stock,
        timeout=args.timeout,
        reference_timeout=args.reference_timeout,
        memory=args.memory,
        repeats=args.repeats,
        target_error=args.target_error,
        network=recipe,
    )


def _given(args: argparse.Namespace) -> dict[str, Any]:
    """The flags, as fields of a Part."""
    if args.sweep and args.tol:
        raise InputError("--sweep: it chooses the tolerances itself; leave it or --tol out")
    sweep = args.sweep or (args.target_error and not args.tol and args.profile == "default")
    given = {
        "problems": tuple(args.problems),
        "backends": tuple(args.backend),
        "measures": args.measure or (("gradient",) if sweep else None),
        "tols": SWEEP if sweep else args.tol,
        "dtypes": args.dtype,
        "batches": args.batch,
        "budget": args.budget,
    }
    named = {"without": ()} if args.backend else {}
    return {name: value for name, value in given.items() if value} | named
