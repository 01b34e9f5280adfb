"""The one path from a caller's prompt to a running job."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial

from llamavision._core import Vocab
from llamavision._engine.engine import Engine
from llamavision._engine.job import Job, Steps
from llamavision._engine.job_context import Work
from llamavision._families.common.image_processor import Detail
from llamavision._generation import option_scoring as choosing
from llamavision._generation.constraints import Constraints
from llamavision._generation.generation import Generation
from llamavision._generation.options import Settings
from llamavision._generation.reply import Reply
from llamavision._media.clip import Clip
from llamavision._media.images import read_image
from llamavision._prompt.builder import Preparer
from llamavision._prompt.content import Content, Prompt, tiles_of
from llamavision._prompt.encoded_image import EncodedImage
from llamavision._prompt.messages import ImageLike, Images, detach, list_images, read_prompt
from llamavision.errors import ContextOverflowError, ImageError, PromptError


class Requests:
    def __init__(self, engine: Engine, preparer: Preparer, vocab: Vocab) -> None:
        self.engine = engine
        self.preparer = preparer
        self._vocab = vocab
        self._constraints = Constraints(vocab)

    def reader(
        self, prompt: object, images: Images, detail: object, *, raw: bool = False, later: bool = False
    ) -> Callable[[], Prompt]:
        """Checks the prompt's shape now, and gives the slow rest. For `later`, buffers are copied."""
        self.engine.check_usable()
        if isinstance(prompt, Prompt):
            if list_images(images):
                raise PromptError("A Prompt already holds its images. Give them to prepare.")
            self.preparer.content(prompt)
            return lambda: prompt
        messages = read_prompt(prompt, images, detail)
        messages = list(map(detach, messages)) if later else messages
        return partial(self.preparer.prepare, messages, self.engine.context_size, raw=raw)

    def generate(
        self, read: Callable[[], Prompt], settings: Settings, *, in_background: bool = False
    ) -> Generation:
        generation = Generation(self.engine.accept(Job[Reply](settings.timeout)), settings, self._vocab)

        def plan(work: Work) -> Steps[Reply]:
            constraint, parse = self._constraints.compile(settings)
            return generation.begin(
                work, self._content(read(), 1), constraint, parse, self.preparer.stop_words
            )

        self.engine.start(generation.job, plan, in_background=in_background)
        return generation

    def choose(
        self, read: Callable[[], Prompt], options: Iterable[str], timeout: float | None
    ) -> dict[str, float]:
        def plan(work: Work) -> Steps[dict[str, float]]:
            spellings = choosing.spell_options(self._vocab, options)
            return choosing.choose(
                work, self._content(read(), choosing.longest_spelling(spellings)), spellings
            )

        return self.engine.run(plan, timeout=timeout)

    def encode(self, image: ImageLike, detail: Detail, timeout: float | None) -> EncodedImage:
        self.engine.check_usable()
        vision = self.preparer.vision
        if isinstance(image, Clip):
            raise ImageError("A Clip is several images. Put it in a prompt, or encode each of its frames.")
        if isinstance(image, EncodedImage):
            vision.lay_out_encoded(image)
            return image

        def plan(work: Work) -> Steps[EncodedImage]:
            pixels = read_image(image)
            size = vision.fit(pixels, detail)
            tiles = tiles_of(vision.lay_out(pixels, size))
            self.engine.warm(tiles)

            def steps() -> Steps[EncodedImage]:
                return vision.gather((yield from work.embed(tiles)), size)

            return steps()

        return self.engine.run(plan, timeout=timeout)

    def _content(self, prompt: Prompt, answer_rows: int) -> Content:
        size = self.engine.context_size
        if prompt.n_tokens + answer_rows > size:
            raise ContextOverflowError(
                f"The prompt has {prompt.n_tokens:,} tokens ({prompt.image_tokens:,} from images), which "
                f"leaves no room to answer in a context of {size:,}. "
                "Shorten it, lower detail, or raise context_size.",
                prompt.n_tokens,
                size,
            )
        content = self.preparer.content(prompt)
        self.engine.warm(content)
        return content


def in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
