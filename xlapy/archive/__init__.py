"""The stored formats: stable tags, named fields and migrations."""
