"""Adapters from Gymnasium, dm_env and the Atari emulator to batches of rows."""
