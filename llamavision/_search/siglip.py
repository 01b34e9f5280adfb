"""SigLIP on a device: how it takes pictures and texts, and its two towers, each loaded when first needed."""

import os
import string
import threading
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, get_args

import numpy as np
from PIL import Image

from llamavision import _core
from llamavision._cancellation import check_cancelled
from llamavision._core import Floats
from llamavision._engine.job import Job
from llamavision._gguf.embedder import TOKEN_TABLE, TOKENIZER, EmbedderFile, TowerName
from llamavision._gguf.header import damaged
from llamavision._loading.plan import Precision
from llamavision._media.images import ImageSource, Pixels, read_reduced
from llamavision._threads import check_not_forked
from llamavision.errors import ModelError

# A pass has about this many positions. More would be no faster on a CPU, and others must wait for the pass.
_CPU_PASS_ROWS, _GPU_PASS_ROWS = 1600, 6400
# The widths of the image towers whose accuracy in int8 has been measured.
_INT8_WIDTHS = (768,)
# A JPEG is decoded at no less than this many times the tower's size. Decoding it smaller moves its vector,
# and these factors keep that error near the precision's own.
_INT8_OVERSAMPLING, _OVERSAMPLING = 1.5, 6
# No token is this long, so a text is cut to this many characters for each position before it is tokenized.
_MAX_TOKEN_LENGTH = 64
# A loaded tokenizer takes about this many times its size in the file.
_TOKENIZER_GROWTH = 16
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Siglip:
    """Any thread may call this. The passes take turns."""

    def __init__(
        self,
        file: EmbedderFile,
        device: str,
        cpu: _core.CpuRuntime,
        precision: Precision,
    ) -> None:
        self.settings = settings = file.settings
        self.name, self.width = file.header.path.name, settings.image.width
        self.max_text_tokens = settings.text.n_positions - 1  # the end token takes the last position
        self.device, self.threads = device, cpu.threads
        self.file, self._cpu = file, cpu
        self._contents = _core.MappedFile(file.header.path)
        exact = file.header.tensors["text.output.weight"].type == "F32"
        int8 = self.width in _INT8_WIDTHS if precision == "auto" else precision == "int8"
        # Texts are never in int8, so that a text's vector does not depend on what shares its pass.
        self._placements = {
            "image": _core.Placement(device, cpu, exact, int8),
            "text": _core.Placement(device, cpu, exact),
        }
        self.towers: dict[TowerName, _core.SiglipTower] = {}
        self._tokenizer: Any = None
        self._process, self._is_closed = os.getpid(), False
        self._turn = threading.RLock()  # the garbage collector may call `close` on the thread that holds it
        self._computing_for: Job[Any] | None = None
        self._calls: set[Job[Any]] = set()

    def batch_size(self, tower: TowerName) -> int:
        n_rows = _CPU_PASS_ROWS if self.device == "cpu" else _GPU_PASS_ROWS
        return max(1, n_rows // int(getattr(self.settings, tower).n_positions))

    def estimate_memory(self) -> dict[str, int]:
        """The bytes that each device holds once both towers have run."""
        on_device = 0
        for name in get_args(TowerName):
            tower = getattr(self.settings, name)
            n_floats = self.batch_size(name) * tower.n_positions * (4 * tower.width + tower.hidden_width)
            on_device += _core.FLOAT_BYTES * n_floats + sum(w.n_bytes for w in self.file.tower(name).values())
        uses = {"cpu": _TOKENIZER_GROWTH * self.file.header.tensors[TOKENIZER].n_bytes}
        return uses | {self.device: uses.get(self.device, 0) + on_device}

    def begin(self, call: Job[Any]) -> None:
        """From now on, closing fails the call, and ending the call aborts its pass."""
        self.check_usable()
        self._calls.add(call)
        call.on_done(partial(self._end, call))
        self.check_usable()  # again, as `close` may have missed the call

    def check_usable(self) -> None:
        check_not_forked(self._process, "embedder")
        if self._is_closed:
            raise ModelError("The embedder is closed.")
        if self._contents.has_changed():
            raise _core.changed_file_error(self._contents.name)

    def fit(self, image: ImageSource) -> Pixels:
        """Reads a picture, and squeezes it into the tower's square."""
        side, placement = self.settings.image_side, self._placements["image"]
        oversampling = _INT8_OVERSAMPLING if placement.int8 and placement.accelerator else _OVERSAMPLING
        picture = Image.fromarray(read_reduced(image, round(oversampling * side)))
        return np.asarray(picture.resize((side, side), Image.Resampling(self.settings.resample)))

    def embed_squares(self, squares: Sequence[Pixels], call: Job[Any]) -> Floats:
        """Each of the `squares` is a result of `fit`."""
        settings = self.settings
        patch, grid = settings.patch_side, settings.image_side // settings.patch_side
        pixels = np.stack(squares)[:, : grid * patch, : grid * patch].reshape(-1, grid, patch, grid, patch, 3)
        # A patch's row holds its red plane, then its green one and its blue one.
        patches = np.ascontiguousarray(pixels.transpose(0, 1, 3, 5, 2, 4)).reshape(len(squares), grid**2, -1)
        mean, deviation = (
            np.float32(255 * np.repeat(one, patch**2)) for one in (settings.mean, settings.deviation)
        )
        rows = patches - mean
        rows /= deviation
        with self._taking_turn(call):
            return self._run("image", rows)

    def embed_texts(self, texts: Sequence[str], call: Job[Any]) -> Floats:
        with self._taking_turn(call):
            tokens, places = np.unique(list(map(self._padded, texts)), return_inverse=True)
            rows = np.stack(list(map(self._token_row, tokens.tolist())))
            return self._run("text", rows[places.reshape(len(texts), -1)])

    def count_tokens(self, texts: Sequence[str], call: Job[Any]) -> list[int]:
        """A text that is too long for the tower gets a count over its limit, but not its full count."""
        with self._taking_turn(call):
            return [len(self._tokenize(text)) for text in texts]

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        self._is_closed = True
        for call in self._calls.copy():
            call.fail(ModelError("The embedder was closed."))
        with self._turn:
            self.towers.clear()
            self._tokenizer = None
            self._cpu.close()
            self._contents.close()
        _core.return_freed_memory()

    def _end(self, call: Job[Any]) -> None:
        self._calls.discard(call)
        if self._computing_for is call:
            self._cpu.abort_flag.requested = True

    @contextmanager
    def _taking_turn(self, call: Job[Any]) -> Iterator[None]:
        """Only worker threads wait here. They set no timeout, which would cost them their place in line."""
        with self._turn:
            try:
                self._computing_for = call
                check_cancelled()
                self.check_usable()
                yield
            finally:
                self._computing_for = None

    def _run(self, name: TowerName, inputs: Floats) -> Floats:
        if name not in self.towers:
            self.towers[name] = self._load(name)
        embeddings = None
        # An abort that was meant for the call before this one may come late, so the pass is tried again.
        while embeddings is None:
            self._cpu.abort_flag.requested = False
            check_cancelled()
            with suppress(_core.AbortedError):
                embeddings = self.towers[name].run(inputs, self.width)
        lengths: Floats = np.linalg.norm(embeddings, axis=1, keepdims=True)
        if not (np.isfinite(lengths) & (lengths > 0)).all():
            raise damaged(self.file.header.path, "its embeddings are zero or not finite")
        return embeddings / lengths

    def _load(self, name: TowerName) -> _core.SiglipTower:
        weights, tower = self.file.tower(name), getattr(self.settings, name)
        return _core.SiglipTower(
            weights,
            lambda part: self._read(weights[part].offset, weights[part].n_bytes),
            self._placements[name],
            n_layers=tower.n_layers,
            n_heads=tower.n_heads,
            epsilon=tower.epsilon,
        )

    def _tokenize(self, text: str) -> list[int]:
        """The start of the text, as the model was trained on it: in lower case, and with single spaces."""
        self._tokenizer = self._tokenizer or self._load_tokenizer()
        length, is_first = self.settings.text.n_positions, self.settings.generation == 1
        text = unicodedata.normalize("NFC", text).lower().translate(_NO_PUNCTUATION if is_first else {})
        text = " ".join(text.split(maxsplit=length)[:length])[: _MAX_TOKEN_LENGTH * length]
        return list(self._tokenizer.encode(text))

    def _padded(self, text: str) -> list[int]:
        tokens = [*self._tokenize(text)[: self.max_text_tokens], self._tokenizer.eos_id()]
        padding = self._tokenizer.eos_id() if self.settings.generation == 1 else self._tokenizer.pad_id()
        return tokens + [padding] * (self.settings.text.n_positions - len(tokens))

    def _load_tokenizer(self) -> Any:
        import sentencepiece  # slow to import

        header = self.file.header
        stored = header.tensors[TOKENIZER]
        data, tokenizer = self._read(stored.offset, stored.n_bytes), sentencepiece.SentencePieceProcessor()
        try:
            tokenizer.LoadFromSerializedProto(data)
        except (RuntimeError, ValueError) as error:
            raise damaged(header.path, f"its tokenizer cannot be read ({error})") from None
        has_ends = min(tokenizer.eos_id(), tokenizer.pad_id()) >= 0
        fits = tokenizer.GetPieceSize() <= header.tensors[TOKEN_TABLE].shape[-1]
        header.require(has_ends and fits, "its tokenizer is another model's")
        return tokenizer

    def _token_row(self, token: int) -> Floats:
        """The table stays on disk, as it is twice as large as the rest of the text tower."""
        table = self.file.header.tensors[TOKEN_TABLE]
        row_bytes = table.n_bytes // table.shape[-1]
        row = self._read(table.offset + token * row_bytes, row_bytes)
        return np.frombuffer(row, "<f2" if table.type == "F16" else "<f4").astype(np.float32)

    def _read(self, offset: int, size: int) -> bytes:
        check_cancelled()
        data = self._contents.read(offset, size)
        if len(data) < size or self._contents.has_changed():
            raise _core.changed_file_error(self._contents.name)
        return data
