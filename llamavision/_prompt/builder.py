"""Messages to a Prompt: pixels, tiles, template and exact token count, with no model run."""

from collections.abc import Sequence
from dataclasses import replace

from llamavision._core import Vocab, encode_text
from llamavision._families.common.family import Family
from llamavision._families.common.video_format import FramePair, lay_out_pair, spell_out_clips
from llamavision._media.clip import Clip
from llamavision._media.images import read_image
from llamavision._prompt.chat_template import IMAGE_MARK, NAMED_FORMATS, ChatTemplate
from llamavision._prompt.content import Content, Item, Prompt, Tile, count_rows
from llamavision._prompt.encoded_image import EncodedImage
from llamavision._prompt.image_encoder import Vision
from llamavision._prompt.messages import Message, PassingFrame, Picture
from llamavision._prompt.special_tokens import LiteralText
from llamavision.errors import ContextOverflowError, ImageError, PromptError

# Resizing waits for the encoder, which a cache may spare. Past this much, memory matters more.
_WHOLE_PICTURE_BYTES = 128 << 20
# Tokenizing takes some hundred times a text's size, so one that has no hope of fitting is not counted.
_ALWAYS_COUNTED_CHARACTERS = 1 << 20
_MOST_CHARACTERS_PER_TOKEN = 64


class Preparer:
    """Safe to share between threads."""

    def __init__(self, vocab: Vocab, vision: Vision | None, template: str | None) -> None:
        self._vocab = vocab
        self._vision = vision
        self._family = vision.family if vision else Family()
        bos, eos = (
            "" if token is None else vocab.piece(token).decode(errors="replace")
            for token in (vocab.bos, vocab.eos)
        )
        template = template or self._family.default_template(bos, vocab.weights.trained_context)
        self._template = ChatTemplate(template, bos, eos) if template else None
        self._literal = LiteralText(vocab, self._template.placeholder if self._template else "")
        self.stop_words = self._template.stop if self._template else ()

    @property
    def vision(self) -> Vision:
        if self._vision is None:
            raise ImageError(
                "This model reads only text: it was loaded with no projector. Pass mmproj= to load."
            )
        return self._vision

    def prepare(self, messages: Sequence[Message], context_size: int, *, raw: bool = False) -> Prompt:
        _check_length(messages, context_size)
        messages = [spell_out_clips(message, self._family.video) for message in messages]
        pictures = [picture for message in messages for picture in message.pictures]
        if self._family.numbers_images and len(pictures) > 1:
            raise PromptError("llamavision can show this model only one image in a prompt.")
        layouts = self._lay_out(pictures, context_size)

        text = _join(messages) if raw else self._render(messages)
        if not raw:
            text = text.replace(IMAGE_MARK, self._family.before_image + IMAGE_MARK + self._family.after_image)
        content: list[Item] = []
        for piece, layout in zip(text.split(IMAGE_MARK), [*layouts, []], strict=True):
            content += [*self._literal.tokenize(piece), *layout]
        if self._vocab.bos is not None and self._vocab.adds_bos and content[:1] != [self._vocab.bos]:
            content.insert(0, self._vocab.bos)
        if not content:
            raise PromptError("The prompt is empty.")
        return Prompt(content, self)

    def _lay_out(self, pictures: Sequence[Picture], context_size: int) -> list[list[Item]]:
        layouts: list[list[Item]] = []
        n_rows = n_bytes = 0
        for picture in pictures:
            vision = self.vision
            if isinstance(picture.image, EncodedImage):
                layouts.append(vision.lay_out_encoded(picture.image))
            elif isinstance(picture, FramePair):
                layouts.append(lay_out_pair(vision, picture))
            else:
                assert not isinstance(picture.image, Clip)
                pixels = read_image(picture.image)
                size = vision.fit(pixels, picture.detail)
                if n_rows > context_size:  # this prompt can be counted but never run, so it needs no pixels
                    pixels = pixels[:1, :1].copy()
                n_bytes += pixels.nbytes
                layouts.append(vision.lay_out(pixels, size, shrink_now=n_bytes > _WHOLE_PICTURE_BYTES))
            if isinstance(picture.image, PassingFrame):
                layouts[-1] = [replace(i, cached=False) if isinstance(i, Tile) else i for i in layouts[-1]]
            n_rows += count_rows(layouts[-1])
        return layouts

    def content(self, prompt: Prompt, *, at_start: bool = True) -> Content:
        if prompt._owner is not self:
            raise PromptError("This Prompt was prepared by another model. Prepare it again with this one.")
        # Some formats open every turn with the BOS token; there it stays.
        only_first = self._vocab.adds_bos or (self._template is not None and self._template.opens_with_bos)
        if not at_start and only_first and prompt._content[0] == self._vocab.bos:
            return prompt._content[1:]
        return prompt._content

    def _render(self, messages: Sequence[Message]) -> str:
        if self._template is None:
            raise PromptError(
                "This model has no chat template. Load it with chat_template= as Jinja source or as one of "
                f"{', '.join(NAMED_FORMATS)}; or write the whole prompt yourself, with prepare(raw=True)."
            )
        guard = self._literal.guard
        guarded = [
            Message(
                message.role, tuple(guard(part) if isinstance(part, str) else part for part in message.parts)
            )
            for message in messages
        ]
        return self._template.render(guarded)


def _check_length(messages: Sequence[Message], context_size: int) -> None:
    length = sum(len(part) for message in messages for part in message.parts if isinstance(part, str))
    if length > max(_ALWAYS_COUNTED_CHARACTERS, _MOST_CHARACTERS_PER_TOKEN * context_size):
        raise ContextOverflowError(
            f"The prompt has {length:,} characters, far more than a context of {context_size:,} tokens "
            "holds. Shorten it, or raise context_size.",
            length // _MOST_CHARACTERS_PER_TOKEN + 1,
            context_size,
        )


def _join(messages: Sequence[Message]) -> str:
    if len(messages) > 1:
        raise PromptError("A raw prompt is a string, or a list of strings and images; not messages.")
    return "".join(
        encode_text(part).decode() if isinstance(part, str) else IMAGE_MARK for part in messages[0].parts
    )
