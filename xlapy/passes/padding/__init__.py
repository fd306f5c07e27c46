"""From a graph with open sizes to a static one, where each axis has a capacity and a length."""
