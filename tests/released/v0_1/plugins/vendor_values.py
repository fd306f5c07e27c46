"""A vendor's own classes, as `pack` stored them."""

import enum

from attrs import frozen


class Precision(enum.Enum):
    HALF = "half"
    FULL = "full"


@frozen(eq=False)
class Tile:
    name: str
    shape: tuple
    precision: Precision
    _weights: object
    inner: "Tile | None" = None
