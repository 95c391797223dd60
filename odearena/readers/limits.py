"""The most that a file may hold. docs/problems.md lists them. Each is checked before the work."""

PROBLEM_BYTES = 10_000_000
DATA_BYTES = 250_000_000  # of a workbook, unpacked
LINES = 2_000_000
STATES = 10_000
DEPTH = 100  # of an expression
