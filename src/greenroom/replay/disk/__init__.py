"""Replay as a folder of trajectory files, which any number of processes may add to."""
