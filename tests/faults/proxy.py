"""A link between a worker and its database that breaks when told to."""

import re
import socket
import threading
from contextlib import suppress

from sqlalchemy import make_url

PORTS = {"postgresql": 5432, "mysql": 3306}
STATEMENT = re.compile(rb"(BEGIN|START|SELECT|UPDATE|INSERT|DELETE|WITH|COMMIT|SET)\b[ -~]{0,45}")


class Link:
    def __init__(self, client, server):
        self.client, self.server = client, server
        self.last, self.loses_reply, self.hangs = "", False, False

    def cut(self):
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Tells statements apart by how they and the one before them on the same connection begin."""

    def __init__(self, url):
        self.target = make_url(url)
        self.listener = socket.create_server(("127.0.0.1", 0))
        plain = {"sslmode": "disable"} if self.target.get_backend_name() == "postgresql" else {"ssl_disabled": "true"}
        self.url = self.target.set(port=self.listener.getsockname()[1], query=plain).render_as_string()
        self.links, self.seen, self.trap, self.sprung = [], {}, None, threading.Event()
        self.admits = True
        self.hangs_at, self.hung = None, 0
        """A pattern for the statements at which their link begins to hang, and how many links have."""
        threading.Thread(target=self.accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.cut()

    def cut(self):
        for link in list(self.links):
            link.cut()

    def hang(self):
        """The connections that are open now swallow everything from here on, in both directions."""
        for link in list(self.links):
            link.hangs = True

    def break_at(self, matches, *, lose_reply):
        """Cut the link of the next statement that matches: before the server gets it, or before its reply arrives."""
        self.sprung.clear()
        self.trap = matches, lose_reply

    def accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                try:
                    if not self.admits:
                        raise ConnectionRefusedError
                    link = Link(
                        client,
                        socket.create_connection(
                            (self.target.host, self.target.port or PORTS[self.target.get_backend_name()])
                        ),
                    )
                except OSError:
                    client.close()
                    continue
                for end in (link.client, link.server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.links.append(link)
                link.hangs = not self.admits  # It may have slipped in as the others were made to hang.
                threading.Thread(target=self.serve, args=(link,), daemon=True).start()

    def serve(self, link):
        replies = threading.Thread(target=self.relay, args=(link, link.server, link.client), daemon=True)
        replies.start()
        self.relay(link, link.client, link.server)
        replies.join()
        self.links.remove(link)
        link.client.close(), link.server.close()

    def relay(self, link, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                if not (self.lets_through(link, data) if source is link.client else not link.loses_reply):
                    self.sprung.set()
                    break
                if not link.hangs:
                    sink.sendall(data)
        link.cut()

    def lets_through(self, link, data):
        if (pattern := self.hangs_at) and not link.hangs and re.search(pattern, data):
            link.hangs = True
            self.hung += 1
        if not (found := STATEMENT.search(data[:200])):
            return True
        step = link.last, re.sub(r"[\d'=].*", "", found[0].decode())
        link.last = (
            ""
            if step[1].startswith("COMMIT") or not (link.last or step[1].startswith(("BEGIN", "START", "INSERT")))
            else step[1]
        )
        self.seen[step] = None
        if (trap := self.trap) and trap[0](step):
            self.trap, link.loses_reply = None, True
            return trap[1]
        return True
