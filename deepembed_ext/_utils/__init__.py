"""Helpers that every layer shares. They import nothing else of the project."""
