"""Starts each stack, with the official auto-instrumentation on every service but the vendor."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from . import servers, triton
from .processes import HOST, Processes
from .scenario import Replica

UVICORN_IS_READY = "Uvicorn running"


@dataclass
class Stack:
    processes: Processes
    otlp: str
    fleet: tuple[Replica, ...]
    probes: list[str] = field(default_factory=list)
    database: str = ""

    def otel(self, service: str, pod: str) -> dict[str, str]:
        return {
            "OTEL_SERVICE_NAME": service,
            "OTEL_RESOURCE_ATTRIBUTES": f"k8s.pod.name={pod}",
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.otlp,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_METRICS_EXPORTER": "none",
            "OTEL_LOGS_EXPORTER": "none",
        }

    def traced(self, service: str, pod: str, command: list[str], env: dict[str, str], ready: str) -> None:
        env = self.otel(service, pod) | env | {"REPLICA": pod}
        self.processes.start(pod, ["opentelemetry-instrument", *command], env, ready=ready)

    def workers(self, module: str, others: list[Replica], env: dict[str, str], ready: str) -> None:
        """Runs a module for each replica of the fleet, and for some others."""
        for each in [*self.fleet, *others]:
            self.traced(each.model, each.name, ["python", "-m", f"stacks.services.{module}"], env, ready)
        self.processes.wait_until_ready()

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

    def http_workers(self) -> list[str]:
        return [f"{self.web('http_worker', each.model, each.name, {})}/infer" for each in self.fleet]

    def callees(self, urls: list[str]) -> dict[str, str]:
        """Starts the vendor, and gives a gateway's variables, given the URL of each replica in the fleet."""
        callees = {"vendor": [self.vendor()]}
        for replica, url in zip(self.fleet, urls, strict=True):
            callees.setdefault(replica.model, []).append(url)
        return {"CALLEES": json.dumps(callees)}

    def http_gateway(self, urls: list[str]) -> str:
        return self.web("http_gateway", "gateway", "gateway-0", self.callees(urls))


def on_http(stack: Stack) -> str:
    return stack.http_gateway(stack.http_workers())


def on_triton(stack: Stack) -> str:
    urls = []
    for replica in stack.fleet:
        server = triton.start(stack.processes, replica, stack.otlp)
        stack.probes.append(f"{server}/v2/health/ready")
        urls.append(f"{server}/v2/models/{replica.model}/infer")
    return stack.http_gateway(urls)


def on_celery(stack: Stack, span_links: bool = False) -> str:
    env = {"REDIS": servers.redis(stack.processes), "VENDOR": stack.vendor(), "SPAN_LINKS": "1" if span_links else ""}
    workers = [(replica.model, replica.name, ["--concurrency=1"]) for replica in stack.fleet]
    for queue, pod, pool in [*workers, ("sanctions", "sanctions-0", ["--pool=threads", "--concurrency=32"])]:
        flags = [f"--queues={queue}", f"--hostname=celery@{pod}", "--loglevel=info", *pool]
        stack.traced(queue, pod, ["celery", "--app=stacks.services.celery_tasks", "worker", *flags], env, " ready.")
    return stack.web("celery_gateway", "gateway", "gateway-0", env)


def on_node(stack: Stack) -> str:
    port = stack.processes.free_port()
    folder = Path(__file__).with_name("node")
    stack.database = servers.postgresql(stack.processes)
    env = {
        "HOST": HOST,
        "PORT": str(port),
        "DATABASE": stack.database,
        "NODE_PATH": str(folder / "node_modules"),
        # The default detectors ask the metadata addresses of clouds.
        "OTEL_NODE_RESOURCE_DETECTORS": "env",
    }
    env |= stack.otel("gateway", "gateway-0") | stack.callees(stack.http_workers())
    command = ["node", "--require=@opentelemetry/auto-instrumentations-node/register", str(folder / "gateway.js")]
    stack.processes.start("gateway-0", command, env, ready="Listening")
    url = servers.traefik(stack.processes, f"http://{HOST}:{port}", stack.otlp)
    stack.probes.append(f"{url}/healthz")
    return url


def on_rabbitmq(stack: Stack) -> str:
    env = {"VENDOR": stack.vendor(), "RABBITMQ": servers.rabbitmq(stack.processes)}
    stack.workers("rabbit_worker", [Replica("sanctions", f"sanctions-{n}") for n in range(2)], env, "Consuming")
    return stack.web("rabbit_gateway", "gateway", "gateway-0", env)


def on_temporal(stack: Stack) -> str:
    env = {"VENDOR": stack.vendor(), "TEMPORAL": servers.temporal(stack.processes)}
    others = [Replica("sanctions", "sanctions-0"), Replica("workflows", "workflows-0")]
    stack.workers("temporal_worker", others, env, "Polling")
    return stack.web("temporal_gateway", "gateway", "gateway-0", env)


# Each starts a stack, and gives its gateway's URL.
STACKS: dict[str, Callable[[Stack], str]] = {
    "http": on_http,
    "celery": on_celery,
    "celery-links": partial(on_celery, span_links=True),
    "triton": on_triton,
    "node": on_node,
    "rabbitmq": on_rabbitmq,
    "temporal": on_temporal,
}
