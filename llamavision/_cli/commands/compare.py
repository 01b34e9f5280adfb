"""`llamavision compare REFERENCE CANDIDATE PICTURE...`

The reference answers greedily, and the candidate is then fed that same answer. Both thus predict each token
from the same text, so that one early difference does not count against all the rest.
"""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import llamavision as lv
from llamavision._cli import flags, inputs, output

_COSTS = {
    "model_bytes": ("Model, MB", 1e-6),
    "mmproj_bytes": ("Projector, MB", 1e-6),
    "encode_seconds": ("Encoding, ms a picture", 1e3),
    "prefill_tokens_per_second": ("Prompt, tokens/s", 1),
    "generate_tokens_per_second": ("Answer, tokens/s", 1),
}


@dataclass(frozen=True)
class _Trace:
    """One model's embeddings, logits and times for one picture."""

    embeddings: NDArray[np.float32]
    tokens: list[int]
    logits: NDArray[np.float32]
    """For each of `tokens`, the logits that the model gave just before it."""
    prompt_tokens: int
    encode: float
    prefill: float
    generate: float


def add_compare_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("reference", metavar="REFERENCE", help="the more exact copy, such as owner/repo:F16")
    parser.add_argument("candidate", metavar="CANDIDATE", help="the smaller copy of the same model")
    parser.add_argument("pictures", nargs="+", metavar="PICTURE", help="files or URLs")
    parser.add_argument("--prompt", default="Describe this picture.", help="asked about each picture")
    parser.add_argument(
        "--max-tokens", type=int, default=64, metavar="N", help="the longest answer (default: 64)"
    )
    parser.add_argument("--detail", type=flags.parse_detail, default="auto", help="as for ask")
    for side in ("reference", "candidate"):
        parser.add_argument(f"--{side}-mmproj", metavar="MMPROJ", help=f"the {side}'s projector")
    parser.add_argument("--device", default="auto", help="auto, cpu, gpu, or a name that doctor lists")
    parser.add_argument("--threads", type=int, metavar="N", help="default: the cores this process may use")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run_compare(arguments: Namespace) -> None:
    if arguments.max_tokens < 1:
        raise lv.PromptError("--max-tokens must be at least 1.")
    images = [lv.read_image(inputs.literal(picture)) for picture in arguments.pictures]
    reference_files = lv.download(arguments.reference, mmproj=arguments.reference_mmproj)
    candidate_files = lv.download(arguments.candidate, mmproj=arguments.candidate_mmproj)

    # The models are loaded one at a time, as two large ones may not fit in memory together.
    with _load(reference_files, images[0], arguments) as model:
        vocabulary = _vocabulary(model)
        reference = [_trace(model, image, None, arguments) for image in images]
    with _load(candidate_files, images[0], arguments) as model:
        if _vocabulary(model) != vocabulary:
            raise lv.ModelError("These are not copies of one model: their vocabularies differ.")
        pairs = [
            (trace, _trace(model, image, trace.tokens, arguments))
            for image, trace in zip(images, reference, strict=True)
        ]

    report = {
        **_differences(pairs),
        "pictures": [
            {"picture": name, **_differences([pair])}
            for name, pair in zip(arguments.pictures, pairs, strict=True)
        ],
        "reference": _costs(reference_files, reference),
        "candidate": _costs(candidate_files, [trace for _, trace in pairs]),
    }
    if arguments.json:
        output.print_json(report)
    else:
        _print_tables(report)


def _load(files: lv.ModelFiles, image: NDArray[np.uint8], arguments: Namespace) -> lv.Model:
    """Loads a model with caches and drafts off, and pages its weights in, so that the times are fair."""
    plain: dict[str, Any] = {"cache_bytes": 0, "reuse_prefix": False, "speculate": False}
    model = lv.load(files, device=arguments.device, threads=arguments.threads, **plain)
    model.generate(arguments.prompt, image, detail="low", max_tokens=2)
    return model


def _vocabulary(model: lv.Model) -> bytes:
    return model.detokenize(range(model.vocab_size), as_bytes=True)


