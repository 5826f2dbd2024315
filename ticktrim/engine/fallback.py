"""Why a model's stream calls run the whole window in onnxruntime, and not the compiled step."""


class NoStepError(Exception):
    """The model can have no compiled step. The message says why."""


class NotWorthStreamingError(NoStepError):
    """onnxruntime alone answers sooner. This is the only cause that needs no warning."""


class UncheckedStepError(NoStepError):
    """The step could not be shown to be right."""


class WrongStepError(UncheckedStepError):
    """The step's signals differ from onnxruntime's, which is a fault in ticktrim."""
