"""libmtmd's own path from a prompt to logits, with none of llamavision's templating, tiling or batching."""

import ctypes
from contextlib import ExitStack
from functools import partial

import numpy as np

from llamavision._core.backends.devices import device_pointers
from llamavision._core.logs import last_error
from llamavision._core.native import LIBRARY_DIR, ffi, lib, path_bytes
from tests.devices import logit_tolerance

IMAGE = "<__media__>"
# With F32 weights only the order of sums differs. One changed letter moves these logits by 0.07 or more.
TOLERANCE = logit_tolerance(2e-3)

_BATCH = 2048


class _Text(ctypes.Structure):
    _fields_ = [
        ("text", ctypes.c_char_p),
        ("size", ctypes.c_size_t),
        ("add_special", ctypes.c_bool),
        ("parse_special", ctypes.c_bool),
    ]


def freed_on_exit(stack, pointer, free):
    assert pointer, last_error()
    stack.callback(free, pointer)
    return pointer


def tokenize(encoder, text, images, stack):
    """Calls `mtmd_tokenize`, which llamavision has no use for, and so does not bind."""
    mtmd, pointer = ctypes.CDLL(str(next(LIBRARY_DIR.glob("*mtmd*")))), ctypes.c_void_p
    mtmd.mtmd_bitmap_init.restype = mtmd.mtmd_input_chunks_init.restype = pointer
    bitmaps = (pointer * len(images))()
    for index, image in enumerate(images):
        bitmaps[index] = mtmd.mtmd_bitmap_init(image.shape[1], image.shape[0], image.tobytes())
        stack.callback(mtmd.mtmd_bitmap_free, pointer(bitmaps[index]))
    chunks = pointer(mtmd.mtmd_input_chunks_init())
    stack.callback(mtmd.mtmd_input_chunks_free, chunks)
    prompt = ctypes.byref(_Text(text.encode(), len(text.encode()), False, True))
    address = pointer(int(ffi.cast("uintptr_t", encoder)))
    assert mtmd.mtmd_tokenize(address, chunks, prompt, bitmaps, ctypes.c_size_t(len(images))) == 0, (
        last_error()
    )
    return ffi.cast("mtmd_input_chunks *", chunks.value)


def _tokens(chunks):
    tokens, count = [], ffi.new("size_t *")
    for index in range(lib.mtmd_input_chunks_size(chunks)):
        chunk = lib.mtmd_input_chunks_get(chunks, index)
        if lib.mtmd_input_chunk_get_type(chunk) == lib.MTMD_INPUT_CHUNK_TYPE_TEXT:
            tokens += ffi.unpack(lib.mtmd_input_chunk_get_tokens_text(chunk, count), count[0])
        else:
            tokens += [-1] * lib.mtmd_input_chunk_get_n_tokens(chunk)
    return tokens


def evaluate(files, text, images):
    """The tokens (-1 for an image's row) and last logits of `text`, which has an IMAGE for each image."""
    device_pointers()
    with ExitStack() as stack:
        own = partial(freed_on_exit, stack)
        params = lib.llama_model_default_params()
        params.devices = _cpu_only = ffi.new("ggml_backend_dev_t[]", [ffi.NULL])
        params.n_gpu_layers, params.progress_callback = 0, ffi.addressof(lib, "lv_ignore_progress")
        model = own(lib.lv_load_model(path_bytes(files[0]), params), lib.llama_model_free)

        params = lib.mtmd_context_params_default()
        params.use_gpu = params.warmup = False
        params.n_threads, params.flash_attn_type = 1, lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        encoder = own(lib.mtmd_init_from_file(path_bytes(files[1]), model, params), lib.mtmd_free)
        chunks = tokenize(encoder, text, images, stack)
        tokens = _tokens(chunks)

        params = lib.llama_context_default_params()
        params.n_ctx = len(tokens)
        params.n_batch = params.n_ubatch = _BATCH
        params.n_threads = params.n_threads_batch = 1
        params.type_k = params.type_v = lib.GGML_TYPE_F32
        params.op_offload, params.flash_attn_type = False, lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        context = own(lib.lv_context_new(model, params), lib.llama_free)

        rows, end = lib.llama_n_ubatch(context), ffi.new("int32_t *")
        assert lib.mtmd_helper_eval_chunks(encoder, context, chunks, 0, 0, rows, True, end) == 0, last_error()
        size = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
        return tokens, np.array(ffi.unpack(lib.llama_get_logits_ith(context, -1), size), np.float32)


def last_logits(model, items):
    """Ours, to compare."""
    with model.sequence() as sequence:
        return model.decode_batch({sequence: items})[0]
