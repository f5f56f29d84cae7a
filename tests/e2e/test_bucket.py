"""A store on a real S3 server, which tools/with-s3.sh starts: several receivers, an outage, and a Ray cluster."""

import contextlib
import gzip
import os
import re
import shlex
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import uuid
from urllib.parse import urlsplit

from conftest import BINARY, ROOT, eventually, fetch, free_port
from s3_proxy import Proxy, through

SIMULATE = ["simulate", "--verifications=6000", "--start=2026-03-10T06:00:00Z", "--duration=8h"]


class Relay(socketserver.ThreadingTCPServer):
    """Stands between a receiver and the S3 server, and hangs up while `is_up` is false."""

    daemon_threads, is_up, refused = True, False, 0

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)

    def finish_request(self, client, _address):
        if not self.is_up:
            self.refused += 1
            return
        with socket.create_connection(("127.0.0.1", urlsplit(os.environ["AWS_ENDPOINT_URL"]).port)) as server:
            threading.Thread(target=self.copy, args=(server, client), daemon=True).start()
            self.copy(client, server)

    @staticmethod
    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)


def send_sample(*servers):
    """Request by request in turn, so that most traces are split among the servers."""
    for path in ROOT.glob("sample-data/*.gz"):
        for number, line in enumerate(gzip.decompress(path.read_bytes()).splitlines()):
            route = "traces" if b'"resourceSpans"' in line else "metrics"
            url = f"http://{servers[number % len(servers)].http}/v1/{route}"
            fetch(url, line, {"Content-Type": "application/json"})


def test_two_receivers_and_two_compactions_give_a_folders_answers(bucket, sample):
    bucket.configure('[serve]\nflush_interval = "1s"')
    servers = [bucket.serve("--log-dir", f"log-{number}") for number in range(2)]
    send_sample(*servers)
    eventually(lambda: all(bucket.count(table) == sample.count(table) for table in ("spans", "gpu_samples")))
    compactions = [bucket.start(BINARY, "compact") for _ in range(2)]
    for command in ("analyze", "gpus", "alerts", "plan", "doctor"):
        # A suggested command names its own store and config.
        answers = {
            re.sub(r' --(store|config) [^ `"]+', "", box.run(command, "--format=json")) for box in (bucket, sample)
        }
        assert len(answers) == 1, command
    assert [compaction.wait() for compaction in compactions] == [0, 0]
    assert bucket.json("breaches", "--no-cache") == sample.json("breaches")

    worst = sample.json("breaches")[0]["trace_id"]
    assert bucket.json("explain", worst) == sample.json("explain", worst)
    bucket.run("nightly", "--date=2026-03-10", "--out=reports")
    assert (bucket.folder / "reports/2026-03-10/model-paddleocr.html").exists()
    bucket.run("purge", "--trace", worst)
    assert bucket.json("analyze")["breaches"] == sample.json("analyze")["breaches"] - 1


def test_an_outage_and_a_kill_within_it_lose_nothing(bucket, sample, monkeypatch):
    bucket.configure('[serve]\nflush_interval = "1s"')
    with Relay() as relay, monkeypatch.context() as patch:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        patch.setitem(bucket.env, "AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.server_address[1]}")
        server = bucket.serve("--log-dir=log")
        send_sample(server)
        eventually(lambda: relay.refused)
        server.kill()
        server.wait()
        bucket.serve("--log-dir=log")
        patch.undo()
        assert "there is no store" in bucket.attempt("analyze").stderr
        relay.is_up = True
        eventually(lambda: not bucket.attempt("sql", "select 1").returncode)
        eventually(lambda: all(bucket.count(table) == sample.count(table) for table in ("spans", "gpu_samples")))
        relay.shutdown()


class NoBulkDelete(Proxy):
    def refusal(self):
        return 400 if self.command == "POST" and "?delete" in self.path else None


