"""The files in deploy/ and the exported manifests, each checked by the program that would read it."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from conftest import BINARY, ROOT, Sandbox, eventually, fetch, free_port, program

DEPLOY = ROOT / "deploy"


def check(*command, **how):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **how)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Talks to a real kube-apiserver, which has no node and so runs nothing."""
    with Sandbox(tmp_path_factory.mktemp("kubernetes")) as box:
        client, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
        urls = [f"--listen-client-urls={client}", f"--advertise-client-urls={client}", f"--listen-peer-urls={peer}"]
        box.start(program("etcd"), "--unsafe-no-fsync", *urls)
        check(program("openssl"), "genrsa", "-out", box.folder / "key.pem", 2048)
        (box.folder / "tokens.csv").write_text("not-a-secret,tester,1,system:masters\n")
        box.start(
            program("kube-apiserver"),
            f"--etcd-servers={client}",
            f"--secure-port={port}",
            *["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"],
            *["--cert-dir=certificates", "--token-auth-file=tokens.csv", "--service-cluster-ip-range=10.0.0.0/24"],
            *["--service-account-key-file=key.pem", "--service-account-signing-key-file=key.pem"],
            "--service-account-issuer=tests",
        )
        access = [f"--server=https://127.0.0.1:{port}", "--token=not-a-secret", "--insecure-skip-tls-verify"]
        command = [program("kubectl"), "--kubeconfig=/dev/null", f"--cache-dir={box.folder}", *access]
        eventually(lambda: not subprocess.run([*command, "get", "namespace/default"], capture_output=True).returncode)
        yield lambda *arguments, **how: check(*command, *arguments, **how)


APPLY = ["apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=json"]


def overlay(folder, variant, **more):
    """A user's own kustomization, beside a copy of ours."""
    shutil.copytree(DEPLOY / "kubernetes", folder, dirs_exist_ok=True)
    (folder / "own").mkdir(exist_ok=True)
    (folder / "own/kustomization.yaml").write_text(json.dumps({"resources": [f"../{variant}"], **more}))
    return folder / "own"


def pod(item):
    spec = item["spec"].get("jobTemplate", item)["spec"]
    return spec["template"]["spec"]


@pytest.mark.parametrize("components", [[], ["../tls"]], ids=["plain", "tls"])
@pytest.mark.parametrize("variant", ["base", "bucket"])
def test_kubernetes_accepts_the_deployment_and_gpublame_its_flags(kubectl, sandbox, variant, components):
    objects = json.loads(kubectl(*APPLY, "--kustomize", overlay(sandbox.folder, variant, components=components)))
    named = {(item["kind"], item["metadata"]["name"]): item for item in objects["items"]}
    workloads = [item for (kind, _), item in named.items() if kind in ("StatefulSet", "DaemonSet", "CronJob")]
    containers = {container["name"]: container for item in workloads for container in pod(item)["containers"]}
    assert containers.keys() == {"serve", "agent", "nightly", "reduce"}
    for container in containers.values():
        sandbox.run(*container["args"], "--help")
    shares = named["CronJob", "gpublame-reduce"]["spec"]["jobTemplate"]["spec"]["completions"]
    assert containers["reduce"]["args"][-1].endswith(f"/{shares}")
    scheme = "https" if components else "http"
    assert containers["serve"]["readinessProbe"]["httpGet"]["scheme"] == scheme.upper()
    assert f"--endpoint={scheme}://gpublame:4318" in containers["agent"]["args"]
    token = {"name": "GPUBLAME_TOKEN", "valueFrom": {"secretKeyRef": {"name": "gpublame", "key": "GPUBLAME_TOKEN"}}}
    assert token in containers["serve"]["env"] and token in containers["agent"]["env"]
    sandbox.run("config", "--config", DEPLOY / "kubernetes/base/gpublame.toml")

    monitor = yaml.safe_load((DEPLOY / "kubernetes/service-monitor.yaml").read_text())["spec"]
    service = named["Service", "gpublame"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]


