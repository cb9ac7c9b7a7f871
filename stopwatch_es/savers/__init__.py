"""Strategies for storing the best weights."""
