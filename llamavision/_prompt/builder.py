"""Builds a Prompt from messages: it reads the images, renders the template and tokenizes. No model runs."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count, pairwise
from typing import Any, TypeAlias

import numpy as np

from llamavision._cancellation import check_cancelled
from llamavision._constraints.schemas import schema_to_show
from llamavision._core import Vocab, encode_text
from llamavision._engine.content import Content, Item, Tile, count_tokens, tiles_of
from llamavision._families.family import Family
from llamavision._families.processors import Detail
from llamavision._media.documents.document import Page
from llamavision._media.pixels import Size
from llamavision._media.video_clip import Clip
from llamavision._prompt.chat_template import CHAT_FORMATS, IMAGE_MARKER, ChatTemplate
from llamavision._prompt.encoded_image import EncodedImage
from llamavision._prompt.image_encoder import ImageEncoder, absorbing
from llamavision._prompt.messages import Message, Part, Picture, Text
from llamavision._prompt.parsing import link_results
from llamavision._prompt.prompt import Prompt, PromptOptions, count_characters, map_strings
from llamavision._prompt.reasoning_formats import PendingReasoning, find_formats
from llamavision._prompt.special_tokens import SpecialTokenEscaper
from llamavision._prompt.tool_template import ToolTemplate
from llamavision._threads import cached_property
from llamavision.errors import ContextOverflowError, ImageError, PromptError

# Resizing is put off, as a cached image needs none. Once a prompt's pictures exceed this many bytes, the
# later ones are resized at once, to save memory.
_MAX_UNRESIZED_BYTES = 128 << 20
# Tokenizing takes about 100 times a text's size in memory, so a text that cannot fit is refused first.
_MIN_TEXT_LIMIT = 1 << 20
_MAX_CHARACTERS_PER_TOKEN = 64
_SCHEMA_CHARACTERS_PER_TOKEN = 4

# Qwen's templates mistake a user's message for a tool's result if it has these tags.
_RESULT_TAGS = ("<tool_response>", "</tool_response>")

# A picture's own size, and the size at which the model sees it.
_Sizing: TypeAlias = tuple[Size, Size]

# Marks the end of a started answer in rendered text. A lone surrogate, so no valid text can hold it.
_ANSWER_END = "\udc02"
_PARAGRAPH = "\n\n"


class PromptBuilder:
    """Safe to share between threads."""

    def __init__(self, vocab: Vocab, encoder: ImageEncoder | None, template: str | None) -> None:
        self._vocab = vocab
        self._encoder = encoder
        self.family = encoder.family if encoder else Family("")
        bos, eos = ("" if token is None else vocab.text(token) for token in (vocab.bos, vocab.eos))
        template = template or self.family.default_chat_format(bos, vocab.model.trained_context)
        self.template_source = template or ""
        self._template = chat = ChatTemplate(template, bos, eos, vocab.special_ids) if template else None
        self._reasoning_formats = chat.reasoning_formats if chat else find_formats("", vocab.special_ids)
        markers = [marker for form in self._reasoning_formats for marker in (form.start, form.end)]
        self._escaper = SpecialTokenEscaper(
            vocab, [chat.placeholder if chat else "", *markers, *_RESULT_TAGS]
        )
        self.stop_words = chat.stop if chat else ()
        self.thinks_by_default = chat is not None and chat.thinks_by_default

    @property
    def encoder(self) -> ImageEncoder:
        if self._encoder is None:
            raise ImageError("This model reads only text: it has no projector. Pass mmproj= to load.")
        return self._encoder

    @cached_property
    def tool_template(self) -> ToolTemplate:
        return ToolTemplate(self._chat_template(), is_brief=self.family.lists_tools_briefly)

    @cached_property
    def can_think(self) -> bool:
        """Whether the model reasons by default, or its template has a way to make it."""
        if self.thinks_by_default or self._template is None:
            return self.thinks_by_default
        asked = [Message.of("user", [Text("?")])]
        try:
            on, off = (render_prompt(self._template, asked, thinking, {})[0] for thinking in (True, False))
        except PromptError:  # the template needs variables
            return False
        return on != off

    def build(self, messages: Sequence[Message], options: PromptOptions, context_size: int) -> Prompt:
        laid_out = self._lay_out(messages, options, context_size)
        pictures = self._pictures(laid_out)
        images, sizings = self._tokenize_pictures(pictures, context_size)
        pages = [picture.image for picture in pictures if isinstance(picture.image, Page)]
        if told := self._with_schema(messages, options, context_size):
            prompt = self._prompt(self._lay_out(told, options, context_size), images, options, sizings, pages)
            # The schema is enforced anyway, so it gives way to the answer.
            if prompt.n_tokens <= context_size * 3 // 4:
                return prompt
        return self._prompt(laid_out, images, options, sizings, pages)

    def questioner(
        self,
        messages: Sequence[Message],
        options: PromptOptions,
        context_size: int,
        preprocess: Callable[[Prompt], Content],
    ) -> Callable[[str, str], Prompt]:
        """Returns a function that adds a question to the last message, and an opening to its answer.

        The pictures are read now, and only what `preprocess` makes of them is kept.
        """
        shown = messages[-1].with_parts([*messages[-1].parts, Text("?")])
        messages = self._lay_out([*messages[:-1], shown], options, context_size)
        images, _ = self._tokenize_pictures(self._pictures(messages), context_size)
        *history, last = (message.map_images(lambda _: "") for message in messages)
        *parts, mark = last.parts
        assert isinstance(mark, Text)
        before = Text(mark.text.removesuffix("?"))

        def ask(question: str, opening: str) -> Prompt:
            check_text_length("A question", len(question), context_size)
            started = [Message.of("assistant", [Text(opening)])] if opening else []
            asked = last.with_parts([*parts, before, Text(question)])
            return self._prompt([*history, asked, *started], images, options)

        tiles = iter(tiles_of(preprocess(ask("?", ""))))
        images = [[next(tiles) if isinstance(item, Tile) else item for item in image] for image in images]
        return ask

    def _with_schema(
        self, messages: Sequence[Message], options: PromptOptions, context_size: int
    ) -> Sequence[Message] | None:
        """Shows the answer's schema at the end of the last user message, which keeps all before it cached."""
        users = [index for index, message in enumerate(messages) if message.role == "user"]
        if options.schema is None or options.raw or not (users and self.family.follows_schemas):
            return None
        if len(text := schema_to_show(options.schema)) > _SCHEMA_CHARACTERS_PER_TOKEN * context_size:
            return None
        order = "Unless you call a tool, answer" if options.tools else "Answer"
        asked = messages[last := users[-1]]
        note = Text(f"{_PARAGRAPH * bool(asked.text())}{order} with JSON that fits this schema:\n{text}")
        return [*messages[:last], asked.with_parts([*asked.parts, note]), *messages[last + 1 :]]

    def _pictures(self, messages: Sequence[Message]) -> list[Picture]:
        pictures = [picture for message in messages for picture in message.pictures]
        if self.family.numbers_images and len(pictures) > 1:
            raise PromptError("llamavision can show this model only one image in a prompt.")
        return pictures

    def _prompt(
        self,
        messages: Sequence[Message],
        images: list[list[Item]],
        options: PromptOptions,
        sizings: Sequence[_Sizing] = (),
        pages: Sequence[Page] = (),
    ) -> Prompt:
        content, reasoning = self._tokenize(messages, images, options)
        continues = bool(options.raw or (messages[-1].role == "assistant" and messages[-1].parts))
        return Prompt(content, self, options, reasoning, partial(self._has_detail, sizings), pages, continues)

    def _lay_out(
        self, messages: Sequence[Message], options: PromptOptions, context_size: int
    ) -> list[Message]:
        _check_length(messages, options, context_size)
        if not options.raw and self._template and not self._template.placeholder:
            messages = [_separate_pictures(message, self.family.part_separator) for message in messages]
        return [_expand_clips(message, self.family) for message in messages]

    def _tokenize(
        self, messages: Sequence[Message], images: list[list[Item]], options: PromptOptions
    ) -> tuple[Content, PendingReasoning | None]:
        check_cancelled()
        text, reasoning = self._join(messages, options) if options.raw else self._render(messages, options)
        content: list[Item] = []
        for piece, image in zip(text.split(IMAGE_MARKER), [*images, []], strict=True):
            tokens = self._escaper.tokenize(piece)
            if content and tokens and (longer := absorbing(content[-1], tokens[0])):
                content[-1], tokens = longer, tokens[1:]
            content += [*tokens, *image]
        if self._vocab.bos is not None and self._vocab.adds_bos and content[:1] != [self._vocab.bos]:
            content.insert(0, self._vocab.bos)
        if not content:
            raise PromptError("The prompt is empty.")
        return content, reasoning

    def _tokenize_pictures(
        self, pictures: Sequence[Picture], context_size: int
    ) -> tuple[list[list[Item]], list[_Sizing]]:
        images: list[list[Item]] = []
        sizings: list[_Sizing] = []
        n_tokens = n_bytes = 0
        for picture in pictures:
            check_cancelled()
            encoder = self.encoder
            if isinstance(picture.image, EncodedImage):
                images.append(encoder.tokenize_encoded(picture.image))
            elif picture.next_frame is not None:
                frames = np.asarray(picture.image), picture.next_frame
                original = frames[0].shape[1], frames[0].shape[0]
                sizings.append((original, encoder.target_size(original, picture.detail)))
                images.append(encoder.tokenize_frame_pair(frames, picture.detail))
            else:
                assert not isinstance(picture.image, Clip)
                may_run = n_tokens <= context_size  # otherwise the prompt can only be counted
                pixels, original, size = encoder.read(picture.image, picture.detail, needs_pixels=may_run)
                sizings.append((original, size))
                n_bytes += pixels.nbytes
                resize_now = n_bytes > _MAX_UNRESIZED_BYTES
                images.append(encoder.tokenize(pixels, size, resize_now, picture.cacheable))
            n_tokens += count_tokens(images[-1])
        return images, sizings

    def _has_detail(self, sizings: Sequence[_Sizing], detail: Detail) -> bool:
        """Whether this detail would give each picture the size that it has."""
        return all(self.encoder.target_size(original, detail) == size for original, size in sizings)

    def content(self, prompt: Prompt, *, at_start: bool = True) -> Content:
        if prompt._owner is not self:
            raise PromptError("This Prompt was prepared by another model. Prepare it again with this one.")
        # A leading BOS is dropped in the middle of a sequence, unless the format opens every turn with one.
        only_first = self._vocab.adds_bos or (self._template is not None and self._template.opens_with_bos)
        if not at_start and only_first and prompt._content[0] == self._vocab.bos:
            return prompt._content[1:]
        return prompt._content

    def _render(
        self, messages: Sequence[Message], options: PromptOptions
    ) -> tuple[str, PendingReasoning | None]:
        template = self._chat_template()
        messages = [template.split_reasoning(message) for message in link_results(messages)]
        messages = list(map(self._escaper.escape_message, messages))
        variables = map_strings(self._escaper.escape, options.template_variables or {})
        has_tools = options.tools or any(one.tool_calls or one.role == "tool" for one in messages)
        if has_tools:
            tools = self._escaper.escape_data([tool.definition for tool in options.tools or ()])
            messages, tool_variables = self.tool_template.adapt(messages, tools)
            variables |= tool_variables
        text, reasoning = render_prompt(template, messages, bool(options.thinking), variables)
        return self._delimit_images(self.tool_template.reopen_turns(text) if has_tools else text), reasoning

    def _chat_template(self) -> ChatTemplate:
        if self._template is None:
            raise PromptError(
                "This model has no chat template. Load it with chat_template= as Jinja source or as one of "
                f"{', '.join(CHAT_FORMATS)}; or write the whole prompt yourself, with prepare(raw=True)."
            )
        return self._template

    def _delimit_images(self, rendered: str) -> str:
        indexes = count()
        return re.sub(IMAGE_MARKER, lambda _: self.encoder.delimit(IMAGE_MARKER, next(indexes)), rendered)

    def _join(
        self, messages: Sequence[Message], options: PromptOptions
    ) -> tuple[str, PendingReasoning | None]:
        """The text of a raw prompt. Its reply is searched for reasoning only if `thinking` is set."""
        if options.system or options.template_variables or options.tools:
            raise PromptError(
                "A raw prompt skips the chat template, so it takes no system, variables or tools."
            )
        if len(messages) > 1:
            raise PromptError("A raw prompt is a string, or a list of strings and images; not messages.")
        encode_text(messages[0].text())
        text = messages[0].text(IMAGE_MARKER)
        form = next(iter(self._reasoning_formats), None)
        if not options.thinking or form is None or form.is_closed_by(text):
            return text, None
        return text, PendingReasoning(form, form.is_opened_by(text), is_wanted=True)


