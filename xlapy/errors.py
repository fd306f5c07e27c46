"""The root of every error that xlapy raises on purpose."""


class XlapyError(Exception):
    """Bad input or a failed device. The message names the cause and the place."""


class UnsupportedError(XlapyError):
    """The program is valid, but xlapy or the chosen backend cannot run it."""


class LimitError(XlapyError):
    """The program is past a documented limit of size or nesting."""


class CheckError(XlapyError):
    """A run-time check failed: the model's source framework raises on these inputs too."""

    def __init__(self, message: str, value: object = None, place: str = "") -> None:
        super().__init__(message, value, place)
        self.message = message
        #: The offending number, if the check has one.
        self.value = value
        self.place = place

    def __str__(self) -> str:
        place = f"{self.place}: " if self.place else ""
        return place + self.message + ("" if self.value is None else f", but got {self.value!s}")


class StoppedError(XlapyError):
    """A call was given up in the middle of a loop, because its `StopFlag` was set."""
