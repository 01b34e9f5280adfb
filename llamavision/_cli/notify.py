"""Sends events to webhooks, MQTT brokers and phones through Apprise, without ever holding up a camera."""

import json
import logging
import re
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from llamavision._addresses import without_secrets
from llamavision._extras import extra_advice
from llamavision._threads import start_thread
from llamavision.errors import Error, PromptError

try:
    import apprise
    from apprise.plugins.custom_json import NotifyJSON
    from apprise.plugins.mqtt import NotifyMQTT
except ImportError as error:
    raise Error(f"--notify needs Apprise. {extra_advice('notify')}") from error

logger = logging.getLogger("llamavision")

_MAX_WAITING, _MAX_AGE = 1000, 3600.0  # events, and seconds
_FIRST_RETRY, _MAX_RETRY = 0.25, 10.0
# A receiver may refuse a picture for its size, so later attempts go without it.
_ATTEMPTS_WITH_PICTURE = 4
# Apprise gives an HTTP status only in its message. After these, sending the same again is of no use.
_REFUSED = re.compile(r"error=(3\d\d|400|409|413|415|422)\b")
# A slow receiver may have taken an event already, so giving up on it early would send the event twice.
_ANSWER_SECONDS = 60.0


@dataclass(frozen=True)
class _Notice:
    fields: Mapping[str, Any]  # for programs
    sentence: str  # for people
    picture: Path | None
    made: float = field(default_factory=time.monotonic)


class Receiver:
    """Delivers events in order on a thread of its own, and tries each again until it is taken."""

    def __init__(self, url: str) -> None:
        """Raises PromptError for a URL that Apprise does not know. Nothing is contacted yet."""
        # Apprise would log every failed attempt, and may quote a bad URL with its token.
        logging.getLogger("apprise").propagate = False
        self._url, self._service = url, _service(url)
        is_address = isinstance(self._service, NotifyJSON | NotifyMQTT)
        self.name = without_secrets(url) if is_address else str(self._service.service_name)
        self._waiting = deque[_Notice]()  # the first is being delivered
        self._changed = threading.Condition()
        self._n_given = self._n_delivered = 0
        self._is_closing = self._is_down = self._is_dropping = False

    def send(self, fields: Mapping[str, Any], sentence: str, picture: Path | None) -> None:
        """Returns at once. If too many events are waiting, the oldest is dropped."""
        with self._changed:
            if not self._n_given:
                start_thread("llamavision-notify", self._deliver_all)
            if len(self._waiting) >= _MAX_WAITING:
                del self._waiting[1]
                if not self._is_dropping:
                    logger.warning(
                        "%s has fallen too far behind, so its oldest events are dropped.", self.name
                    )
                self._is_dropping = True
            self._waiting.append(_Notice(fields, sentence, picture))
            self._n_given += 1
            self._changed.notify_all()

    def hurry(self) -> None:
        """Says that no more events will come, so the pauses between attempts become short."""
        with self._changed:
            self._is_closing = True
            self._changed.notify_all()

    def finish(self, deadline: float) -> None:
        """Waits for the deliveries until the monotonic time `deadline`, and logs how many were missed."""
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, deadline - time.monotonic())
            self._waiting.clear()
            if n_missed := self._n_given - self._n_delivered:
                logger.warning("%s missed %d of %d events.", self.name, n_missed, self._n_given)

    def _deliver_all(self) -> None:
        n_attempts = 0
        while notice := self._next(n_attempts):
            picture = notice.picture if n_attempts < _ATTEMPTS_WITH_PICTURE else None
            problem = self._attempt(notice, picture)
            if picture and problem and _REFUSED.search(problem):
                problem = self._attempt(notice, None)
            is_final = not problem or _REFUSED.search(problem) or time.monotonic() - notice.made > _MAX_AGE
            with self._changed:
                self._n_delivered += not problem
                if is_final and self._waiting:
                    self._waiting.popleft()
                self._report(problem, is_final=bool(is_final))
                self._changed.notify_all()
            n_attempts = 0 if is_final else n_attempts + 1

    def _next(self, n_attempts: int) -> _Notice | None:
        """The notice to deliver, after a pause if it has failed. None when all is finished."""
        with self._changed:
            if n_attempts and self._is_closing:
                self._changed.wait(_FIRST_RETRY)
            elif n_attempts:
                pause = min(_FIRST_RETRY * 2 ** min(n_attempts - 1, 10), _MAX_RETRY)
                self._changed.wait_for(lambda: self._is_closing, pause)
            self._changed.wait_for(lambda: self._waiting or self._is_closing)
            return self._waiting[0] if self._waiting else None

    def _attempt(self, notice: _Notice, picture: Path | None) -> str | None:
        """Returns the reason if it fails."""
        service, body = self._service, notice.sentence
        if isinstance(service, NotifyMQTT):
            body = json.dumps(notice.fields)
        elif isinstance(service, NotifyJSON):
            service.payload_extras.update(event=notice.fields)
        picture = picture if service.attachment_support else None
        result = apprise.Apprise(service).notify(
            body, body_format=apprise.NotifyFormat.TEXT, attach=picture and str(picture.absolute())
        )
        if result:
            return None
        # A client that has lost its connection may keep the message, and send it a second time.
        self._service = _service(self._url)
        return next((entry.message for entry in result.logs()), "It was refused.")

    def _report(self, problem: str | None, *, is_final: bool) -> None:
        if problem and is_final:
            logger.warning("%s has missed an event. %s", self.name, problem)
        elif problem and not self._is_down:
            logger.warning("Cannot notify %s, and will keep trying. %s", self.name, problem)
        elif self._is_down and not problem:
            n_missed = self._n_given - self._n_delivered - len(self._waiting)
            logger.warning("%s takes events again, and has missed %d.", self.name, n_missed)
        self._is_down = bool(problem)
        self._is_dropping &= bool(self._waiting)


def _service(url: str) -> apprise.NotifyBase:
    """An http(s) URL is a webhook, unless Apprise knows it as the address of a service such as Slack."""
    service = apprise.Apprise.instantiate(url)
    if service is None and (webhook := re.match(r"http(s?://[^/?#]+)([^#]*)", url, re.IGNORECASE)):
        # Apprise would take the query for its own settings.
        service = apprise.Apprise.instantiate(f"json{webhook[1]}")
        if service is not None:
            service.fullpath = webhook[2]
    if service is None:
        raise PromptError(
            "A --notify URL was not understood. Use a webhook's http(s) address, mqtt://HOST/TOPIC, or one "
            "of Apprise's URLs, such as ntfy://TOPIC."
        )
    settings = dict(parse_qsl(url.partition("?")[2]))
    if isinstance(service, NotifyMQTT):
        if not service.topics:
            raise PromptError("An MQTT URL for --notify needs a topic, as in mqtt://HOST/TOPIC.")
        # Without an acknowledgement, what is sent to a broker that has just stopped is lost unnoticed.
        if "qos" not in settings:
            service.qos = 1
        service.request_rate_per_sec = 0
    elif "rto" not in settings:
        service.socket_read_timeout = _ANSWER_SECONDS
    if isinstance(service, NotifyJSON):
        service.redirects = False  # a redirect would turn the POST into a GET, with no event in it
    return service
