"""Runs the pipeline against `gpublame serve`, and reports on it: run.py GPUBLAME FOLDER

Exits 1 unless the report blames the model that was overloaded.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

HERE = Path(__file__).parent


@contextmanager
def running(*command: str | Path, speaks_on: str) -> Iterator[str]:
    """Starts a server, gives the last word of its first line, and lets it flush before it ends."""
    out, err = (subprocess.PIPE, None) if speaks_on == "stdout" else (None, subprocess.PIPE)
    with subprocess.Popen(command, stdout=out, stderr=err, text=True) as server:
        try:
            words = getattr(server, speaks_on).readline().split()
            yield words[-1] if words else sys.exit(f"{command[1]} did not start")
        finally:
            server.terminate()
            server.wait()


def main(gpublame: str, folder: str) -> int:
    with tempfile.TemporaryDirectory() as store:
        os.environ["GPUBLAME_STORE"] = store
        with ExitStack() as servers:
            serve = running(gpublame, "serve", "--grpc=127.0.0.1:0", "--http=127.0.0.1:0", speaks_on="stderr")
            os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://{servers.enter_context(serve)}"
            ports = []
            for model in ("paddleocr", "liveness", "face-match"):
                worker = running(sys.executable, HERE / "worker.py", model, speaks_on="stdout")
                ports.append(f"{model}={servers.enter_context(worker)}")
            print("Running verifications for a minute or two; a bulk job overloads paddleocr midway.", flush=True)
            subprocess.run([sys.executable, HERE / "gateway.py", *ports], check=True)
        subprocess.run([gpublame, "report", "--out", folder], check=True)
    worst = json.loads(Path(folder, "report.json").read_text())["models"][0]
    return 0 if worst["model"] == "paddleocr" and worst["breaches"] > 0 else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
