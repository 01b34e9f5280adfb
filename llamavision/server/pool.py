"""Loads each model when it is asked for, and unloads the least recently used to make room."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import TypeVar

import anyio

import llamavision as lv
from llamavision._profiles import Loaded, free_memory
from llamavision.server.errors import APIError, log
from llamavision.server.metrics import Metrics
from llamavision.server.models import ServedModel

Result = TypeVar("Result")

_GIB = 1 << 30


class Pool:
    """Models are loaded one at a time, in the order in which they were asked for.

    A model that must make room first finishes its requests. Its new requests wait meanwhile, or a model that
    is always busy would keep the others out for ever.
    """

    def __init__(self, models: Sequence[ServedModel], max_gib: float | None, metrics: Metrics) -> None:
        self._models = [one for one in models if one.load]
        self._metrics = metrics
        # The system counts mapped weights as free memory, so the pool keeps its own account as well.
        limit = max_gib * _GIB if max_gib else math.inf
        devices = {device for one in models for device in one.profile.memory}
        self._budgets = {device: min(limit, _free_bytes(device)) for device in devices}
        for one in models:
            if (needed := max(one.profile.memory.values(), default=0)) > limit:
                raise ValueError(
                    f"{one.name} needs about {needed / _GIB:.2f} GiB, which is over the limit of {max_gib:g} "
                    "GiB on the models' memory. Raise that limit, or lower the context's size."
                )
        # For each model that is waited for, a future for each request. It is set when the request may begin.
        self._waiting: dict[ServedModel, set[asyncio.Future[None]]] = {}
        self._leaving: list[ServedModel] = []
        self._worker: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._loading = anyio.Lock()

    @asynccontextmanager
    async def use(self, served: ServedModel) -> AsyncIterator[Loaded]:
        """The model stays loaded until the block ends."""
        admitted = asyncio.get_running_loop().create_future()
        try:
            if not served.load or (_is_usable(served) and served not in self._leaving):
                served.users.add(admitted)
            else:
                self._enqueue(served, admitted)
                await admitted
            assert served.loaded
            yield served.loaded
        except lv.ModelError:
            served.check_open()
            raise
        finally:
            served.users.discard(admitted)
            served.last_used = time.monotonic()
            self._waiting.get(served, set()).discard(admitted)
            self._changed.set()

    async def unload_if_idle(self, served: ServedModel) -> None:
        """Waits for any load in progress, because this model may be the one that is being loaded."""
        async with self._loading:
            if served.load and not served.users:
                await self._unload(served)

    def _enqueue(self, served: ServedModel, admitted: asyncio.Future[None]) -> None:
        self._waiting.setdefault(served, set()).add(admitted)
        if not self._worker or self._worker.done():
            # A task of its own does the loading, so that a client who leaves does not cancel it for others.
            self._worker = asyncio.create_task(self._admit_all())

    async def _admit_all(self) -> None:
        while self._waiting:
            served, failure = next(iter(self._waiting)), None
            try:
                await self._load(served)
            except Exception as error:
                log.error("Could not load %s: %s", served.name, error)
                # The error may name this machine's files, so only the log gets it.
                failure = f"{served.name!r} could not be loaded. The server's log says why."
            for admitted in [one for one in self._waiting.pop(served) if not one.cancelled()]:
                if failure:
                    admitted.set_exception(APIError(503, "model_not_loaded", failure))
                else:
                    served.users.add(admitted)
                    admitted.set_result(None)

    async def _load(self, served: ServedModel) -> None:
        """Gives up if every request for the model leaves before there is room."""
        try:
            while self._waiting[served] and not _is_usable(served):
                self._leaving = self._in_the_way(served)
                if any(one.users for one in self._leaving):
                    self._changed = asyncio.Event()
                    await self._changed.wait()
                elif self._leaving:
                    await self._unload(self._leaving[0])
                else:
                    assert served.load
                    started = time.perf_counter()
                    async with self._loading:
                        served.loaded = await _in_order(served.load)
                    self._metrics.loads.labels(served.name).inc()
                    log.info("Loaded %s in %.2f s.", served.name, time.perf_counter() - started)
                    return
        finally:
            self._leaving = []

    async def _unload(self, served: ServedModel) -> None:
        loaded, served.loaded = served.loaded, None
        if loaded:
            log.info("Unloading %s.", served.name)
            await asyncio.shield(_in_order(loaded.close))

    def _in_the_way(self, served: ServedModel) -> list[ServedModel]:
        """The models to unload so that this one fits. Idle ones go first, the longest idle first of all."""
        if served.loaded:  # it no longer works, perhaps because its file was replaced
            return [served]
        loaded = [one for one in self._models if one.loaded]
        lacking = {}
        for device, needed in served.profile.memory.items():
            unspent = self._budgets[device] - sum(one.profile.memory.get(device, 0) for one in loaded)
            lacking[device] = needed - min(unspent, _free_bytes(device))
        leaving = []
        # A busy model that has been chosen stays chosen, or two could take turns and neither would finish.
        for one in sorted(loaded, key=lambda one: (bool(one.users), one not in self._leaving, one.last_used)):
            if any(lacking.get(device, 0) > 0 for device in one.profile.memory):
                leaving.append(one)
                lacking = {device: n - one.profile.memory.get(device, 0) for device, n in lacking.items()}
        return leaving


def _in_order(work: Callable[[], Result]) -> asyncio.Future[Result]:
    """All loading and unloading is on one thread, so a load never begins before the memory is free."""
    return asyncio.wrap_future(_loading_thread(os.getpid()).submit(work))


@cache
def _loading_thread(process: int) -> ThreadPoolExecutor:
    """Each process has its own, because a fork leaves threads behind."""
    return ThreadPoolExecutor(1, "llamavision-load")


def _is_usable(served: ServedModel) -> bool:
    with suppress(APIError):
        served.check_open()
        return served.loaded is not None
    return False


def _free_bytes(device: str) -> float:
    free = free_memory(device)
    return math.inf if free is None else free
