"""Every error derives from `BridgesError` and from the built-in that fits."""


class BridgesError(Exception):
    """Base of all errors that bridges raises."""

    def locate(self, place: str) -> None:
        """Put the place of the fault, such as a leaf's path, before the message."""
        self.args = (f"{place}: {self.args[0]}", *self.args[1:])


class ArgumentError(BridgesError, ValueError):
    """An argument has a value that makes no sense."""


class CopyRequiredError(BridgesError, ValueError):
    """`copy=False` was asked for, but the memory cannot be shared."""


class UnsupportedArrayError(BridgesError, TypeError):
    """The target cannot hold this kind of array or this dtype."""


class OutOfRangeError(BridgesError, OverflowError, ValueError):
    """A value does not fit the dtype that it has to take."""


class NestingError(BridgesError, ValueError):
    """A container holds itself, is nested too deeply, or cannot be rebuilt."""


class DeviceError(BridgesError, RuntimeError):
    """A device is missing, or a framework cannot use it."""


class MissingFrameworkError(BridgesError, ImportError):
    """A framework is needed but not installed."""


class NotAModelError(BridgesError, TypeError):
    """An object cannot be wrapped."""


class BackwardError(BridgesError, RuntimeError):
    """A backward pass or a step cannot give the right gradient any more."""


class ConflictingWritesError(BridgesError, RuntimeError):
    """A host and its guest have each changed the same weight, and neither saw the other's change."""


class UnsupportedOperationError(BridgesError, NotImplementedError):
    """A stage or a host cannot do what was asked of it."""


class ExportError(UnsupportedOperationError):
    """A stage cannot be exported, or its graph does not give the model's outputs."""


class CheckpointError(BridgesError, ValueError):
    """A checkpoint is damaged, foreign, or does not fit the model."""
