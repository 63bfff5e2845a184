"""Pools of agents: drawing them, choosing who acts, and who replaces whom. Nothing here trains."""
