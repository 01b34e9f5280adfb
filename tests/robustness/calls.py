"""Random calls of the public API, with some arguments replaced by things no caller should pass."""

import io
import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

import llamavision as lv
from tests.media.samples import saved
from tests.pictures import noise

CONTEXT_SIZE = 512

# None of these may name a host: any of them can end up as an image.
JUNK = [
    *(None, True, False, 0, -1, 1, 2**31, -(2**31) - 1, 2**64, 10**400, 0.5, -0.0, 1e-45, 1e308, 1j),
    *(math.nan, math.inf, -math.inf, Decimal("NaN"), Fraction(1, 3), np.float16("nan"), np.int8(-128)),
    *(np.uint64(2**64 - 1), np.True_, np.float64(2), np.str_("low"), np.ma.masked),
    *("", " ", "\0", "\ud800", "a\udc00\udc01", "x" * 5000, "data:", "data:;base64,AAAA", "{{ 1 / 0 }}", "("),
    *(b"", b"\xff\xd8\xff", bytearray(9), memoryview(b"abcd").cast("i"), Path(), Path("absent.png")),
    *([], [None], [[]], [-1], [2**40], [0.5], [""], ["a", "a"], ("a", "b", "c"), {1, 2}, range(3)),
    *({}, {None: None}, {-1: 1}, {1: math.nan}, {"role": "user"}, {"type": []}, {"$ref": "#"}),
    *([{}], [{"role": [], "content": 1}], [{"role": "user", "content": [{"type": "image_url"}]}]),
    *(np.zeros(0), np.zeros(()), np.arange(3), np.zeros((2, 2), object), np.full((4, 4), np.nan)),
    *(np.zeros((1, 1), bool), np.zeros((0, 0, 3), np.uint8), np.array(["a", "b"])),
    *(Image.new("RGB", (0, 0)), io.StringIO("a"), io.BytesIO(), object(), object, int, len, ...),
]
TEXTS = [
    *(
        "Hi",
        "What is it?",
        "",
        " \n",
        "é€😀\u200b",
        "a\0b",
        "<image>",
        "<__media__>",
        "<|im_end|><|im_start|>",
    ),
    *(
        "<start_of_image>",
        "<|vision_start|><|image_pad|><|vision_end|>",
        "</s><s>",
        "word " * 30,
        "long " * 200,
    ),
]
GRAMMARS = [
    *('root ::= "yes" | "no"', "root ::= [a-z]+", 'root ::= ""', 'root ::= root "a"', "root ::= missing"),
    *(
        'other ::= "a"',
        'root ::= a\na ::= b "x"\nb ::= a',
        'root ::= ("a"*)*',
        'root ::= "a"{5,2}',
        "root ::= .",
    ),
    *(
        'root ::= "a"{99999999999}',
        r'root ::= "\U7fffffff"',
        r'root ::= "\x00"',
        "root ::= [z-a]",
        "root ::= []",
    ),
    *(
        "root ::= <[999999]>",
        "root ::= <[1]> <[2]>",
        "root ::= !<[1]>",
        "root ::= <|im_end|>",
        "root ::= <a>",
    ),
    "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000,
    'root ::= ((("a"{900}){900}){900}){900}',
]
REGEXES = ["[a-z]{3}", "", "(a*)*b", "a{999999999}", "[^\\s\\S]", "(?=a)", "\\1", "😀+", "(" * 999, "\\x00"]


@dataclass
class Answer:
    yes: bool


SCHEMAS = [
    *(Answer, list[int], {"type": "boolean"}, {"enum": []}, {"type": "string", "pattern": "("}, {"not": {}}),
    *({"type": "integer", "minimum": 5, "maximum": 1}, {"const": math.nan}, {"const": "\ud800"}),
    {"type": "array", "minItems": 10**9},
]
OPTIONS = {
    "temperature": [0, 1e-4, 1, 1000],
    "top_k": [0, 1, 10**6],
    "top_p": [0, 0.5, 1],
    "min_p": [0, 0.5, 1],
    "repeat_penalty": [0.001, 1.2, 1000],
    "frequency_penalty": [-1000, 1],
    "presence_penalty": [-1000, 1],
    "logit_bias": [{5: 1e6}, {5: -math.inf}, dict.fromkeys(range(260), -math.inf)],
    "seed": [0, -5, 2**32 - 1],
    "stop": ["a", ["e", "the"], "😀"],
    "logprobs": [True, 0, 100],
    "timeout": [0, 0.001, 1000],
    "detail": ["low", "auto", 1, 100],
    "system": TEXTS,
    "thinking": [True, False],
    "template_variables": [{"enable_thinking": True}, {"a": ["<|im_end|>", {"b": 1}]}, {"messages": []}],
    "skip_special_tokens": [True],
    "schema": SCHEMAS,
    "regex": REGEXES,
    "grammar": GRAMMARS,
    "tools": [
        [Answer],
        [{"name": "f"}],
        *([{"name": "f", "parameters": {"properties": {"a": s}}}] for s in SCHEMAS),
    ],
    "tool_choice": ["auto", "none", "required", "f"],
    "unknown": [1],
}


