"""The entry points by which PyTorch finds xlapy. Importing this changes nothing in PyTorch."""
