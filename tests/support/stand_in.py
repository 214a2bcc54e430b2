"""An HTTP service on loopback that gives scripted answers and remembers what it was asked."""

import json
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@dataclass
class Answer:
    """`body` is JSON, bytes, or a function that yields bytes to stream. Status None hangs up instead."""

    status: int | None = 200
    body: object = b""
    headers: dict = field(default_factory=dict)


class StandIn(ThreadingHTTPServer):
    """Gives its `answers` in order, and the last one from then on."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers = [Answer()]
        self.requests = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def answer(self, request):
        return self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]

    def handle_error(self, *where):
        if not isinstance(sys.exception(), ConnectionError):  # a test may kill whoever has asked
            super().handle_error(*where)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = SimpleNamespace(path=self.path, headers=self.headers, body=body, at=time.time())
        self.server.requests.append(request)
        answer = self.server.answer(request)
        if answer.status is None:
            return
        self.send_response(answer.status)
        for name, value in answer.headers.items():
            self.send_header(name, value)
        self.end_headers()
        for piece in answer.body() if callable(answer.body) else [answer.body]:
            self.wfile.write(piece if isinstance(piece, bytes) else json.dumps(piece).encode())

    def log_message(self, *message):
        pass
