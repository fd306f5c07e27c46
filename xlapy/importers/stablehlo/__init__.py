"""A StableHLO syntax tree to the graph IR."""
