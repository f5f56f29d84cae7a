"""`serve`'s webhook beside a real Alertmanager's, for the same alert."""

import http.server
import json
import threading
import time

from conftest import eventually, fetch, free_port, program


def shape(value):
    if isinstance(value, list):
        return [shape(item) for item in value]
    return {key: shape(item) for key, item in value.items()} if isinstance(value, dict) else type(value)


def test_the_webhook_has_alertmanagers_whole_layout(sandbox):
    heard = {}

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            heard[self.path] = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response_only(200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        hook, address = f"http://127.0.0.1:{receiver.server_address[1]}", f"127.0.0.1:{free_port()}"
        config = {
            "route": {"receiver": "gpublame", "group_by": ["..."], "group_wait": "0s"},
            "receivers": [{"name": "gpublame", "webhook_configs": [{"url": f"{hook}/theirs"}]}],
        }
        (sandbox.folder / "am.yml").write_text(json.dumps(config))
        own = ["--config.file=am.yml", "--storage.path=am", "--cluster.listen-address="]
        sandbox.start(program("prometheus-alertmanager"), f"--web.listen-address={address}", *own)
        eventually(lambda: fetch(f"http://{address}/-/ready"))
        server = sandbox.serve("--alertmanager", f"http://{address}", "--webhook", f"{hook}/ours")
        gpu = [{"key": "UUID", "value": {"stringValue": "GPU-a"}}]
        point = {"timeUnixNano": f"{int(time.time())}000000000", "asDouble": 90, "attributes": gpu}
        metrics = [{"name": "DCGM_FI_DEV_GPU_TEMP", "gauge": {"dataPoints": [point]}}]
        body = json.dumps({"resourceMetrics": [{"scopeMetrics": [{"metrics": metrics}]}]})
        fetch(f"http://{server.http}/v1/metrics", body.encode(), {"Content-Type": "application/json"})
        eventually(lambda: len(heard) == 2)
        receiver.shutdown()

    ours, theirs = heard["/ours"], heard["/theirs"]
    assert ours.pop("text").startswith("warning temperature")
    # Newer releases add to the layout.
    theirs.pop("notification_reason", None)
    assert shape(ours) == shape(theirs)
    for message in (ours, theirs):
        del message["externalURL"], message["alerts"][0]["generatorURL"]
    assert ours == theirs
