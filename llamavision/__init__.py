"""Ask local vision-language models about pictures."""

import pkgutil

# Python started in a checkout imports this folder, which holds no compiled part. Find the installed one.
__path__ = pkgutil.extend_path(__path__, __name__)

from llamavision._constraints.tools import ToolCall, Tools
from llamavision._core import Device, Floats, Integers, devices
from llamavision._engine.engine import Stats
from llamavision._families.family import PageFormat
from llamavision._families.processors import Detail
from llamavision._generation.options import OPTIONS, Options, OptionSpec, Schema, check_options
from llamavision._generation.reply import (
    FinishReason,
    ReasoningEvent,
    Reply,
    StreamEvent,
    TextEvent,
    Timings,
    TokenLogprob,
    ToolArgumentsEvent,
    ToolCallEvent,
    Usage,
)
from llamavision._gguf.model_files import ModelFiles
from llamavision._loading.load import load
from llamavision._loading.plan import Precision
from llamavision._media.documents.document import Document, Page
from llamavision._media.documents.page_numbers import PageNumbers
from llamavision._media.file_sources import FileSource, fetch, is_data_url
from llamavision._media.frame_sources import WatchSource, check_watch_source
from llamavision._media.images import Channels, ImageSource, Pixels, read_image
from llamavision._media.pixels import Size
from llamavision._media.video_clip import Clip
from llamavision._prompt.chat_template import ChatFormat
from llamavision._prompt.encoded_image import EncodedImage
from llamavision._prompt.messages import ImageLike
from llamavision._prompt.parsing import Images, PromptLike
from llamavision._prompt.prompt import Prompt
from llamavision._requests.conversation import Conversation, Overflow
from llamavision._requests.each import BatchRequest, Results
from llamavision._requests.sequence import Items, Sequence
from llamavision._requests.stream import Stream, StreamEvents
from llamavision._requests.watch import Watch
from llamavision._requests.watch_events import Observation, WatchEvent
from llamavision._search.embedder import AsyncEmbedder, Embedder, load_embedder
from llamavision._search.index import Index
from llamavision._search.ranking import Hit
from llamavision._search.update import IndexUpdate
from llamavision._store.adapters import Lora
from llamavision._store.cached import CachedModel, cached_models, remove
from llamavision._store.paths import StrPath
from llamavision._store.progress import Progress, ProgressOption, Stage
from llamavision._store.resolve import convert, download, quantize
from llamavision._tasks.boxes import Block, Box, Region, TextSource
from llamavision._tasks.extract.findings import Extraction
from llamavision._tasks.parse.parsed_page import ParsedPage
from llamavision.errors import (
    BusyError,
    ContextOverflowError,
    DeadlineError,
    DeviceError,
    Error,
    FetchError,
    ImageError,
    IncompleteError,
    IndexFileError,
    ModelError,
    PromptError,
)
from llamavision.model import AsyncModel, Model

__version__ = "0.1.0"

__all__ = [
    "OPTIONS",
    "AsyncEmbedder",
    "AsyncModel",
    "BatchRequest",
    "Block",
    "Box",
    "BusyError",
    "CachedModel",
    "Channels",
    "ChatFormat",
    "Clip",
    "ContextOverflowError",
    "Conversation",
    "DeadlineError",
    "Detail",
    "Device",
    "DeviceError",
    "Document",
    "Embedder",
    "EncodedImage",
    "Error",
    "Extraction",
    "FetchError",
    "FileSource",
    "FinishReason",
    "Floats",
    "Hit",
    "ImageError",
    "ImageLike",
    "ImageSource",
    "Images",
    "IncompleteError",
    "Index",
    "IndexFileError",
    "IndexUpdate",
    "Integers",
    "Items",
    "Lora",
    "Model",
    "ModelError",
    "ModelFiles",
    "Observation",
    "OptionSpec",
    "Options",
    "Overflow",
    "Page",
    "PageFormat",
    "PageNumbers",
    "ParsedPage",
    "Pixels",
    "Precision",
    "Progress",
    "ProgressOption",
    "Prompt",
    "PromptError",
    "PromptLike",
    "ReasoningEvent",
    "Region",
    "Reply",
    "Results",
    "Schema",
    "Sequence",
    "Size",
    "Stage",
    "Stats",
    "StrPath",
    "Stream",
    "StreamEvent",
    "StreamEvents",
    "TextEvent",
    "TextSource",
    "Timings",
    "TokenLogprob",
    "ToolArgumentsEvent",
    "ToolCall",
    "ToolCallEvent",
    "Tools",
    "Usage",
    "Watch",
    "WatchEvent",
    "WatchSource",
    "cached_models",
    "check_options",
    "check_watch_source",
    "convert",
    "devices",
    "download",
    "fetch",
    "is_data_url",
    "load",
    "load_embedder",
    "quantize",
    "read_image",
    "remove",
]
