"""Checks a backend through its bundles: compiled ahead of time, built, and run from C."""
