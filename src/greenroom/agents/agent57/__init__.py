"""Agent57 and Never Give Up, for tasks with hard exploration."""
