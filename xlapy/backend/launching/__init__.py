"""Ready-made parts for a device that launches kernels: from a driver, the rest of a backend."""
