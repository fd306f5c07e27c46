"""Finds out why a backend gives a wrong value."""
