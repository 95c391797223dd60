"""The most that a file may hold. docs/problems.md lists them. Each is checked before the work."""

PROBLEM_BYTES = 10_000_000
DATA_BYTES = 250_000_000  # of a workbook, unpacked
LINES = 2_000_000
STATES = 10_000
DEPTH = 100  # of an expression
PARAMETERS = 1_200_000  # that are fitted, with each experiment's own and the modules' weights
ENTRIES = 15_000_000  # of one array, and of all that a problem stores
INPUTS = 100_000  # with each entry of a constant that differs between experiments
TIMES = 1_000_000  # in a list or a range of times
SIMULATED_READINGS = 10_000_000  # of all experiments and columns
PLACES = 50_000_000  # experiments times the model's parameters, if any has each = true
