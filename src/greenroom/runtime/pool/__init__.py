"""Trains a population, whether its members live in this process or in others."""
