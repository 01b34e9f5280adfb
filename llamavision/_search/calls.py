"""Runs the slow parts of a call on other threads, so that its caller can leave at any moment.

A call is a `Job`. It ends on Ctrl-C, at its deadline, when its task is cancelled or when its embedder closes.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import islice
from typing import Any, TypeVar

from llamavision._cancellation import working_for
from llamavision._engine.job import Job, Result
from llamavision._threads import start_thread

Item = TypeVar("Item")


def on_threads(
    call: Job[Any], work: Callable[[Item], Result], items: Sequence[Item], n_threads: int
) -> list[Result]:
    """Gives `work`'s result for each item, in order. It raises as soon as the call ends."""
    futures = [Future[Result]() for _ in items]
    waiting = deque(zip(items, futures, strict=True))

    def serve() -> None:
        while not call.done:
            try:
                item, future = waiting.popleft()
            except IndexError:
                return
            try:
                with working_for(call):
                    future.set_result(work(item))
            except BaseException as error:
                future.set_exception(error)

    for _ in range(min(n_threads, len(items))):
        start_thread("llamavision-embed", serve)
    results = []
    for future in futures:
        call.wait_for(future)
        check_open(call)
        results.append(future.result())
    return results


def on_thread(call: Job[Any], work: Callable[[], Result]) -> Result:
    return on_threads(call, lambda _: work(), [None], 1)[0]


def check_open(call: Job[Any]) -> None:
    """Raises whatever has ended the call."""
    call.poll_timeout()
    if call.done:
        call.future.result()


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])
