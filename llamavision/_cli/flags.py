"""The flags that several commands share."""

import hashlib
import json
import os
from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace, _ArgumentGroup
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any, cast, get_args

import llamavision as lv
from llamavision._files import read_text
from llamavision._tasks.keywords import task_for
from llamavision._tasks.task import BatchTask

_LOAD_FLAGS = (
    *("mmproj", "lora", "revision", "device", "vision_device", "gpu_layers", "context_size"),
    *("max_sequences", "kv_cache_type", "threads", "accelerate", "precision", "speculate", "chat_template"),
)
_NUMBER_FLAGS = ("max_tokens", *(name for name, spec in lv.OPTIONS.items() if spec.sampling), "timeout")


class _ReadFile(Action):
    """Reads a flag's file with the function `const`, and notes its name, so that no output replaces it."""

    def __call__(self, parser: ArgumentParser, arguments: Namespace, name: Any, flag: object = None) -> None:
        try:
            setattr(arguments, self.dest, self.const(name))
        except ArgumentTypeError as error:
            raise ArgumentError(self, str(error)) from error
        arguments.files_read = [*getattr(arguments, "files_read", ()), name]


def add_source_arguments(parser: ArgumentParser, action: str | type[Action] = "store") -> None:
    """`action` is what argparse does with each -m."""
    group = parser.add_argument_group("model")
    summary = "a hub repo (with :QUANT), an alias, a folder or a .gguf file"
    group.add_argument("-m", "--model", action=action, help=summary)
    group.add_argument("--mmproj", help="the vision projector, if it is not found beside the model")
    group.add_argument("--no-mmproj", dest="mmproj", action="store_const", const=False, help="read only text")
    group.add_argument("--revision", help="a branch, tag or commit of the hub repo")


def add_model_arguments(parser: ArgumentParser, action: str | type[Action] = "store") -> None:
    add_source_arguments(parser, action)
    group = parser.add_argument_group("running")
    group.add_argument(
        "--lora", action="append", type=_parse_adapter, metavar="FILE[:SCALE]", help="an adapter; repeatable"
    )
    add_device_arguments(group)
    group.add_argument("--vision-device", help="where the vision encoder runs (default: as --device)")
    group.add_argument("--gpu-layers", type=int, metavar="N", help="put only this many layers on the GPU")
    group.add_argument("--context-size", type=int, metavar="N", help="in tokens (default: up to 8192)")
    group.add_argument("--max-sequences", type=int, metavar="N", help="how many requests run at once")
    group.add_argument(
        "--kv-cache-type", choices=("f16", "q8_0"), default="f16", help="q8_0 halves the context's memory"
    )
    group.add_argument(
        "--no-speculate",
        dest="speculate",
        action="store_false",
        help="write one token a pass, with no drafts",
    )
    group.add_argument(
        "--chat-template",
        action=_ReadFile,
        const=_read_template,
        metavar="NAME_OR_FILE",
        help="a format's name, or a Jinja file",
    )


def add_device_arguments(group: _ArgumentGroup) -> None:
    """The flags that a model and an embedder have in common."""
    group.add_argument("--device", default="auto", help="auto, cpu, gpu, or a name that doctor lists")
    group.add_argument("--threads", type=int, metavar="N", help="default: the cores this process may use")
    group.add_argument(
        "--no-accelerate", dest="accelerate", action="store_false", help="use only the stock CPU kernels"
    )
    group.add_argument(
        "--precision",
        choices=get_args(lv.Precision),
        default="auto",
        help="how the CPU computes the vision encoder",
    )


def load_settings(arguments: Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in _LOAD_FLAGS}


def load_model(arguments: Namespace, **options: Any) -> lv.Model:
    return lv.load(arguments.model, **load_settings(arguments) | options)


def add_document_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("documents")
    group.add_argument("--pages", metavar="LIST", help="which to read, such as 1-3,7 (default: all)")
    group.add_argument("--dpi", type=float, help="draw a PDF at this resolution (default: the model's)")
    group.add_argument("--password", help="the password of an encrypted PDF")


