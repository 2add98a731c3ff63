"""The files of deploy/, each through its own tool. None of these needs a Docker engine, a cluster or a network."""

import json
import re
import subprocess

import httpx
import pytest
import typer
from backends import DEPLOY, program
from scripted_engine import ScriptedEngine
from server import serve_in_thread

from rwkv7.chat.template import TEMPLATES
from rwkv7.cli import app
from rwkv7.engine.messages import EngineStats
from rwkv7.options.values import parse_duration
from rwkv7.service.service import Service
from rwkv7.states.state_ref import TierUsage

pytestmark = pytest.mark.replicas
KUBERNETES = "1.32"
STATE_SECONDS = 120  # the most that a replica takes to write its states, once its streams have ended


def output(name, *arguments, home, **variables):
    command, environment = [program(name), *arguments], {"HOME": str(home)} | variables
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def assert_serve_reads(variables):
    options = typer.main.get_command(app).commands["serve"].params
    assert {name for name in variables if name.startswith("RWKV7_")} <= {option.envvar for option in options}


def test_haproxy_has_no_warning(tmp_path):
    arguments = ["-c", "-dW", "-f", DEPLOY / "haproxy.cfg"]
    output("haproxy", *arguments, home=tmp_path, REPLICAS="replicas.test", NAMESERVER="127.0.0.1:53")


def test_compose(tmp_path):
    arguments = ["--file", DEPLOY / "compose.yaml", "config", "--format", "json"]
    text = output("docker-compose", *arguments, home=tmp_path, RWKV7_API_KEY="key", VALKEY_PASSWORD="secret")
    services = json.loads(text)["services"]
    replicas = [service for service in services.values() if "build" in service]
    assert [r["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] for r in replicas] == [["0"], ["1"]]
    for replica in replicas:
        assert re.search(
            rf"^FROM .* AS {replica['build']['target']}$", (DEPLOY / "../Dockerfile").read_text(), re.MULTILINE
        )
        assert replica["networks"]["default"]["aliases"] == [services["haproxy"]["environment"]["REPLICAS"]]
        assert replica["environment"]["RWKV7_SESSION_STORE"] == f"redis://:{services['valkey']['command'][-1]}@valkey"
        assert_serve_reads(replica["environment"])


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    yaml = pytest.importorskip("yaml")
    return list(yaml.safe_load_all(output("kustomize", "build", DEPLOY, home=tmp_path_factory.mktemp("home"))))


def of_kind(objects, *kinds):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] in kinds}


def test_manifests_fit_the_schemas_of_kubernetes(objects):
    schemas = pytest.importorskip("kubernetes_validate")
    for each in objects:
        schemas.validate(each, KUBERNETES, strict=True)
    with pytest.raises(schemas.ValidationError, match="replicaz"):
        schemas.validate(of_kind(objects, "StatefulSet")["rwkv7-valkey"] | {"replicaz": 1}, KUBERNETES, strict=True)


def test_manifests_fit_each_other_and_the_server(objects):
    pods = {name: each["spec"]["template"] for name, each in of_kind(objects, "Deployment", "StatefulSet").items()}
    labels = [pod["metadata"]["labels"] for pod in pods.values()]
    assert all(service["spec"]["selector"] in labels for service in of_kind(objects, "Service").values())
    assert all(pod["spec"]["enableServiceLinks"] is False for pod in pods.values())

    (autoscaler,) = (each["spec"] for each in of_kind(objects, "HorizontalPodAutoscaler").values())
    pod = pods[autoscaler["scaleTargetRef"]["name"]]["spec"]
    (container,) = pod["containers"]
    settings = of_kind(objects, "ConfigMap")[container["envFrom"][0]["configMapRef"]["name"]]["data"]
    assert_serve_reads([*settings, *(variable["name"] for variable in container["env"])])
    draining = container["lifecycle"]["preStop"]["sleep"]["seconds"] + parse_duration(settings["RWKV7_SHUTDOWN_GRACE"])
    assert pod["terminationGracePeriodSeconds"] > draining + STATE_SECONDS

    engine = ScriptedEngine()
    engine.recent_stats = lambda timeout: EngineStats(1, 1, 0, *[TierUsage(0, 0)] * 3)
    with serve_in_thread(Service(engine, TEMPLATES["g1"])) as url, httpx.Client(base_url=url, trust_env=False) as http:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            http.get(container[probe]["httpGet"]["path"]).raise_for_status()
        for metric in autoscaler["metrics"]:
            assert f"# TYPE {metric['pods']['metric']['name']} gauge" in http.get("/metrics").text
        engine.healthy = False  # as during its restart, when the pod has to get no traffic and yet live
        assert http.get(container["readinessProbe"]["httpGet"]["path"]).is_server_error
        assert http.get(container["livenessProbe"]["httpGet"]["path"]).is_success