def _trace(
    model: lv.Model, image: NDArray[np.uint8], answer: list[int] | None, arguments: Namespace
) -> _Trace:
    started = time.perf_counter()
    encoded = model.encode_image(image, detail=arguments.detail)
    encoded_at = time.perf_counter()
    prompt = model.prepare(arguments.prompt, encoded)
    tokens: list[int] = []
    with model.sequence() as sequence:
        logits = [model.decode_batch({sequence: prompt})[0]]
        prefilled_at = time.perf_counter()
        while len(tokens) < (len(answer) if answer else arguments.max_tokens):
            tokens.append(answer[len(tokens)] if answer else int(logits[-1].argmax()))
            logits.append(model.decode_batch({sequence: tokens[-1:]})[0])
            if tokens[-1] in model.end_tokens:
                break
    seconds = np.diff([started, encoded_at, prefilled_at, time.perf_counter()]).tolist()
    return _Trace(encoded.embeddings, tokens, np.stack(logits[:-1]), prompt.n_tokens, *seconds)


def _differences(pairs: Sequence[tuple[_Trace, _Trace]]) -> dict[str, float]:
    if any(a.embeddings.shape != b.embeddings.shape for a, b in pairs):
        raise lv.ModelError("These are not copies of one model: their embeddings differ in shape.")
    cosines = np.concatenate([_cosines(a.embeddings, b.embeddings) for a, b in pairs])
    divergences = np.concatenate([_divergences(a.logits, b.logits) for a, b in pairs])
    agreements = np.concatenate([a.logits.argmax(1) == b.logits.argmax(1) for a, b in pairs])
    return {
        "tokens": len(agreements),
        "embedding_cosine": float(cosines.mean()),
        "worst_embedding_cosine": float(cosines.min()),
        "kl_divergence": float(divergences.mean()),
        "worst_kl_divergence": float(divergences.max()),
        "top_token_agreement": float(agreements.mean()),
    }


def _cosines(a: NDArray[np.float32], b: NDArray[np.float32]) -> Any:
    def dot(x: NDArray[np.float32], y: NDArray[np.float32]) -> Any:
        return np.einsum("ij,ij->i", x, y, dtype=np.float64)

    return dot(a, b) / np.maximum(np.sqrt(dot(a, a) * dot(b, b)), 1e-300)


def _divergences(reference: NDArray[np.float32], candidate: NDArray[np.float32]) -> Any:
    """KL(reference || candidate) for each row, in nats."""

    def log_softmax(logits: NDArray[np.float32]) -> Any:
        # A model may rule a token out with -inf.
        shifted = np.maximum(logits.astype(np.float64) - logits.max(1, keepdims=True), -1e4)
        return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))

    p, q = log_softmax(reference), log_softmax(candidate)
    return np.maximum((np.exp(p) * (p - q)).sum(1), 0)


def _costs(files: lv.ModelFiles, traces: Sequence[_Trace]) -> dict[str, Any]:
    return {
        "model": str(files.model),
        "mmproj": str(files.mmproj),
        "model_bytes": sum(path.stat().st_size for path in files.shards),
        "mmproj_bytes": files.mmproj.stat().st_size if files.mmproj else 0,
        "encode_seconds": sum(t.encode for t in traces) / len(traces),
        "prefill_tokens_per_second": sum(t.prompt_tokens for t in traces) / sum(t.prefill for t in traces),
        "generate_tokens_per_second": sum(len(t.tokens) for t in traces) / sum(t.generate for t in traces),
    }


def _print_tables(report: dict[str, Any]) -> None:
    rows = [*report["pictures"], {**report, "picture": "All"}]
    width = min(max(24, *(len(row["picture"]) for row in rows)), 48)
    print(f"{'':{width}} {'Tokens':>6} {'Cosine (worst)':>18} {'KL (worst)':>16} {'Same top token':>15}")
    for row in rows:
        cosine = f"{row['embedding_cosine']:.5f} ({row['worst_embedding_cosine']:.5f})"
        divergence = f"{row['kl_divergence']:.4f} ({row['worst_kl_divergence']:.4f})"
        name, agreement = row["picture"][-width:], row["top_token_agreement"]
        print(f"{name:{width}} {row['tokens']:6} {cosine:>18} {divergence:>16} {agreement:15.1%}")
    print(f"\n{'':{width}} {'Reference':>10} {'Candidate':>10} {'Ratio':>6}")
    for key, (label, scale) in _COSTS.items():
        before, after = report["reference"][key] * scale, report["candidate"][key] * scale
        print(f"{label:{width}} {before:10.1f} {after:10.1f} {after / before:6.2f}")