def test_purge_and_retention_work_on_a_server_with_no_bulk_delete(bucket):
    bucket.run("import", *ROOT.glob("sample-data/*.gz"))
    breaches = bucket.json("breaches")
    with through(NoBulkDelete, bucket):
        bucket.run("purge", "--trace", breaches[0]["trace_id"])
        assert "<Key>" not in listing(bucket, "reduced") + listing(bucket, "LOCK")
        assert len(bucket.json("breaches")) == len(breaches) - 1
        bucket.run("compact", "--retention=1d")
    assert "<Key>" not in listing(bucket, "spans")


# On the doomed node it starts its share and never reports back.
WRAPPER = """#!/bin/sh
[ -z "$DOOMED" ] && exec {binary} "$@"
{binary} "$@" &
echo $$ $! > {mark}.new && mv {mark}.new {mark}
exec sleep 600
"""


def test_ray_gives_one_machines_answer_though_a_node_dies(bucket, monkeypatch):
    busy_hour = ["simulate", "--verifications=8000", "--start=2026-03-10T15:00:00Z", "--duration=50m", "--seed=2"]
    for traffic in (SIMULATE, [*busy_hour, "--gpu-interval=15"]):
        bucket.run(*traffic)
        bucket.run(*traffic, "--store=alone")
    mark, wrapper = bucket.folder / "begun", bucket.folder / "bin/gpublame"
    wrapper.parent.mkdir()
    wrapper.write_text(WRAPPER.format(binary=shlex.quote(BINARY), mark=shlex.quote(str(mark))))
    wrapper.chmod(0o755)
    # Ray stays on loopback, and reports to nobody.
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
    quiet["RAY_AUTH_TOKEN"] = uuid.uuid4().hex
    # Without this file, the head asks the clouds' metadata addresses even with usage statistics off.
    home = bucket.folder / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    quiet["HOME"] = str(home)
    # It also sends one report, to say that reports are off.
    quiet["RAY_USAGE_STATS_REPORT_URL"] = f"http://127.0.0.1:{free_port()}/"
    for name, value in {**quiet, "PATH": f"{wrapper.parent}:{os.environ['PATH']}"}.items():
        monkeypatch.setenv(name, value)
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
    # A node that finds a TPU asks Google's metadata server about it.
    node["resources"] = {"TPU": 0}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    try:
        doomed = cluster.add_node(**node, env_vars={"DOOMED": "yes"})
        driver = [sys.executable, ROOT / "deploy/ray/driver.py", "--shards=4", "--"]
        driver.append(f"--store={bucket.env['GPUBLAME_STORE']}")
        bucket.env.update(quiet, RAY_ADDRESS=cluster.address)
        driver = bucket.start(*driver)
        pids = eventually(mark.read_text).split()
        cluster.remove_node(doomed, allow_graceful=False)
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        assert driver.wait(300) == 0, driver.log.read_text()
    finally:
        cluster.shutdown()

    assert all(f"{index}/4: Reduced" in driver.log.read_text() for index in range(4))
    assert driver.log.read_text().count("and 1 in part") >= 2, "the busy hour was not divided"
    reduced = listing(bucket, "reduced")
    assert reduced.count("<Key>") >= 9
    waits = "select stage, count(*), max(wait_ms) from {} group by stage order by stage"
    for query in (["analyze"], ["sql", waits.format("calls")], ["sql", waits.format("stage_times")]):
        assert bucket.json(*query) == bucket.json(*query, "--store=alone", "--no-cache")
    assert listing(bucket, "reduced") == reduced, "the query had hours left to compute"


def listing(bucket, folder):
    store, env = urlsplit(bucket.env["GPUBLAME_STORE"]), os.environ
    url = f"{env['AWS_ENDPOINT_URL']}/{store.netloc}?list-type=2&prefix={store.path[1:]}%2F{folder}"
    signed = ["--aws-sigv4", f"aws:amz:{env['AWS_REGION']}:s3", "--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
    user = f"{env['AWS_ACCESS_KEY_ID']}:{env['AWS_SECRET_ACCESS_KEY']}"
    return subprocess.check_output(["curl", "--silent", "--fail", *signed, "--user", user, url], text=True)
