"""Agents. Each is a definition of settings, network, policy, replay and learner, and knows no runner."""
