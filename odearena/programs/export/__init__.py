"""`odearena export`: writes out the very code and data that a row times, as one program."""
