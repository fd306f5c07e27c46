"""What bundles of every kind share: the C interface, the weights file and the manifest."""
