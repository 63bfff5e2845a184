"""AMAGO (Grigsby et al. 2024): off-policy actor-critic on long sequences, for memory and for several tasks."""