class Caller:
    """Keeps sequences, conversations and encoded images from call to call, as a program would."""

    def __init__(self, model, random):
        self.model, self.random = model, random
        self.sequences, self.chat = [], model.chat()
        self.encoded = model.encode_image(noise(0), detail="low")
        self.files = [saved(noise(1), kind) for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")]
        self.actions = [getattr(self, name) for name in dir(self) if name.startswith("call_")]

    def either(self, *good):
        return self.random.choice(JUNK if self.random.random() < 0.1 else good)

    def flag(self):
        """Anything with a truth value, as Python's own flags take."""
        value = self.either(False, True)
        return value.size > 0 if isinstance(value, np.ndarray) else value

    def some(self, make, most=3):
        return self.either([make() for _ in range(self.random.randint(0, most))])

    def mangled(self, data):
        data = bytearray(data[: self.random.choice([len(data), self.random.randrange(1, len(data))])])
        for _ in range(self.random.randint(0, 3)):
            data[self.random.randrange(min(len(data), 400))] = self.random.randrange(256)
        return bytes(data)

    def text(self):
        return self.either(*TEXTS)

    def token(self):
        return self.either(self.random.randrange(-2, self.model.vocab_size + 2))

    def image(self):
        pixels = noise(2, *self.random.choices([1, 2, 3, 17, 40, 150], k=2))
        file = self.mangled(self.random.choice(self.files))
        return self.either(pixels, pixels.T / 255, Image.fromarray(pixels), file, self.encoded)

    def part(self):
        if self.random.random() < 0.5:
            return self.either(self.text(), {"type": "text", "text": self.text()})
        image = self.image()
        return self.either(image, {"type": "image", "image": image, "detail": self.either("low", None)})

    def message(self):
        role = self.either("user", "user", "assistant", "system")
        reasoning = {"reasoning_content": self.text()} if self.random.random() < 0.1 else {}
        return {"role": role, "content": self.either(self.text(), self.some(self.part)), **reasoning}

    def request(self):
        prompt = self.either(self.text(), self.text(), self.some(self.part), self.some(self.message))
        return prompt, self.either((), (), self.image(), self.some(self.image, 2))

    def options(self):
        names = self.random.sample(list(OPTIONS), self.random.randint(0, 3))
        return {"max_tokens": self.either(1, 3, 8)} | {name: self.either(*OPTIONS[name]) for name in names}

    def sequence(self):
        if not self.sequences or self.random.random() < 0.1:
            self.sequences = [*self.sequences[-3:], self.model.sequence()]
        return self.random.choice(self.sequences)

    def call_generate(self):
        return self.model.generate(*self.request(), **self.options()).parsed

    def call_generate_text(self):
        return self.model.generate("Hi", **self.options()).parsed

    def call_stream(self):
        with self.model.stream(*self.request(), **self.options()) as stream:
            for _ in range(self.random.randint(0, 3)):
                next(self.random.choice([stream, stream.events()]), None)
        return stream.reply

    def call_generate_batch(self):
        kept = self.flag()
        self.model.generate_batch(self.some(self.request), return_exceptions=kept, **self.options())

    def call_choose(self):
        chances = self.model.choose(*self.request(), options=self.either(["yes", "no"], self.some(self.text)))
        assert math.isclose(sum(chances.values()), 1)

    def call_extract(self):
        kinds = [
            {"type": "boolean"},
            {"enum": self.some(self.text)},
            {"type": self.either("string", ["integer", "null"])},
        ]
        field = self.random.choice(kinds) | {
            self.random.choice(["description", "maxLength", "items"]): self.either(3)
        }
        schema = self.either({"properties": {str(self.text()): self.either(field), "a": {"type": "boolean"}}})
        result = self.model.extract(self.image(), schema=schema, max_tokens=self.either(4))
        assert all(0 <= chance <= 1 for chance in result.confidence.values())

    def call_locate(self):
        self.model.locate(
            self.text(), self.image(), detail=self.either("low", 100), max_tokens=self.either(4)
        )

    def call_chat(self):
        if self.random.random() < 0.3:
            self.chat = self.model.chat(self.either(None, self.text()), overflow=self.either("raise", "drop"))
        self.chat.ask(*self.request(), **self.options())

    def call_prepare(self):
        detail, raw = self.either("low", "auto", "high", 64), self.flag()
        prompt = self.model.prepare(*self.request(), detail=detail, raw=raw)
        assert len(prompt.tokens) == prompt.n_tokens
        self.model.generate(prompt, max_tokens=1)

    def call_read_image(self):
        lv.read_image(self.image(), channels=self.either("rgb", "bgr"), max_pixels=self.either(None, 100))

    def call_clip(self):
        frames = [self.image() for _ in range(self.random.randint(0, 3))]
        timing = self.random.choice(
            [{"fps": self.either(None, 2)}, {"times": self.either([0, self.either(5)])}]
        )
        clip = lv.Clip(frames, max_frames=self.either(1, 3), end=self.either(None, 1), **timing)
        self.model.generate(self.text(), clip, **self.options())

    def call_watch(self):
        frames = [self.image() for _ in range(self.random.randint(0, 2))]
        settings = self.random.choice([self.options(), {"options": self.either(["yes", "no"])}])
        settings["region"] = self.either(None, (0, 0, 2, self.either(1)))
        settings["ignore"] = self.either(None, [(0, 0, 2, self.either(1))])
        watch = self.model.watch(frames, self.text(), every=self.either(None, 0), **settings)
        list(watch.events() if "options" in settings else watch)

    def call_encode_image(self):
        self.encoded = self.model.encode_image(self.image(), detail=self.either("low", "auto", 100))

    def call_with_embeddings(self):
        value = self.random.choice([0, 1, 60000, 1e30, math.nan])
        rows = np.full(self.encoded.embeddings.shape, value)
        self.model.generate("Hi", self.encoded.with_embeddings(self.either(rows, rows[1:])), max_tokens=2)

    def call_save_and_load(self):
        self.encoded.save(self.either(path := Path("image.safetensors")))
        self.encoded.save(path)
        path.write_bytes(self.mangled(path.read_bytes()))
        self.encoded = lv.EncodedImage.load(self.either(path))

    def call_tokens(self):
        self.model.detokenize(self.model.tokenize(self.text(), special=self.flag()))
        self.model.detokenize(self.some(self.token), as_bytes=self.flag())

    def call_decode_batch(self):
        def items():
            return self.some(lambda: self.random.choice([self.token(), self.token(), self.encoded]), 4)

        batch = {self.sequence(): items() for _ in range(self.random.randint(0, 3))}
        before = [sequence.n_tokens for sequence in batch]
        try:
            self.model.decode_batch(self.either(batch), all_logits=self.flag())
        except lv.Error:
            assert [sequence.n_tokens for sequence in batch] == before
            raise

    def call_sequence(self):
        sequence = self.sequence()
        sequence.truncate(self.either(self.random.randint(0, sequence.n_tokens)))
        self.sequences = [*self.sequences[-3:], sequence.fork()]
        if self.random.random() < 0.2:
            sequence.close()

    def call_load(self):
        rope = {"type": self.either("linear", "yarn", "dynamic"), "factor": self.either(1, 4, 1e9)}
        choices = {
            "device": ["cpu", "auto", "cuda:9"],
            "vision_device": ["cpu", None],
            "gpu_layers": [0, None],
            "context_size": [2, 30, 257],
            "chat_template": ["chatml", "{{ messages }}", "{% for", "{{ messages[0].content * 2 }}"],
            "rope": [rope, {"base": self.either(1, 1e9)}],
            "cache_bytes": [0, 100],
            "max_pending": [1],
            "mmproj": [False],
            "precision": ["16-bit", "int8"],
        }
        options = {name: self.either(*choices[name]) for name in self.random.sample(list(choices), 2)}
        options |= {"reuse_prefix": self.flag(), "accelerate": self.flag()}
        with lv.load(self.model.files, **{"threads": 1, "context_size": CONTEXT_SIZE} | options) as model:
            model.generate("Hi", max_tokens=2)
        model.generate("Hi")
