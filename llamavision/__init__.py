"""Ask local vision-language models about pictures."""

import pkgutil

# Python started in a checkout imports this folder, which holds no compiled part. Find the installed one.
__path__ = pkgutil.extend_path(__path__, __name__)

from llamavision._api.conversation import Conversation
from llamavision._api.sequence import Sequence
from llamavision._api.stream import Stream
from llamavision._api.watch import Observation
from llamavision._core import Device, devices
from llamavision._generation.options import Options
from llamavision._generation.reply import Reply, Stats, Timings, TokenLogprob, Usage
from llamavision._loading import load
from llamavision._media.clip import Clip
from llamavision._media.images import read_image
from llamavision._prompt.content import Prompt
from llamavision._prompt.encoded_image import EncodedImage
from llamavision._store import ModelFiles, convert, download
from llamavision.errors import (
    BusyError,
    ContextOverflowError,
    DeadlineError,
    DeviceError,
    Error,
    ImageError,
    IncompleteError,
    ModelError,
    PromptError,
)
from llamavision.model import Model

__version__ = "0.1.0"

__all__ = [
    "BusyError",
    "Clip",
    "ContextOverflowError",
    "Conversation",
    "DeadlineError",
    "Device",
    "DeviceError",
    "EncodedImage",
    "Error",
    "ImageError",
    "IncompleteError",
    "Model",
    "ModelError",
    "ModelFiles",
    "Observation",
    "Options",
    "Prompt",
    "PromptError",
    "Reply",
    "Sequence",
    "Stats",
    "Stream",
    "Timings",
    "TokenLogprob",
    "Usage",
    "convert",
    "devices",
    "download",
    "load",
    "read_image",
]
