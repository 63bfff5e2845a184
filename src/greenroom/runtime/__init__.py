"""Collecting, learning and evaluating, and the runner that schedules them. It knows no agent by name."""
