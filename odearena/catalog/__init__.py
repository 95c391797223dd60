"""Finds problems and backends by their names or paths."""
