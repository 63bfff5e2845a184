"""Specs, rows, settings and the protocols that every other part speaks."""
