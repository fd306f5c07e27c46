"""Runs StableHLO's public test vectors, `testdata/` and `interpret/`, on a backend."""
