"""The flags that several commands take, and what they mean."""

import json
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import llamavision as lv
from llamavision._families.common.image_processor import Detail
from llamavision._generation.options import Settings
from llamavision._prompt.chat_template import NAMED_FORMATS

_LOAD_FLAGS = (
    "mmproj",
    "revision",
    "device",
    "vision_device",
    "gpu_layers",
    "context_size",
    "threads",
    "accelerate",
    "chat_template",
)
_ANSWER_FLAGS: dict[str, tuple[Any, str]] = {
    "max_tokens": (int, "the longest answer (default: 512)"),
    "temperature": (float, "0, the default, always takes the likeliest token"),
    "top_k": (int, "sample from this many tokens"),
    "top_p": (float, "sample from this share of the probability"),
    "min_p": (float, "leave out tokens below this share of the likeliest one's probability"),
    "repeat_penalty": (float, "above 1 discourages repeating"),
    "seed": (int, "makes sampling repeatable"),
    "regex": (str, "a regular expression that the answer must match"),
    "timeout": (float, "give up after this many seconds"),
}


def add_source_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("-m", "--model", help="a hub repo (with :QUANT), an alias, a folder or a .gguf file")
    group.add_argument("--mmproj", help="the vision projector, if it is not found beside the model")
    group.add_argument("--revision", help="a branch, tag or commit of the hub repo")


def add_model_arguments(parser: ArgumentParser) -> None:
    add_source_arguments(parser)
    group = parser.add_argument_group("running")
    group.add_argument("--device", default="auto", help="auto, cpu, gpu, or a name that doctor lists")
    group.add_argument("--vision-device", help="where the vision encoder runs (default: as --device)")
    group.add_argument("--gpu-layers", type=int, metavar="N", help="put only this many layers on the GPU")
    group.add_argument("--context-size", type=int, metavar="N", help="in tokens (default: up to 8192)")
    group.add_argument("--threads", type=int, metavar="N", help="default: the cores this process may use")
    group.add_argument(
        "--no-accelerate", dest="accelerate", action="store_false", help="use only the stock CPU kernels"
    )
    group.add_argument(
        "--chat-template",
        type=_read_template,
        metavar="NAME_OR_FILE",
        help="a format's name, or a Jinja file",
    )


def load_model(arguments: Namespace, **options: Any) -> lv.Model:
    flags = {name: getattr(arguments, name) for name in _LOAD_FLAGS}
    return lv.load(arguments.model, **flags | options)


def add_answer_arguments(parser: ArgumentParser, *, detail: Detail = "auto") -> None:
    group = parser.add_argument_group("answer")
    group.add_argument(
        "--detail",
        type=read_detail,
        default=detail,
        help=f"low, auto, high or a cap on image tokens (default: {detail})",
    )
    for name, (kind, summary) in _ANSWER_FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, help=summary)
    group.add_argument(
        "--stop", action="append", metavar="TEXT", help="end the answer before this; repeatable"
    )
    group.add_argument(
        "--schema", type=_read_schema, metavar="JSON_OR_FILE", help="a JSON Schema for the answer"
    )
    group.add_argument("--grammar", type=_read_text, metavar="FILE", help="a GBNF grammar for the answer")


def answer_options(arguments: Namespace) -> lv.Options:
    """Only the options that were given. A bad one raises here, so call this before loading a model."""
    values = {
        name: getattr(arguments, name) for name in [*_ANSWER_FLAGS, "detail", "stop", "schema", "grammar"]
    }
    Settings.read(values)
    return {name: value for name, value in values.items() if value is not None}  # type: ignore[return-value]


def read_detail(text: str) -> Detail:
    if text not in ("low", "auto", "high") and not text.isdecimal():
        raise ArgumentTypeError(f"use low, auto, high or a number, not {text!r}")
    return int(text) if text.isdecimal() else text  # type: ignore[return-value]


def _read_text(path: str) -> str:
    """A file as editors save it: UTF-8, or UTF-16 with its mark."""
    try:
        data = Path(path).read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise ArgumentTypeError(f"could not read {path}: {error.strerror}") from error
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise ArgumentTypeError(f"{path} is not UTF-8 text; save it as that")
    if not text.strip():
        raise ArgumentTypeError(f"{path} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_template(name: str) -> str:
    if name in NAMED_FORMATS:
        return name
    if not os.path.exists(name):  # noqa: PTH110 (never raises)
        raise ArgumentTypeError(f"{name} is neither a file nor one of {', '.join(NAMED_FORMATS)}")
    text = _read_text(name)
    # Hub repos keep theirs inside chat_template.json or tokenizer_config.json.
    try:
        config = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if not isinstance(config, dict) or not isinstance(template := config.get("chat_template"), str):
        raise ArgumentTypeError(f"{name} is JSON, and has no chat_template string")
    return template


def _read_schema(text: str) -> Any:
    try:
        schema = json.loads(text if text.lstrip().startswith("{") else _read_text(text))
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"not valid JSON: {error}") from error
    if not isinstance(schema, dict):
        raise ArgumentTypeError("a JSON Schema is an object, in braces")
    return schema


def reply_json(reply: lv.Reply) -> dict[str, Any]:
    result = {"text": reply.text.strip(), "finish_reason": reply.finish_reason}
    try:
        parsed = {} if reply.parsed is None else {"parsed": reply.parsed}
    except lv.IncompleteError:
        parsed = {}
    return result | parsed | {"usage": asdict(reply.usage), "timings": asdict(reply.timings)}


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def print_files(files: lv.ModelFiles, as_json: bool) -> None:
    if as_json:
        print_json({"model": str(files.model), "mmproj": files.mmproj and str(files.mmproj)})
    else:
        print(*filter(None, [files.model, files.mmproj]), sep="\n")


def print_stream(stream: lv.Stream) -> lv.Reply:
    """Prints the answer as it comes, without the space that models put before it."""
    started = False
    for piece in stream:
        piece = piece if started else piece.lstrip()
        started |= bool(piece)
        print(piece, end="", flush=True)
    print(flush=True)
    return stream.reply
