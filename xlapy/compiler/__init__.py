"""From a graph to a `CompiledProgram`: the pipeline, partitioning, fallback and the cache."""
