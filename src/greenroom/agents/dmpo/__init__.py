"""Distributional MPO, for continuous actions."""
