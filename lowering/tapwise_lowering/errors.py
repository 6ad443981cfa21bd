"""The errors that Tapwise raises for a cause that the user can mend."""


class TapwiseError(Exception):
    """Base of every such error. Its message is complete, so commands print it without a traceback."""


class InputError(TapwiseError, ValueError):
    """A name, dtype, shape or argument is not what was expected."""


class GuardError(InputError):
    """A shape breaks a condition under which the model was captured."""


class UnsupportedError(TapwiseError):
    """A model uses an op, or a form of one, that has no lowering."""


class NotSymbolicError(TapwiseError):
    """A computation is exact at concrete sizes but has no exact form at symbolic ones."""
