"""The errors that llamavision raises. Each also derives from the built-in that a caller would expect."""


class Error(Exception):
    """The root of llamavision's errors."""


class ModelError(Error, RuntimeError):
    """A model could not be found, converted, loaded or run, or is closed."""


class ImageError(Error, ValueError):
    """An image, a video or a saved encoding could not be read or used."""


class FetchError(ImageError):
    """`fetch` failed. `reason` is "host" if a host was not allowed, "size" for `max_bytes`, or "failed"."""

    def __init__(self, message: str, reason: str = "failed") -> None:
        super().__init__(message)
        self.reason = reason


class PixelLimitError(ImageError):
    """A picture, or the frames of a video, would have too many pixels."""


class MissingResourceError(ImageError):
    """The file may be sound, but this machine lacks the extra or the memory to read it."""


class PromptError(Error, ValueError):
    """A prompt, an option or a constraint is not valid."""


class ContextOverflowError(PromptError):
    """The context cannot hold the request: it needs `needed` tokens, and only `available` are free."""

    def __init__(self, message: str, needed: int, available: int) -> None:
        super().__init__(message, needed, available)
        self.needed = needed
        self.available = available

    def __str__(self) -> str:
        return str(self.args[0])


class IndexFileError(Error, RuntimeError):
    """An index's file could not be read or written, is not an index, or is closed."""


class DeviceError(Error, RuntimeError):
    """A device that was asked for cannot be used, or has too little memory."""


class BusyError(Error, RuntimeError):
    """No more work can be taken now; try again later."""


class DeadlineError(Error, TimeoutError):
    """The request's `timeout` passed before it finished."""


class IncompleteError(Error, ValueError):
    """There is no whole value to give: a reply was cut short, or a required field is unread."""
