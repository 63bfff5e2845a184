"""Starts a run as a Slurm or Vertex AI job, and forms the Ray cluster inside it."""
