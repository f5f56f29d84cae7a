"""A proxy before the tests' real S3 server, which gives it the quirks of others."""

import contextlib
import http.client
import http.server
import os
import threading
from urllib.parse import urlsplit


class Proxy(http.server.BaseHTTPRequestHandler):
    def refusal(self):
        """The status with which this request is refused, if it is."""

    def status(self, status):
        """The status to give for one of the server's."""
        return status

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if status := self.refusal():
            return self.send_error(status)
        server = http.client.HTTPConnection(urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc)
        with contextlib.closing(server):
            server.request(self.command, self.path, body, dict(self.headers))
            answer = server.getresponse()
            self.send_response_only(self.status(answer.status))
            headers = {"etag": '"0"'} | {name.lower(): value for name, value in answer.getheaders()}
            for name in headers.keys() - {"transfer-encoding", "connection"}:
                self.send_header(name, headers[name])
            self.end_headers()
            self.wfile.write(answer.read())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@contextlib.contextmanager
def through(proxy, sandbox):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), proxy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        sandbox.env["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.server_address[1]}"
        try:
            yield
        finally:
            server.shutdown()
