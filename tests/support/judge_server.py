"""An OpenAI-style chat endpoint on loopback, whose replies a test scripts."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def verdict(score, reason="It is so."):
    return json.dumps({"reason": reason, "score": score})


def by_length(request):
    return verdict(len(request.response) % 11, f"It has {len(request.response)} characters.")


@contextmanager
def serving(reply=by_length):
    """`reply` gets a request. It gives the message's content, or (status, body, headers)."""
    lock, requests = threading.Lock(), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            system, task = (message["content"] for message in body["messages"])
            response = re.search(r"(?s)<response-(\w+)>\n(.*)\n</response-\1>", task)[2]
            with lock:
                facts = {"body": body, "system": system, "task": task, "response": response}
                request = SimpleNamespace(number=len(requests) + 1, headers=self.headers, **facts)
                requests.append(request)
            result = reply(request)
            if not isinstance(result, tuple):
                result = 200, {"choices": [{"message": {"content": result}}]}, {}
            request.status, content, headers = result
            data = (content if isinstance(content, str) else json.dumps(content)).encode()
            with suppress(OSError):
                self.send_response(request.status)
                for name, value in ({"Content-Type": "application/json"} | headers).items():
                    self.send_header(name, value)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/v1"
            yield SimpleNamespace(url=url, requests=requests)
        finally:
            server.shutdown()
