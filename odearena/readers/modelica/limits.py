"""The most that a Modelica model may ask for. docs/problems.md lists them."""

from odearena.readers.limits import STATES

# The compiler gets so many seconds, and more as it comes to hold a library or a large model.
COMPILER_SECONDS = 3.0
SMALL_MODEL_BYTES = 30e6  # of memory, beyond which the time grows
BYTES_PER_SECOND = 3e6
# It gets so much memory, and more for each byte of the libraries' text.
COMPILER_GB = 1.5
BYTES_PER_LIBRARY_BYTE = 100

VARIABLE_ENTRIES = 10 * STATES
ARRAY_ENTRIES = 100 * STATES  # of any value, and of all variables together
# The operations on single numbers that the model is written out in: so many, and more for each
# entry of a variable.
OPERATIONS = 400_000
OPERATIONS_PER_ENTRY = 200
