"""Starts each stack, with `opentelemetry-instrument` before every Python service but the vendor."""

import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from . import triton
from .processes import HOST, Processes
from .scenario import Replica

UVICORN_IS_READY = "Uvicorn running"


@dataclass
class Stack:
    processes: Processes
    otlp: str
    fleet: tuple[Replica, ...]
    probes: list[str] = field(default_factory=list)

    def traced(self, service: str, pod: str, command: list[str], env: dict[str, str], ready: str) -> None:
        otel = {
            "OTEL_SERVICE_NAME": service,
            "OTEL_RESOURCE_ATTRIBUTES": f"k8s.pod.name={pod}",
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.otlp,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_METRICS_EXPORTER": "none",
            "OTEL_LOGS_EXPORTER": "none",
        }
        self.processes.start(pod, ["opentelemetry-instrument", *command], otel | env | {"REPLICA": pod}, ready=ready)

    def uvicorn(self, module: str) -> tuple[list[str], str]:
        """Gives the command that serves a module, and the URL that it will have."""
        port = self.processes.free_port()
        flags = [f"--host={HOST}", f"--port={port}", "--no-access-log", "--timeout-keep-alive=600"]
        return ["uvicorn", f"stacks.services.{module}:app", *flags], f"http://{HOST}:{port}"

    def web(self, module: str, service: str, pod: str, env: dict[str, str]) -> str:
        command, url = self.uvicorn(module)
        self.traced(service, pod, command, env, UVICORN_IS_READY)
        self.probes.append(f"{url}/healthz")
        return url

    def vendor(self) -> str:
        command, url = self.uvicorn("vendor")
        self.processes.start("vendor", command, {}, ready=UVICORN_IS_READY)
        return f"{url}/screen"

    def http_gateway(self, urls: list[str]) -> str:
        """Starts the gateway, given the URL of each replica in the fleet."""
        callees = {"vendor": [self.vendor()]}
        for replica, url in zip(self.fleet, urls, strict=True):
            callees.setdefault(replica.model, []).append(url)
        return self.web("http_gateway", "gateway", "gateway-0", {"CALLEES": json.dumps(callees)})

    def redis(self) -> str:
        if not shutil.which("redis-server"):
            sys.exit("redis-server is not on the PATH; see tools/programs.sh.")
        port = self.processes.free_port()
        command = ["redis-server", "--bind", HOST, "--port", str(port), "--save", ""]
        self.processes.start("redis", command, {}, ready="Ready to accept connections")
        self.processes.wait_until_ready()
        return f"redis://{HOST}:{port}"


def on_http(stack: Stack) -> str:
    return stack.http_gateway([f"{stack.web('http_worker', each.model, each.name, {})}/infer" for each in stack.fleet])


def on_triton(stack: Stack) -> str:
    urls = []
    for replica in stack.fleet:
        server = triton.start(stack.processes, replica, stack.otlp)
        stack.probes.append(f"{server}/v2/health/ready")
        urls.append(f"{server}/v2/models/{replica.model}/infer")
    return stack.http_gateway(urls)


def on_celery(stack: Stack, span_links: bool = False) -> str:
    env = {"REDIS": stack.redis(), "VENDOR": stack.vendor(), "SPAN_LINKS": "1" if span_links else ""}
    workers = [(replica.model, replica.name, ["--concurrency=1"]) for replica in stack.fleet]
    for queue, pod, pool in [*workers, ("sanctions", "sanctions-0", ["--pool=threads", "--concurrency=32"])]:
        flags = [f"--queues={queue}", f"--hostname=celery@{pod}", "--loglevel=info", *pool]
        stack.traced(queue, pod, ["celery", "--app=stacks.services.celery_tasks", "worker", *flags], env, " ready.")
    return stack.web("celery_gateway", "gateway", "gateway-0", env)


# Each starts a stack, and gives its gateway's URL.
STACKS: dict[str, Callable[[Stack], str]] = {
    "http": on_http,
    "celery": on_celery,
    "celery-links": partial(on_celery, span_links=True),
    "triton": on_triton,
}
