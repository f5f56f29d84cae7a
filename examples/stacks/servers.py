"""Starts the databases, brokers and proxies of the stacks. Each listens on loopback and reports to nobody."""

import json
import os
import subprocess

from .processes import HOST, Processes


def redis(processes: Processes) -> str:
    port = processes.free_port()
    command = ["redis-server", "--bind", HOST, "--port", str(port), "--save", ""]
    processes.start("redis", command, {}, ready="Ready to accept connections")
    processes.wait_until_ready()
    return f"redis://{HOST}:{port}"


def postgresql(processes: Processes) -> str:
    port = processes.free_port()
    # PostgreSQL does not run as root, which is who a network namespace's owner seems to be.
    unprivileged = ["unshare", "--map-user=nobody"] if os.geteuid() == 0 else []
    create = [*unprivileged, "initdb", "--pgdata=postgresql", "--username=kyc", "--auth=trust", "--no-sync"]
    subprocess.run(create, cwd=processes.folder, env=processes.env, stdout=subprocess.DEVNULL, check=True)
    flags = ["-D", "postgresql", "-h", HOST, "-p", str(port), "-k", "", "-F"]
    processes.start("postgresql", [*unprivileged, "postgres", *flags], {}, ready="ready to accept connections")
    processes.wait_until_ready()
    return f"postgresql://kyc@{HOST}:{port}/postgres"


def rabbitmq(processes: Processes) -> str:
    port = processes.free_port()
    home = processes.folder / "rabbitmq"
    home.mkdir()
    (home / "plugins").write_text("[].")
    # Erlang would start its port mapper as a daemon, which listens on every address and outlives the run.
    mapper = {"ERL_EPMD_ADDRESS": HOST, "ERL_EPMD_PORT": str(processes.free_port())}
    processes.start("epmd", ["epmd", "-d"], mapper, ready="epmd running")
    processes.wait_until_ready()
    env = {
        "HOME": str(home),
        "RABBITMQ_NODENAME": "rabbit@localhost",
        "RABBITMQ_NODE_IP_ADDRESS": HOST,
        "RABBITMQ_NODE_PORT": str(port),
        "RABBITMQ_DIST_PORT": str(processes.free_port()),
        "RABBITMQ_MNESIA_BASE": str(home),
        "RABBITMQ_LOG_BASE": str(home),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(home / "plugins"),
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
    }
    processes.start("rabbitmq", ["rabbitmq-server"], mapper | env, ready="completed with")
    processes.wait_until_ready()
    return f"amqp://guest:guest@{HOST}:{port}/?heartbeat=0"


def temporal(processes: Processes) -> str:
    port = processes.free_port()
    command = ["temporal", "server", "start-dev", f"--ip={HOST}", f"--port={port}", "--headless"]
    # A worker with one slot polls one partition of its queue at a time, and would leave the others waiting.
    command += [f"--dynamic-config-value=matching.numTaskqueue{side}Partitions=1" for side in ("Read", "Write")]
    env = {"HOME": str(processes.folder), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    processes.start("temporal", command, env, ready="Metrics:")
    processes.wait_until_ready()
    return f"{HOST}:{port}"


def traefik(processes: Processes, backend: str, otlp: str) -> str:
    """Starts a proxy that sends spans of its own, and gives its URL."""
    address = f"{HOST}:{processes.free_port()}"
    routes = {
        "routers": {"kyc": {"rule": "PathPrefix(`/`)", "service": "kyc"}},
        "services": {"kyc": {"loadBalancer": {"servers": [{"url": backend}]}}},
    }
    # JSON is YAML too.
    (processes.folder / "routes.yaml").write_text(json.dumps({"http": routes}))
    flags = [
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
        "--log.level=INFO",
        "--log.nocolor",
        f"--entrypoints.web.address={address}",
        "--providers.file.filename=routes.yaml",
        f"--tracing.otlp.http.endpoint={otlp}/v1/traces",
    ]
    env = {"OTEL_RESOURCE_ATTRIBUTES": "k8s.pod.name=traefik-0,host.name=traefik-0"}
    processes.start("traefik", ["traefik", *flags], env, ready="Starting provider *file.Provider")
    return f"http://{address}"
