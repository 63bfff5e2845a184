"""R2D2 (Kapturowski et al. 2019): Q-learning with memory, from replayed sequences."""
