"""An answer on a GPU, against libmtmd's own helper and with drafts off, on 2 GB of random weights."""

import time
from contextlib import ExitStack
from functools import partial

import numpy as np

import llamavision as lv
from benchmarks.support.full_width import PAIRS, pair_files
from benchmarks.support.harness import Sample, load_uncached, row, table
from llamavision import _core
from llamavision._core.backends.devices import device_pointers
from llamavision._core.native import ffi, lib, path_bytes
from tests.families.reference import IMAGE, freed_on_exit, tokenize
from tests.pictures import noise

PROMPT = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    f"<|im_start|>user\n{IMAGE}What is this?<|im_end|>\n<|im_start|>assistant\n"
)
N_TOKENS = 64


def add_arguments(parser):
    parser.add_argument("--device", default="gpu", help="as for load")


class Helper:
    """llama.cpp with its default settings, and a greedy loop."""

    def __init__(self, files, device, stack):
        own = partial(freed_on_exit, stack)
        gpu, threads = ffi.NULL if device == "cpu" else device_pointers()[device], _core.default_threads()
        params = lib.llama_model_default_params()
        params.devices = self._devices = ffi.new("ggml_backend_dev_t[]", [gpu, ffi.NULL])
        params.progress_callback = ffi.addressof(lib, "lv_ignore_progress")
        model = own(lib.lv_load_model(path_bytes(files.model), params), lib.llama_model_free)
        params = lib.mtmd_context_params_default()
        params.device, params.use_gpu, params.n_threads = gpu, bool(gpu), threads
        self._encoder = own(lib.mtmd_init_from_file(path_bytes(files.mmproj), model, params), lib.mtmd_free)
        params = lib.llama_context_default_params()
        params.n_ctx, params.n_threads, params.n_threads_batch = 8192, threads, threads
        self._context = own(lib.lv_context_new(model, params), lib.llama_free)
        self._batch = own(lib.lv_batch_new(self._context), lib.llama_batch_ext_free)
        self._logits = np.empty(lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model)), np.float32)

    def answer(self, picture):
        """The prompt's tokens, the seconds to the first token, and the seconds for the rest."""
        context, end, started = self._context, ffi.new("int32_t *"), time.perf_counter()
        lib.llama_memory_seq_rm(lib.llama_get_memory(context), 0, 0, -1)
        with ExitStack() as stack:
            chunks = tokenize(self._encoder, PROMPT, [picture], stack)
            assert lib.mtmd_helper_eval_chunks(self._encoder, context, chunks, 0, 0, 2048, True, end) == 0
            each = map(partial(lib.mtmd_input_chunks_get, chunks), range(lib.mtmd_input_chunks_size(chunks)))
            n_prompt = sum(map(lib.mtmd_input_chunk_get_n_tokens, each))
        logits = ffi.from_buffer("float[]", self._logits)
        ffi.memmove(logits, lib.llama_get_logits_ith(context, -1), self._logits.nbytes)
        first = time.perf_counter()
        for position in range(end[0], end[0] + N_TOKENS - 1):
            token = ffi.new("int32_t[]", [self._logits.argmax()])
            step = {"n_tokens": 1, "position": position, "tokens": token, "n_logits": 1, "logits": logits}
            assert lib.lv_decode(context, self._batch, [step], 1, True) == 0
        return n_prompt, first - started, time.perf_counter() - first


def our_answer(model, picture):
    never_end = dict.fromkeys(model.end_tokens, -100)
    reply = model.generate("What is this?", picture, max_tokens=N_TOKENS, temperature=0, logit_bias=never_end)
    assert len(reply.tokens) == N_TOKENS
    return reply.usage.prompt_tokens, reply.timings.first_token, reply.timings.generate


def compare(run, name):
    picture = noise(0, 896, 672)  # whole squares for every Qwen, so that neither side resizes it
    files = pair_files(run, name)
    with ExitStack() as stack:
        model = load_uncached(files, device=run.size(run.device, quick="auto"), speculate=False)
        helper = Helper(files, stack.enter_context(model).device, stack)
        contestants = {"ours": partial(our_answer, model, picture), "helper": partial(helper.answer, picture)}
        ours, theirs = (np.array(sample.values).T for sample in run.interleave(contestants, 5).values())
    assert ours[0, 0] == theirs[0, 0], "the prompts differ"
    for index, work in [(1, "first token"), (2, f"{N_TOKENS - 1} more tokens")]:
        mine, other = Sample(list(ours[index])), Sample(list(theirs[index]))
        ratio = other.median / mine.median
        row(f"{name}, {work}, on {model.device}", f"{mine:.3f}", f"{other:.3f}", f"{ratio:.2f}")


def answers(run):
    table("Work", "Ours, seconds", "libmtmd's helper", "Our speed against it")
    for name in PAIRS:
        compare(run, name)


def drafts(run):
    """Random weights write nothing like prose, so each answer is drawn at random from a few tokens."""
    table("Answer", "With drafts, seconds", "Without", "The speed with drafts")
    for name in PAIRS:
        load = partial(
            lv.load, pair_files(run, name), device=run.size(run.device, quick="auto"), progress=False
        )
        with load(speculate=True) as drafting, load(speculate=False) as plain:
            for kind, n_words in {"seldom repeats": 60, "always repeats": 1}.items():
                models = {"with": drafting, "without": plain}
                contestants = {
                    side: partial(seconds_to_write, run, one, n_words) for side, one in models.items()
                }
                fast, slow = run.interleave(contestants, 5).values()
                row(f"{name}, {kind}", f"{fast:.3f}", f"{slow:.3f}", f"{slow.median / fast.median:.2f}")


def seconds_to_write(run, model, n_words):
    bias = dict.fromkeys(range(40, 40 + n_words), 1000)
    options = {"temperature": 50, "top_k": n_words, "seed": 0, "logit_bias": bias}
    return model.generate("Hi", max_tokens=run.size(512, quick=16), **options).timings.generate


PARTS = [answers, drafts]
