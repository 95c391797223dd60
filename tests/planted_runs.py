"""Stored runs whose rows are given, so that the right report is known."""

from dataclasses import replace

from support import ROOT

from odearena.store.columns import ERROR_OF
from odearena.store.measurement import MEASURED, Outcome
from odearena.store.run import Run, read_curves

TEMPLATE = Run.load(ROOT / "tests" / "stored" / "format-1" / "run")
FRAMEWORKS = {"j": "jax", "t": "torch"}  # by a backend's first letter


def row(backend, warm=1e-3, cold=None, error=1e-7, **others):
    return {"backend": backend, "warm": warm, "cold": cold or warm, "error": error} | others


def planted(folder, *rows, problem="line", column="y", parameter="k", sets=0, **about):
    """Keys of a row that are no part of its identity become its values.

    With `sets`, the rows of each measure and tolerance took turns in that many. A row with `tuned`
    has that tolerance, as found for an error of 1e-5.
    """
    old = next(iter(TEMPLATE.measurements.values()))
    facts = TEMPLATE.about["problems"]["line"] | {"description": f"about {problem}"}
    facts["parameters"] = [facts["parameters"][0] | {"name": parameter}]
    backends = {
        name: {
            "framework": FRAMEWORKS.get(name[0], "numpy"),
            "floor": "baseline" in name,
            "exports": True,
        }
        for name in (each["backend"] for each in rows)
    }
    given = {"problems": {problem: facts}, "backends": backends, "planned": len(rows)}
    run = Run.create(folder, TEMPLATE.about | given | about)
    curves = read_curves(TEMPLATE.curve_files()["line"])
    (experiment,) = curves["experiments"]
    fits = {}
    for number, each in enumerate(rows):
        own = {"measure": "gradient", "status": "ok", "reason": "", "problem": problem} | each
        identity = old.identity | {"key": str(number)}
        identity |= {name: own.pop(name) for name in old.identity if name in own}
        if tol := own.pop("tuned", None):
            identity |= {"tol": None, "target_error": 1e-5}
            own |= {"tol": tol, "target_error": 1e-5}
        outcome = Outcome(own.pop("status"), own.pop("reason"))
        warm, cold, error = (own.pop(name) for name in ("warm", "cold", "error"))
        if outcome.status in MEASURED:
            outcome.samples, outcome.first_call_s = [warm] * 3, cold
            own |= {ERROR_OF[identity["measure"]]: error, "error_floor": 1e-13, "evaluations": 9}
            outcome.details = dict(old.worst.details)
            fits[str(number)] = experiment["fits"][old.identity["key"]]
        outcome.values = own
        if not sets or outcome.status not in MEASURED:
            run.add(identity, outcome)
            continue
        for name in range(sets):
            stage = f"{identity['measure']} {identity['tol']}"
            turns = {"set": f"set {name}", "stage": stage, "seconds": 1.0}
            turns |= {"further": True} if name else {}
            run.add(
                identity, replace(outcome, samples=[warm] * 40, details=outcome.details | turns)
            )
    drawn = {"problem": problem, "columns": [column], "experiments": [experiment | {"fits": fits}]}
    run.add_curves(curves | drawn)
    return run
