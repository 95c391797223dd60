"""Verdicts on two runs, stored or measured now in turns, and on a history of runs."""
