"""Weights as trees of arrays, and their copies in host memory. Nothing here touches a file."""
