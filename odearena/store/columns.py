"""What a run measures, and the columns of its rows. docs/results.md describes each."""

from typing import Literal

DEVICES = ("cpu", "gpu")
DTYPES = ("float64", "float32")
# The error at which backends are compared by default. docs/method.md gives the reasons.
DEFAULT_TARGETS = {"float64": 1e-5, "float32": 1e-3}
# Below these errors, rounding decides which of two right answers comes nearer.
ROUNDING_ERRORS = {"float64": 1e-12, "float32": 1e-5}
# The names, in the place of a backend's, of a script's own call.
YOURS = "yours"
YOURS_WITH_FLAGS = "yours-with-flags"
# Of what a row means. In 1, a worker has all cores, a gradient is taken at the guess alone, and a
# status follows from one limit. A row whose identity names none is of that one. In 2, a problem's
# experiments are judged together, and nothing is trained. With one experiment, 3 is the same as 2.
DEFINITION = 3
# That of a solve or a gradient which is scored on a sample of its problem's experiments.
DEFINITION_OF_SAMPLED = 4
# Of `rate_evaluations`. In 1, which an outcome has if its details name none, JAX's count missed the
# passes of a loop under `grad`, and every count included the calls made while building.
COUNTING = 2
# Of a status. In 1, which an outcome has if its details name none, a row that passed the second
# look was ok. In 2 it also gets a closer look, for a missed feature or an error that stays.
JUDGING = 2
# Of the turns. In 1, which an outcome has if its details name none, a slow round was one turn.
TIMING = 2

# Each measure, with the column by which its rows are judged. measures/NAME.py defines it, and
# benches/test_NAME.py runs it. A process takes them in this order. The gradient's first call is
# ranked, so it goes first.
ERROR_OF = {
    "gradient": "gradient_error",
    "solve": "solution_error",
    "fit": "optimum_gap",
    "train": "gradient_error",
}
MEASURES = tuple(ERROR_OF)

# A count stays whole beside a gap. The gate checks each error; a fit's depend on where it stops.
Kind = Literal["", "count", "error", "fit error"]


def _of(kind: Kind, names: str) -> dict[str, Kind]:
    return dict.fromkeys(names.split(), kind)


# A new one goes last.
COLUMNS = {
    **_of("", "problem backend measure device dtype tol"),
    **_of("count", "batch"),
    **_of("", "status reason median_s first_call_s"),
    **_of("error", "solution_error gradient_error"),
    **_of("fit error", "recovery_error optimum_gap"),
    **_of("error", "loss_error"),
    **_of("", "error_floor iqr_s process_spread"),
    **_of("count", "rounds processes"),
    **_of("", "loss"),
    **_of("count", "evaluations iterations"),
    **_of("", "optimizer device_name loop_flag atol kind epoch_s trajectory_rmse energy_drift"),
    **_of("count", "max_steps"),
    **_of("", "problem_digest key"),
    **_of("count", "parameters"),
    **_of("", "cold batching"),
    **_of("count", "steps rate_evaluations"),
    **_of("", "peak_memory_mb call_memory_mb device_memory_mb"),
    **_of("fit error", "validation_rmse"),
    **_of("", "host hardware alone other_load disagreement"),
    **_of("", "ratio ratio_low ratio_high"),
    **_of("", "first_call_ratio first_call_ratio_low first_call_ratio_high"),
    **_of("count", "threads points"),
    **_of("", "loose needed_tol"),
    **_of("count", "experiments states minibatch"),
    **_of("fit error", "held_out_loss"),
    **_of("", "initial_held_out_loss target_loss time_to_target_s"),
    **_of("count", "steps_to_target scored_members"),
    **_of("error", "start_gradient_error"),
    **_of("", "target_error rough_s"),
}


def columns_of(kind: Kind) -> list[str]:
    return [name for name, each in COLUMNS.items() if each == kind]


ERRORS = (*columns_of("error"), *columns_of("fit error"))


def tolerance_for(target: float) -> float:
    """The tolerance that a typical backend needs for that error."""
    return float(f"{target / 10:.6g}")
