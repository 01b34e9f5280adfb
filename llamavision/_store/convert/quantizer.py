"""Runs llama.cpp's quantiser in a helper process, since killing the process is the only way to stop it."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue

from llamavision import _core
from llamavision._cancellation import MAX_POLL_SECONDS
from llamavision._gguf.checks import all_tensors
from llamavision._gguf.header import read_header
from llamavision._isolation import Channel, HelperCrashError, NoHelperError, PythonHelper, serve
from llamavision._store.progress import report
from llamavision.errors import ModelError

logger = logging.getLogger("llamavision")

# llama.cpp logs a line such as "[  3/ 272] blk.0.attn_k.weight - ..." for each tensor that it has written.
_WRITTEN = re.compile(r"\[ *\d+/ *\d+\] (\S+)")


def write_quantized(source: Path, target: Path, quant: str) -> None:
    sizes = {name: tensor.n_bytes for name, tensor in all_tensors(read_header(source)).items()}
    done, total, is_running = 0, sum(sizes.values()), True
    try:
        with closing(PythonHelper(__name__, "run_helper", source, target, quant)) as helper:
            while is_running:
                report("quantize", target.name, done, total)
                is_running, lines = helper.call()
                for level, line in lines:
                    logger.log(level, "%s", line)
                    done += sizes.get(match[1], 0) if (match := _WRITTEN.match(line)) else 0
    except NoHelperError:
        report("quantize", target.name, 0, total)
        _core.quantize(source, target, quant, _core.default_threads())
    except HelperCrashError as error:
        raise ModelError(f"Could not quantise {source}: llama.cpp crashed ({error}).") from None
    report("quantize", target.name, total, total)


def run_helper(channel: Channel, source: str, target: str, quant: str) -> None:
    """Answers each request with whether it is still at work, and with the new lines of llama.cpp's log."""
    records: SimpleQueue[logging.LogRecord] = SimpleQueue()
    logger.addHandler(QueueHandler(records))
    logger.setLevel(logging.DEBUG)
    arguments = Path(source), Path(target), quant, _core.default_threads()
    work = ThreadPoolExecutor(1).submit(_core.quantize, *arguments)

    def answer() -> object:
        is_running = bool(wait([work], MAX_POLL_SECONDS).not_done)
        if not is_running and work.exception():
            return work.exception()
        _core.forward_logs()
        new = [records.get() for _ in range(records.qsize())]
        return is_running, [(record.levelno, record.getMessage()) for record in new]

    serve(channel, answer, channel.recv)
