"""The most that a PEtab problem may hold. docs/petab.md lists them."""

YAML_BYTES = 1_000_000
YAML_ENTRIES = 10_000  # with each alias counted as all that it stands for
# libSBML works by recursion, both into elements and along a sum, and would overflow its stack.
XML_DEPTH = 1000
OPERANDS = 20_000
FORMULA_CHARACTERS = 20_000  # in one cell of a table
# The terms that SBML's functions add when they are written out: so many, and more for each call
# that stands in the model's own formulas.
EXPANDED_TERMS = 100_000
TERMS_PER_CALL = 100
CELLS = 50_000_000  # measured rows times observed columns, which are held as one dense table
