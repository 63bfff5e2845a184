"""How a job's nodes find its Ray cluster in any start order, and hear of its end: they keep asking the head."""

import hashlib
import hmac
import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from greenroom.core.errors import InputError
from greenroom.launch.layout import Layout


class News(NamedTuple):
    address: str | None = None  # Ray's, once it is up
    stopping: bool = False
    over: bool = False


def _proof(token: str) -> str:
    """Keeps another job's nodes out, without sending the token itself."""
    return hashlib.sha256(f"rendezvous {token}".encode()).hexdigest()


class Desk:
    """The head's side."""

    def __init__(self, layout: Layout, token: str) -> None:
        self.news = News()
        self.ip: str | None = None  # by which the others reach this machine
        self.joined: set[int] = set()
        self.dismissed: set[int] = set()
        desk = self

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                if not hmac.compare_digest(self.headers.get("Proof", "").encode(), _proof(token).encode()):
                    return self.send_error(403)
                news, rank = desk.news, int(self.headers["Rank"])
                desk.ip = desk.ip or self.connection.getsockname()[0]
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(news).encode())
                if news.over or self.headers["Joined"] == "True":
                    (desk.dismissed if news.over else desk.joined).add(rank)

            def log_message(self, *arguments: Any) -> None:
                pass

        interface = "127.0.0.1" if layout.head in ("127.0.0.1", "localhost") else ""
        try:
            self._server = ThreadingHTTPServer((interface, layout.port), Handler)
        except OSError as error:
            raise InputError(f"Cannot listen on port {layout.port}: {error.strerror}. Give another --port.") from None
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def ask(layout: Layout, token: str, *, joined: bool) -> tuple[News, str]:
    """The news, and this machine's address on the way to the head."""
    connection = http.client.HTTPConnection(layout.head, layout.port, timeout=5)
    try:
        connection.request(
            "GET", "/", headers={"Proof": _proof(token), "Rank": str(layout.rank), "Joined": str(joined)}
        )
        ip, response = connection.sock.getsockname()[0], connection.getresponse()
        if response.status != 200:
            raise InputError(
                f"{layout.head}:{layout.port} is not this job's head, or has another RAY_AUTH_TOKEN than this node."
            )
        return News(*json.load(response)), ip
    except (http.client.HTTPException, json.JSONDecodeError) as error:  # cut off in mid-answer
        raise OSError(error) from None
    finally:
        connection.close()
