"""The most that a fit or a study may ask for. docs/studies.md lists them."""

from odearena.base.errors import InputError

STARTS = 10_000
MEMBERS = 10_000
DATASETS = 100_000  # for each backend, at all the points of a grid together
FITS = 1_000_000  # for each backend, where each data set has an ensemble
DRAWS = 100_000_000  # members times rows, or starts times parameters; all are drawn at once


def require_at_most(place: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"{place}: {what} make {count:,}, and the limit is {limit:,}")
