"""Fits that are made for their answers: `fit`, and the studies of many."""
