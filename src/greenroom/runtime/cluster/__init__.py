"""Runs actors, learner, replay and evaluator as Ray actors."""
