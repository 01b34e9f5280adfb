"""The tasks that stop short of the language model: preparing a prompt, and encoding a picture."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from typing_extensions import Self

from llamavision._engine.content import tiles_of
from llamavision._engine.job import Steps
from llamavision._engine.job_context import JobContext
from llamavision._generation.options import GenerationParams
from llamavision._media.video_clip import Clip
from llamavision._prompt.encoded_image import EncodedImage
from llamavision._prompt.prompt import Prompt
from llamavision._tasks.task import Pipeline, Request, Task, one_picture, picture_in
from llamavision.errors import ImageError


class Prepare(Task[Prompt]):
    is_counted = False

    @classmethod
    def parse(cls, settings: Mapping[str, Any], *, raw: bool = False) -> Self:
        params = GenerationParams.parse(settings)
        return cls(replace(params, prompt=replace(params.prompt, raw=bool(raw) or None)))

    def plan(self, pipeline: Pipeline, request: Request, context: JobContext) -> Steps[Prompt]:
        return context.finish(self.build(pipeline, request))


class Encode(Task[EncodedImage]):
    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> Self:
        return cls(GenerationParams.parse(settings))

    def read(self, pipeline: Pipeline, prompt: object, images: Any) -> Request:
        if isinstance(images, Clip):
            raise ImageError("A Clip is several images. Put it in a prompt, or encode each of its frames.")
        return one_picture(images)

    def plan(self, pipeline: Pipeline, request: Request, context: JobContext) -> Steps[EncodedImage]:
        encoder, image = pipeline.builder.encoder, picture_in(request)
        if isinstance(image, EncodedImage):
            encoder.tokenize_encoded(image)
            return context.finish(image)
        pixels, _, size = encoder.read(image, self.params.prompt.detail)
        tiles = tiles_of(context.preprocess(encoder.tokenize(pixels, size)))

        def steps() -> Steps[EncodedImage]:
            return encoder.to_encoded_image((yield from context.encode(tiles)), size)

        return steps()
