"""Builds and checks what is published. Not part of the installed package."""
