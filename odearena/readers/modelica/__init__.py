"""Modelica, through Rumoca's flat model.

Its CasADi export takes no algebraic variable, initial equation or switch on time, and it would fix
a start value or a parameter that depends on a fitted one. So the equations are sorted here.
"""
