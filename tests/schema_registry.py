"""A Schema Registry on the loopback interface, with only the calls that a reader makes."""

import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fastavro


class SchemaRegistry:
    """Use it in a `with`. `frame(register(schema), record)` gives a payload for the registry at `url`."""

    def __init__(self, authorization=None):
        #: Set it to an HTTP status to make every call fail with that.
        self.failure = None
        self.calls = []
        self._authorization = authorization
        self._entries, self._parsed, self._named = {}, {}, {}
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, answer = registry._answer(self.path, self.headers["Authorization"])
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()

    def register(self, schema, references=()):
        """Return the new id. `references` are the names of schemas that were registered before."""
        schema_id = len(self._parsed) + 1
        self._parsed[schema_id] = fastavro.parse_schema(schema, self._named if references else {})
        if not references:
            self._named |= self._parsed[schema_id]["__named_schemas"]
        entry = {
            "schema": json.dumps(schema),
            "references": [{"name": name, "subject": name, "version": 1} for name in references],
        }
        self._entries[f"/schemas/ids/{schema_id}"] = entry
        self._entries[f"/subjects/{schema['name']}/versions/1"] = entry
        return schema_id

    def frame(self, schema_id, record):
        body = io.BytesIO()
        fastavro.schemaless_writer(body, self._parsed[schema_id], record)
        return b"\0" + schema_id.to_bytes(4) + body.getvalue()

    def _answer(self, path, authorization):
        self.calls.append(path)
        if status := self.failure or (401 if authorization != self._authorization else None):
            return status, {"error_code": status}
        if path in self._entries:
            return 200, self._entries[path]
        return 404, {"error_code": 40403 if path.startswith("/schemas/ids/") else 404}
