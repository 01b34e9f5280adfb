"""`llamavision serve`"""

import ipaddress
import logging
import os
import signal
import socket
import sys
from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from functools import partial
from typing import Any

import llamavision as lv
from llamavision._cli import flags

_LISTS = {
    "allowed_hosts": ("--allow-host", "NAME", "answer to this name too, besides local names and addresses"),
    "allowed_origins": ("--allow-origin", "ORIGIN", "let pages from this origin use the server"),
    "image_hosts": ("--image-host", "HOST[:PORT]", "fetch images from this host"),
}
_LIMITS = {
    "max_tokens": "the longest answer, whatever a client asks for (default: what the context holds)",
    "max_body_bytes": "the largest request, with any images that it has fetched (default: 32 MiB)",
    "max_images": "the most images, pages and frames in one request (default: 1024)",
    "max_pixels": "the most pixels in all of one request's images (default: 64 million)",
    "max_pending": "unfinished requests; more get a 429 (default: 32)",
}
# These flags apply to one model. The other flags of `load` apply to all.
_OWN_FLAGS = ("name", "mmproj", "revision", "lora", "chat_template")


class _NextModel(Action):
    """Each -m after the first sets the model before it aside, with the flags that are that model's own."""

    def __call__(
        self, parser: ArgumentParser, arguments: Namespace, source: Any, flag: object = None
    ) -> None:
        own = _own_flags(arguments)
        if arguments.model is None:
            arguments.has_leading_flags = any(value is not None for value in own.values())
        elif arguments.has_leading_flags:
            listed = ", ".join(map(flags.as_flag, _OWN_FLAGS))
            raise ArgumentError(self, f"with several models, put each of {listed} after its model's -m")
        else:
            arguments.earlier_models = [*arguments.earlier_models, own | {"source": arguments.model}]
            vars(arguments).update(dict.fromkeys(_OWN_FLAGS))
        arguments.model = source


def _own_flags(arguments: Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in _OWN_FLAGS}


def add_serve_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Repeat -m to serve several models, each of which is loaded when it is asked for."
    parser.set_defaults(earlier_models=[])
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=_read_port, default=8000, help="0 takes a free one (default: 8000)")
    parser.add_argument("--name", help="what clients see the model called")
    flags.add_locale_argument(parser)
    flags.add_model_arguments(parser, _NextModel)
    group = parser.add_argument_group("access")
    group.add_argument(
        "--api-key",
        metavar="KEY",
        default=os.environ.get("LLAMAVISION_API_KEY"),
        help="require this key (default: $LLAMAVISION_API_KEY, which other users cannot see)",
    )
    group.add_argument(
        "--no-api-key", action="store_true", help="let other machines connect although no key is set"
    )
    for name, (flag, metavar, summary) in _LISTS.items():
        group.add_argument(flag, dest=name, action="append", metavar=metavar, help=f"{summary}; repeatable")
    group = parser.add_argument_group("limits")
    for name, summary in _LIMITS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=summary)
    summary = "unload models to keep them within this, on each device (default: the free memory)"
    group.add_argument("--max-memory-gib", type=float, metavar="N", help=summary)


def run_serve(arguments: Namespace) -> None:
    try:
        from llamavision.server import create_app
        from llamavision.server.runner import Runner
    except ModuleNotFoundError as error:
        raise lv.Error(str(error)) from error

    options = {
        name: getattr(arguments, name) for name in [*_LISTS, *_LIMITS, "max_memory_gib", "api_key", "locale"]
    }
    options = {name: value for name, value in options.items() if value is not None}
    if arguments.host and ":" not in arguments.host:
        options["allowed_hosts"] = [*options.get("allowed_hosts", []), arguments.host]
    # uvicorn raises SIGTERM again once it has stopped, which would kill the process before the models close.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    listed = [*arguments.earlier_models, _own_flags(arguments) | {"source": arguments.model}]
    models = [flags.load_settings(arguments) | own for own in listed]
    # The port is opened first, so that a port in use fails before any download.
    with _listen(arguments) as listener:
        try:
            app = create_app(models, **options)
        except ValueError as error:
            raise lv.Error(str(error)) from error
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
        logging.getLogger("llamavision.server").setLevel(logging.INFO)
        Runner(app, listener, partial(_announce, listener)).run()


def _read_port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ArgumentTypeError(f"a port is a number from 0 to 65535, not {text!r}")
    return int(text)


def _listen(arguments: Namespace) -> socket.socket:
    host, port = arguments.host, arguments.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise lv.Error(f"Cannot listen on {host}:{port}: {reason}. Try another --port or --host.") from error
    is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    if not (is_local or arguments.api_key or arguments.no_api_key):
        listener.close()
        raise lv.Error(
            "On this --host, anyone who can reach the port could use the server. "
            "Set a key in LLAMAVISION_API_KEY, or pass --no-api-key to do without one."
        )
    # Connections inherit this. Without it, small pieces of an answer wait for the client's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _announce(listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    shown = "localhost" if address.is_unspecified else f"[{host}]" if address.version == 6 else host
    print(f"The page is at http://{shown}:{port}/ and the API at http://{shown}:{port}/v1", flush=True)
