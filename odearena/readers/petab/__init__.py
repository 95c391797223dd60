"""PEtab problems, in versions 1 and 2 of the format, with their SBML models."""
