"""`odearena export`: a program for one library alone, with the model, the data and a fit."""
