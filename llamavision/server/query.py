"""What a request asks, in no protocol's terms, and reading its attachments within the limits."""

import threading
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import llamavision as lv
from llamavision._cancellation import poll, stepping_aside
from llamavision._profiles import Profile
from llamavision.errors import PixelLimitError
from llamavision.server.body import Limits
from llamavision.server.errors import invalid, over_limit

FETCH_SECONDS = 30.0

# For a model whose file recommends no temperature. The makers of Qwen3 and of DeepSeek-R1 both advise these.
_REASONING_SAMPLING: lv.Options = {"temperature": 0.6, "top_p": 0.95}

# Decoding a video may take a minute. Its request gives up its turn to be prepared meanwhile, so that requests
# with pictures and text do not wait. This semaphore limits how many videos are decoded at once.
_video_turns = threading.BoundedSemaphore(4)


@dataclass
class Attachment:
    """A part of a message that is still to be fetched and decoded."""

    param: str  # the request's field, for errors
    source: str | bytes  # a URL, and then what was fetched from it
    kind: Literal["image", "document", "video"] = "image"
    detail: lv.Detail | None = None
    keywords: dict[str, Any] = field(default_factory=dict)  # for `Document` or `Clip`


@dataclass
class Query:
    # Messages are in the library's format, except that each content is a list of text parts and Attachments.
    messages: list[dict[str, Any]]
    options: lv.Options = field(default_factory=lv.Options)
    tools: list[dict[str, Any]] = field(default_factory=list)
    thinking: bool | None = None  # None leaves it to the chat template
    template_variables: dict[str, Any] = field(default_factory=dict)
    n_answers: int = 1

    @property
    def parts(self) -> list[Any]:
        return [part for message in self.messages for part in message["content"]]

    def thinks(self, by_default: bool) -> bool:
        return by_default if self.thinking is None else self.thinking

    def options_for(self, profile: Profile) -> lv.Options:
        """While a model reasons, its makers' sampling settings fill in those that the request leaves out.

        Reasoning that always takes the likeliest token tends to loop.
        """
        given = cast(lv.Options, {name: value for name, value in self.options.items() if value is not None})
        if not (profile.can_think and self.thinks(profile.thinks_by_default)):
            return given
        makers = profile.makers_sampling
        return (makers if "temperature" in makers else _REASONING_SAMPLING | makers) | given


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def as_data_url(data: str) -> str:
    """Turns plain base64 into a data URL. A data URL is returned as it is."""
    return data if lv.is_data_url(data) else f"data:;base64,{data}"


class AttachmentReader:
    def __init__(
        self, limits: Limits, hosts: list[str], attachments: list[Attachment], body_bytes: int
    ) -> None:
        self._limits = limits
        self._hosts = hosts
        self._attachments = attachments
        self._bytes_left = limits.max_body_bytes - body_bytes
        self._pixels_left = limits.max_pixels
        self._n_images = 0
        self._count(len(attachments))

    async def fetch(self) -> None:
        for attachment in self._attachments:
            # The library would take any other string for a file's name, or fetch it from any host.
            if isinstance(url := attachment.source, str) and not lv.is_data_url(url):
                attachment.source = await self._fetch(url, attachment.param)
                self._bytes_left -= len(attachment.source)

    def decode(self) -> list[lv.ImageLike]:
        """Decoding is slow, so call this on the thread that prepares the request, not on the event loop."""
        return list(map(self._decode, self._attachments))

    def check_pictures(self) -> list[lv.ImageSource]:
        """Counts each one-page document against the limits, and leaves the decoding to the embedder.

        A picture is given as its file, because the embedder decodes a large JPEG at a fraction of its size.
        """
        pictures: list[lv.ImageSource] = []
        for attachment in self._attachments:
            source, document = attachment.source, cast(lv.Document, self._decode(attachment))
            if len(document) > 1:
                problem = f"It has {len(document):,} pages, and a vector is for one. Send each by itself."
                raise invalid(attachment.param, problem, "invalid_image")
            pictures.append(document[0] if document.format == "PDF" else source)
        return pictures

    def _decode(self, attachment: Attachment) -> lv.ImageLike:
        """Also clears the attachment's source, which may be large, so that its memory is freed."""
        source, attachment.source = attachment.source, b""
        try:
            if attachment.kind == "document":
                return self._open_document(lv.Document(source, **attachment.keywords))
            if attachment.kind == "video":
                return self._open_video(source, attachment.keywords)
            pixels = lv.read_image(source, max_pixels=self._pixels_left)
            self._pixels_left -= pixels.size // 3
            return pixels
        except lv.ImageError as error:
            if isinstance(error, PixelLimitError):
                problem = f"{attachment.param}: {error}{self._counted_so_far()}"
                raise over_limit(400, "invalid_image", problem, "--max-pixels", attachment.param) from None
            raise invalid(attachment.param, str(error), "invalid_image") from None

    def _counted_so_far(self) -> str:
        limit = self._limits.max_pixels
        if not (used := limit - self._pixels_left):
            return ""
        return f" The pictures before it take {used:,} of the {limit:,} pixels that a request may have."

    def _open_video(self, source: str | bytes, keywords: dict[str, Any]) -> lv.Clip:
        with stepping_aside():
            poll(lambda seconds: _video_turns.acquire(timeout=seconds))
            try:
                clip = lv.Clip(source, max_pixels=self._pixels_left, **keywords)
            finally:
                _video_turns.release()
        self._count(len(clip.frames) - 1)
        self._pixels_left -= sum(frame.size // 3 for frame in clip.frames)
        return clip

    def _open_document(self, document: lv.Document) -> lv.Document:
        """Counts the pages against the limits. They are drawn later, at the size that the model takes."""
        self._count(len(document) - 1)
        n_pixels = sum(width * height for width, height in (page.size for page in document))
        if n_pixels > self._pixels_left:
            limit = f"over the limit of {self._pixels_left:,} pixels"
            raise PixelLimitError(f"Its pages have {n_pixels:,} pixels, {limit}. Send fewer.")
        self._pixels_left -= n_pixels
        return document

    def _count(self, n_more: int) -> None:
        self._n_images += n_more
        if self._n_images > (limit := self._limits.max_images):
            problem = f"The request holds {self._n_images} images, pages or frames, and the limit is {limit}."
            raise over_limit(400, "too_many_images", problem, "--max-images", "messages")

    async def _fetch(self, url: str, param: str) -> bytes:
        try:
            return await lv.fetch(
                url, allowed_hosts=self._hosts, max_bytes=self._bytes_left, timeout=FETCH_SECONDS
            )
        except lv.FetchError as error:
            if error.reason == "size":
                problem = f"{param}: With this image the request is over the limit on its size."
                raise over_limit(413, "request_too_large", problem, "--max-body-bytes", param) from None
            if error.reason == "host":
                problem = f"{error} Send a data URL, or list the host with --image-host."
                raise invalid(param, problem, "image_host_not_allowed", "--image-host") from None
            problem = f'{error} Send a data URL, like "data:image/png;base64,...".'
            raise invalid(param, problem, "invalid_image") from None
