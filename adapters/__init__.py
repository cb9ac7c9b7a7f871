"""Bindings of the Monitor to training frameworks, one framework a module."""