def _separate_pictures(message: Message, separator: str) -> Message:
    parts = list(message.parts[:1])
    for before, part in pairwise(message.parts):
        is_beside_picture = isinstance(before, Picture) or isinstance(part, Picture)
        parts += [Text(separator), part] if is_beside_picture else [part]
    return message.with_parts(parts)


def _expand_clips(message: Message, family: Family) -> Message:
    """The message with text and frames in place of each clip."""
    parts: list[Part] = []
    for part in message.parts:
        if not isinstance(part, Picture) or not isinstance(part.image, Clip):
            parts.append(part)
            continue
        use_low = part.detail == "auto" or (part.detail == "high" and not family.tiles_video_frames)
        detail = "low" if use_low else part.detail
        for piece in family.video_format(part.image):
            if isinstance(piece, str):
                parts.append(Text(piece))
            else:
                parts.append(Picture(piece[0], detail, next_frame=piece[1] if len(piece) > 1 else None))
    return message.with_parts(parts)


def _check_length(messages: Sequence[Message], options: PromptOptions, context_size: int) -> None:
    texts = [
        text for one in messages for text in (one.text(), one.reasoning or "", *one.part_fields.values())
    ]
    calls = [[call.name, call.arguments] for message in messages for call in message.tool_calls]
    tools = [tool.definition for tool in options.tools or ()]
    length = sum(map(len, texts)) + count_characters([options.template_variables, calls, tools])
    check_text_length("The prompt", length, context_size)


