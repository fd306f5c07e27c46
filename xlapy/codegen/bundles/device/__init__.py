"""Bundles for accelerators: launch lists as C, over a table of driver functions."""
