"""Judges one stored run against another, and a series of them over time."""
