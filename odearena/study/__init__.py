"""Studies of many fits: ensembles, calibration and robustness."""