def check_text_length(subject: str, length: int, context_size: int) -> None:
    if length > max(_MIN_TEXT_LIMIT, _MAX_CHARACTERS_PER_TOKEN * context_size):
        raise ContextOverflowError(
            f"{subject} has {length:,} characters, far more than a context of {context_size:,} tokens "
            "holds. Shorten it, or raise context_size.",
            length // _MAX_CHARACTERS_PER_TOKEN + 1,
            context_size,
        )


def render_prompt(
    template: ChatTemplate, messages: Sequence[Message], thinking: bool, variables: Mapping[str, Any]
) -> tuple[str, PendingReasoning | None]:
    """The prompt's text, and the reasoning that may come before the answer."""
    *history, started = messages if messages[-1].role == "assistant" else [*messages, Message("assistant")]
    reasoning = started.reasoning or ""
    if not started.parts:
        return _open_turn(template, history, reasoning, thinking, variables)
    text = _continue_answer(template, history, started, {**template.switches(thinking), **variables})
    if text is None:
        text = _open_turn(template, history, reasoning, False, variables)[0] + started.text(IMAGE_MARKER)
    return text, None


def _continue_answer(
    template: ChatTemplate, history: Sequence[Message], started: Message, variables: Mapping[str, Any]
) -> str | None:
    """Renders a prompt that ends inside `started`, like transformers' `continue_final_message`.

    Returns None if the template drops the started answer, or takes it for reasoning.
    """
    marked = started.with_parts([*started.parts, Text(f"{_ANSWER_END} ")])
    rendered = template.render([*history, marked], {**variables, "add_generation_prompt": False})
    text, found, rest = rendered.partition(_ANSWER_END)
    if not found or any(text.rfind(f.start) > text.rfind(f.end) for f in template.reasoning_formats):
        return None
    # A template that trimmed the space after the mark would have trimmed the answer's own too.
    return text if rest.startswith(" ") else text.rstrip()


def _open_turn(
    template: ChatTemplate,
    history: Sequence[Message],
    reasoning: str,
    thinking: bool,
    variables: Mapping[str, Any],
) -> tuple[str, PendingReasoning | None]:
    text = template.render(history, {**template.switches(thinking or bool(reasoning)), **variables})
    if not (formats := template.reasoning_formats):
        return text, None
    form = next((form for form in formats if form.is_opened_by(text)), formats[0])
    if form.is_closed_by(text):
        return text, None
    is_open = form.is_opened_by(text)
    if not is_open and not text.endswith(form.turn):
        text += form.turn
    if reasoning:
        text, is_open = text + ("" if is_open else form.opening) + reasoning, True
    if not thinking and (is_open or form.direct):
        return text + (form.closing if is_open else form.direct), None
    return text, PendingReasoning(form, is_open, thinking)
