"""The model of rounding error: how far each op's result may lie from the reference's.

The conformance kit carries its worst case through a program. `diff` samples its typical case.
"""
