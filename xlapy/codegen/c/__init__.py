"""Routines as source code in the C family. Nothing here knows LLVM."""
