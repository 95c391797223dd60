"""The driver for the integrators of CasADi."""
