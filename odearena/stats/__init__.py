"""Ratios of times, and their intervals."""
