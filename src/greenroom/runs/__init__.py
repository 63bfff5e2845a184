"""The run folder: config, checkpoints, snapshots, logs, curves and video."""