def test_the_agent_leaves_a_node_whose_driver_or_mig_layout_is_being_changed():
    agent = yaml.safe_load((DEPLOY / "kubernetes/base/agent.yaml").read_text())
    required = pod(agent)["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]

    def runs(**deploy):
        labels = {"nvidia.com/gpu.present": "true", "feature.node.kubernetes.io/pci-10de.present": "true"}
        labels |= {f"nvidia.com/gpu.deploy.{name.replace('_', '-')}": value for name, value in deploy.items()}
        tests = {
            "In": lambda it: labels.get(it["key"]) in it["values"],
            "DoesNotExist": lambda it: it["key"] not in labels,
        }
        terms = (term["matchExpressions"] for term in required["nodeSelectorTerms"])
        return any(all(tests[it["operator"]](it) for it in term) for term in terms)

    assert runs() and runs(device_plugin="true") and runs(client="true", device_plugin="false")
    assert not runs(client="paused-for-driver-upgrade", device_plugin="true")
    assert not runs(device_plugin="paused-for-mig-change")


@pytest.mark.parametrize("name", ["no", "on", "y", "null", "012", "1e3", "0x1f", "0b1", "2026-03-10", "1.10"])
def test_a_name_that_yaml_would_take_for_something_else_stays_text(kubectl, sandbox, name):
    manifests = sandbox.run("export", "hpa", "--deployment", name, "--namespace", name)
    read = json.loads(kubectl("create", "--dry-run=client", "--output=json", "-f-", input=manifests.split("---")[0]))
    for hpa in (read, next(yaml.safe_load_all(manifests))):
        assert (hpa["metadata"]["namespace"], hpa["spec"]["scaleTargetRef"]["name"]) == (name, name)


def test_a_new_image_and_config_can_be_applied_over_the_old(kubectl, tmp_path):
    kubectl("create", "namespace", "upgraded")
    kubectl("apply", "--namespace=upgraded", "--kustomize", overlay(tmp_path, "base"))
    newer = overlay(tmp_path, "base", images=[{"name": "gpublame", "newTag": "newer"}])
    (tmp_path / "base/gpublame.toml").write_text('budget = "5s"')
    kubectl("apply", "--namespace=upgraded", "--kustomize", newer)
    create = ["create", "job", "--namespace=upgraded", "--from=cronjob/gpublame-reduce", "now", "--output=json"]
    job = json.loads(kubectl(*create))
    assert (job["spec"]["completionMode"], pod(job)["containers"][0]["image"]) == ("Indexed", "gpublame:newer")


def test_only_the_agents_view_of_processes_is_beyond_restricted_pod_security(kubectl, tmp_path):
    kubectl("create", "namespace", "strict")
    kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/warn=restricted")
    patch = {"target": {"kind": "DaemonSet"}, "patch": "- {op: remove, path: /spec/template/spec/hostPID}"}
    kubectl(*APPLY, "--namespace=strict", "--kustomize", overlay(tmp_path, "base", patches=[patch]))
    with pytest.raises(AssertionError, match="hostPID"):
        kubectl(*APPLY, "--namespace=strict", "--kustomize", overlay(tmp_path, "base"))


def test_kubernetes_accepts_the_autoscalers_on_the_queue(kubectl, sample):
    manifests = sample.run("export", "hpa", "--scale-on=queue", "--target=1.5")
    *autoscalers, adapter = json.loads(kubectl(*APPLY, "--filename=-", input=manifests))["items"]
    metrics = [item["spec"]["metrics"][0]["external"] for item in autoscalers]
    rules = yaml.safe_load(adapter["data"]["config.yaml"])["externalRules"]
    assert [metric["metric"]["name"] for metric in metrics] == [rule["name"]["as"] for rule in rules]
    assert [metric["target"]["averageValue"] for metric in metrics] == ["1500m"] * 3


def test_kubernetes_accepts_the_autoscalers(kubectl, sample):
    def targets(*flags):
        objects = json.loads(kubectl(*APPLY, "--filename=-", input=sample.run("export", "hpa", *flags)))["items"]
        metrics = [item["spec"]["metrics"][0]["pods"] for item in objects if item["apiVersion"] == "autoscaling/v2"]
        assert {metric["metric"]["name"] for metric in metrics} == {"DCGM_FI_DEV_GPU_UTIL"}
        return [int(metric["target"]["averageValue"]) for metric in metrics]

    assert targets() == [75, 75, 75]
    planned = sample.json("plan", "--autoscale")["autoscaling"]["targets_pct"]
    assert sorted(targets("--from-plan")) == sorted(planned.values())


def test_compose_is_valid_and_its_exports_feed_prometheus(sandbox):
    services = json.loads(check(program("docker-compose"), "config", "--format=json", cwd=DEPLOY / "compose"))
    services = services["services"]
    assert {"gpublame", "dcgm-exporter", "prometheus", "grafana"} <= services.keys()
    assert [name for name, service in services.items() if "build" in service] == ["exports"]
    sandbox.run(*services["gpublame"]["command"], "--help")
    assert "--token-file=/run/secrets/token" in services["gpublame"]["command"]
    assert all(services[name]["secrets"][0]["source"] == "token" for name in ("gpublame", "prometheus"))
    env = sandbox.env | {"PATH": f"{Path(BINARY).parent}:{sandbox.env['PATH']}"}
    check("sh", "-ec", services["exports"]["command"][0], cwd=sandbox.folder, env=env)
    (sandbox.folder / "token").write_text("not-a-secret")
    config = re.sub("/exports|/run/secrets", str(sandbox.folder), (DEPLOY / "compose/prometheus.yml").read_text())
    (sandbox.folder / "prometheus.yml").write_text(config)
    assert "13 rules found" in check(program("promtool"), "check", "config", sandbox.folder / "prometheus.yml")


def test_systemd_accepts_the_units(tmp_path):
    shutil.copytree(DEPLOY / "systemd", tmp_path, dirs_exist_ok=True)
    units = list(tmp_path.iterdir())
    for unit in units:
        unit.write_text(unit.read_text().replace("/usr/local/bin/gpublame", BINARY))
    done = subprocess.run([program("systemd-analyze"), "verify", *units], capture_output=True, text=True)
    assert done.returncode == 0 and "gpublame" not in done.stderr, done.stderr


def test_the_collectors_pipelines_name_only_what_the_snippets_define():
    base, pods = (yaml.safe_load((DEPLOY / f"collector{end}.yaml").read_text()) for end in ("", "-kubernetes"))
    assert [*base["service"]["pipelines"]] == [*pods["service"]["pipelines"]] == ["traces/gpublame", "metrics/gpublame"]
    for name, pipeline in base["service"]["pipelines"].items():
        assert (pipeline["processors"], pipeline["exporters"]) == ([*base["processors"]], [*base["exporters"]])
        assert pods["service"]["pipelines"][name]["processors"] == [*pods["processors"], *base["processors"]]


def test_caddy_serves_each_page_that_the_morning_message_links_to(sandbox):
    in_compose = yaml.safe_load((DEPLOY / "compose/compose.yaml").read_text())["services"]["reports"]["command"]
    _, deployment = yaml.safe_load_all((DEPLOY / "kubernetes/base/reports.yaml").read_text())
    assert pod(deployment)["containers"][0]["command"] == in_compose

    address = f"127.0.0.1:{free_port()}"
    sandbox.configure(f'[report]\nbase_url = "http://{address}"')
    sandbox.run("simulate", "--verifications=1000", "--start=2026-03-10T09:00:00Z", "--duration=30m", "--faults=heat")
    links = re.findall(r"http://\S+", sandbox.run("nightly", "--date=2026-03-10", "--out=reports"))
    here = {"caddy": program("caddy"), "/srv": f"{sandbox.folder}/reports", ":8081": address}
    own_files = [f"{name}={sandbox.folder}/caddy" for name in ("XDG_DATA_HOME", "XDG_CONFIG_HOME")]
    sandbox.start("env", *own_files, *[here.get(word, word) for word in in_compose])
    assert [link.rsplit("/", 1)[1] for link in links] == ["index.html", "incident-1.html"]
    for link in links:
        assert "Simulated data" in eventually(lambda link=link: fetch(link))
