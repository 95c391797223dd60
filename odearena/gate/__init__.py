"""Judges two versions, from stored runs or by measuring them in turns, and follows a history."""