def add_task_arguments(parser: ArgumentParser) -> None:
    """Adds the flags that score options or extract fields, in place of writing an answer."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--option", action="append", dest="options", help="score this answer; repeatable")
    group.add_argument(
        "--extract",
        action=_ReadFile,
        const=_read_object,
        metavar="JSON_OR_FILE",
        help="in place of a question, ask for each field of this JSON Schema",
    )
    add_locale_argument(parser)


def add_locale_argument(parser: ArgumentParser) -> None:
    summary = "how the fields' dates and numbers are printed, such as en-GB"
    parser.add_argument("--locale", metavar="NAME", help=summary)


def as_flag(name: str) -> str:
    return "--option" if name == "options" else f"--{name.replace('_', '-')}"


def read_task(arguments: Namespace, question: str | None) -> BatchTask[Any]:
    """The task that the flags ask for. A mistake in them raises here, so call this before loading a model."""
    task = task_for(
        answer_options(arguments), arguments.options, arguments.extract, arguments.locale, as_flag
    )
    if (question is not None) != task.takes_prompt:
        raise lv.PromptError("Give either a question, or a schema with --extract.")
    return task


def add_answer_arguments(
    parser: ArgumentParser, *, detail: lv.Detail = "auto", only: Container[str] = lv.OPTIONS
) -> None:
    """A new flag must default to None, or it would change the settings hash in `batch`'s output."""
    group = parser.add_argument_group("answer")

    def add(name: str, shown_default: object = None, note: str = "", **extra: Any) -> None:
        note += "" if shown_default is None else f" (default: {shown_default})"
        if name in only:
            group.add_argument(as_flag(name), help=lv.OPTIONS[name].description + note, **extra)

    add("detail", detail, type=parse_detail, default=detail)
    add("system")
    add("thinking", action="store_true", default=None)
    add("template_variables", action=_ReadFile, const=_read_object, metavar="JSON_OR_FILE")
    for name in _NUMBER_FLAGS:
        add(name, lv.OPTIONS[name].default, type=lv.OPTIONS[name].number)
    add("stop", note="; repeatable", action="append", metavar="TEXT")
    add("skip_special_tokens", action="store_true", default=None)
    add("schema", action=_ReadFile, const=_read_object, metavar="JSON_OR_FILE")
    add("regex")
    add("grammar", action=_ReadFile, const=_read_text, metavar="FILE")
    add("prediction", action=_ReadFile, const=_read_text, metavar="FILE")


def answer_options(arguments: Namespace) -> lv.Options:
    """Only the options that were given. A bad one raises here, so call this before loading a model."""
    options = {name: value for name in lv.OPTIONS if (value := getattr(arguments, name, None)) is not None}
    lv.check_options(**options)
    return cast(lv.Options, options)


def hash_settings(arguments: Namespace, **others: object) -> str:
    """Hashes the settings that decide the answers. Unset flags are left out, so new flags change no hash."""
    settings = answer_options(arguments)
    settings.pop("timeout", None)
    settings.pop("prediction", None)
    settings.pop("system", None)  # added back below, unless it is empty
    named = {"system": arguments.system, "template": arguments.chat_template, **others}
    named["lora"] = [
        (lv.ModelFiles(Path(name).expanduser()).fingerprint(), float(scale))
        for name, scale in arguments.lora or ()
    ]
    given = dict(settings) | {name: value for name, value in named.items() if value}
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]


def parse_detail(text: str) -> lv.Detail:
    if text not in ("low", "auto", "high") and not text.isdecimal():
        raise ArgumentTypeError(f"use low, auto, high or a number, not {text!r}")
    return int(text) if text.isdecimal() else text  # type: ignore[return-value]


def _read_text(path: str) -> str:
    if not (text := read_text(path, ArgumentTypeError)).strip():
        raise ArgumentTypeError(f"{path} is empty")
    return text


def _parse_adapter(text: str) -> tuple[str, float]:
    name, _, scale = text.rpartition(":")
    with suppress(ValueError):
        if name:
            return name, float(scale)
    return text, 1


def _read_template(name: str) -> str:
    if name in (formats := get_args(lv.ChatFormat)):
        return name
    if not os.path.exists(name):  # noqa: PTH110 (never raises)
        raise ArgumentTypeError(f"{name} is neither a file nor one of {', '.join(formats)}")
    text = _read_text(name)
    # Hub repos keep their template inside chat_template.json or tokenizer_config.json.
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        if ".json" in Path(name.lower()).suffixes:
            raise ArgumentTypeError(f"{name} is not valid JSON: {error}") from error
        return text
    if not isinstance(config, dict) or not isinstance(template := config.get("chat_template"), str):
        raise ArgumentTypeError(f"{name} is JSON, and has no chat_template string")
    return template


def _read_object(text: str) -> Any:
    try:
        value = json.loads(text if text.lstrip().startswith("{") else _read_text(text))
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ArgumentTypeError("this takes a JSON object, in braces")
    return value
