"""The schedule for a device whose DMA engines move tiles to and from a local memory."""
