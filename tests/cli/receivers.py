"""A webhook and a real MQTT broker on the loopback interface, which keep what they are sent."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from paho.mqtt import client as mqtt

from tests.engine.tools import wait_until

MOSQUITTO = shutil.which("mosquitto", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))


class Webhook(ThreadingHTTPServer):
    """`answer(body)` gives each request's status. Only the requests that get 200 are kept."""

    def __init__(self, answer=lambda body: 200):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.paths, self.bodies = answer, [], []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    @property
    def events(self):
        return [body["event"] for body in self.bodies]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if (status := self.server.answer(body)) == 200:
            self.server.paths.append(self.path)
            self.server.bodies.append(body)
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Location", "/moved")
            self.end_headers()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Broker:
    """Mosquitto, with one subscriber whose session lasts over a restart."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.url, self.events = f"mqtt://127.0.0.1:{self._port}/cameras", []
        self._config = folder / "mosquitto.conf"
        self._config.write_text(
            f"listener {self._port} 127.0.0.1\nallow_anonymous true\nuser {getpass.getuser()}\n"
            f"persistence true\npersistence_location {folder}/\n"
        )

    def __enter__(self):
        self.start()
        subscribed = threading.Event()
        self._client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, "subscriber", clean_session=False)
        self._client.on_message = lambda _, __, message: self.events.append(json.loads(message.payload))
        self._client.on_subscribe = lambda *_: subscribed.set()
        self._client.reconnect_delay_set(0.1, 0.1)
        self._client.connect("127.0.0.1", self._port)
        self._client.loop_start()
        self._client.subscribe("cameras", qos=1)
        assert subscribed.wait(30)
        return self

    def __exit__(self, *exception):
        self._client.disconnect()
        self._client.loop_stop()
        self.stop()

    def start(self):
        self._process = subprocess.Popen([MOSQUITTO, "-c", self._config], stderr=subprocess.DEVNULL)
        wait_until(self._is_listening)

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def _is_listening(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self._port))


def without_repeats(events):
    """MQTT delivers a message at least once, so a restart may repeat one."""
    return [event for n, event in enumerate(events) if event not in events[:n]]
