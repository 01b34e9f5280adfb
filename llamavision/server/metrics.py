"""What the server has done, for Prometheus."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

import llamavision as lv

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_TOKENS = {
    "prompt_tokens": "Tokens in prompts, with their image tokens and cached tokens",
    "image_tokens": "Image tokens in prompts",
    "cached_tokens": "Prompt tokens that did not have to be computed again",
    "completion_tokens": "Tokens generated",
}


class Metrics:
    def __init__(self, model: lv.Model) -> None:
        # Each app has its own registry, so that several can share a process.
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "llamavision", "registry": self.registry}

        self.requests = Counter("requests", "POST requests; 499: the client left", ["status"], **ours)
        self.pending = Gauge("pending_requests", "Requests accepted and not finished", **ours)
        self._tokens = {name: Counter(name, meaning, **ours) for name, meaning in _TOKENS.items()}
        self._first = Histogram("first_token_seconds", "Time to the first token", buckets=_SECONDS, **ours)
        self._total = Histogram("request_seconds", "Time to the last token", buckets=_SECONDS, **ours)
        for name, meaning, read in [
            ("context_size_tokens", "Context that all requests share", lambda: model.context_size),
            ("context_used_tokens", "Context that running requests hold", lambda: model.stats.context_used),
            ("image_cache_bytes", "Memory that encoded images take", lambda: model.stats.cache_bytes),
        ]:
            Gauge(name, meaning, **ours).set_function(read)

    def record(self, usage: lv.Usage, replies: list[lv.Reply]) -> None:
        """Records one request. `replies` are all of its answers."""
        for name, counter in self._tokens.items():
            counter.inc(getattr(usage, name))
        if all(reply.finish_reason != "cancelled" for reply in replies):
            self._first.observe(replies[0].timings.first_token)
            self._total.observe(max(reply.timings.total for reply in replies))
