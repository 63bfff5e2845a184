"""Observation encoders, torsos and heads, and the optimiser step that agents share."""
