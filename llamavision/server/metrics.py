"""What the server has done, for Prometheus."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

import llamavision as lv
from llamavision.server.models import ServedModel

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_TOKENS = {
    "prompt_tokens": "Tokens in prompts, with their image tokens and cached tokens",
    "image_tokens": "Image tokens in prompts",
    "cached_tokens": "Prompt tokens that did not have to be computed again",
    "completion_tokens": "Tokens generated",
}


def _stat(name: str, served: ServedModel) -> float:
    loaded = served.loaded
    return getattr(loaded.stats, name) if isinstance(loaded, lv.Model) else 0


_GAUGES: dict[str, tuple[str, Callable[[ServedModel], float]]] = {
    "model_loaded": ("1 if the model is loaded", lambda served: served.loaded is not None),
    "model_requests": ("Requests that are using the model", lambda served: len(served.users)),
    "context_size_tokens": ("Context that all requests share", lambda served: served.profile.context_size),
    "context_used_tokens": ("Context that running requests hold", partial(_stat, "context_used")),
    "image_cache_bytes": ("Memory that encoded images take", partial(_stat, "cache_bytes")),
}


class Metrics:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        # Each app has its own registry, so that several can share a process.
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "llamavision", "registry": self.registry}
        by_model: dict[str, Any] = ours | {"labelnames": ["model"]}

        self.requests = Counter("requests", "POST requests; 499: the client left", ["status"], **ours)
        self.pending = Gauge("pending_requests", "Requests accepted and not finished", **ours)
        self.loads = Counter("model_loads", "Times that a request had the model loaded", **by_model)
        self._tokens = {name: Counter(name, meaning, **by_model) for name, meaning in _TOKENS.items()}
        timed: dict[str, Any] = by_model | {"buckets": _SECONDS}
        self.first_token = Histogram("first_token_seconds", "Time to the first token", **timed)
        self.request_time = Histogram("request_seconds", "Time to the last token or vector", **timed)
        gauges = {Gauge(name, meaning, **by_model): read for name, (meaning, read) in _GAUGES.items()}
        for served in models:
            for metric in (self.loads, self.first_token, self.request_time, *self._tokens.values()):
                metric.labels(served.name)  # so that it is shown before its first use
            for gauge, read in gauges.items():
                gauge.labels(served.name).set_function(partial(read, served))

    def count_tokens(self, served: ServedModel, counts: Mapping[str, int]) -> None:
        """`counts` has some of the fields of a `Usage`."""
        for name, counter in self._tokens.items():
            counter.labels(served.name).inc(counts.get(name, 0))
