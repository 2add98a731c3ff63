"""The recipes of docs/clients.md, run by the real programs in a network namespace that has only loopback.

agents/install puts those programs into the folder that RWKV7_AGENTS_DIR names. Each sees only its own files, the
system's and an empty home folder.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from server import environment

pytestmark = [pytest.mark.clients, pytest.mark.slow]

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
DEMO_URL = "http://127.0.0.1:8000"
NAMESPACE = ["bwrap", "--die-with-parent", "--unshare-net", "--unshare-pid", "--dev-bind", "/", "/", "--proc", "/proc"]


def recipe(client, language):
    section = (ROOT / "docs/clients.md").read_text().split(f"\n## {client}\n")[1].split("\n## ")[0]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def calling(name, **arguments):
    """What the model writes in the two engine requests of a call."""
    call = json.dumps({"name": name, "arguments": arguments}, separators=(",", ":"))
    return [">\n<tool_call>", f">\n{call}\n</tool_call>"]


@pytest.fixture(scope="module")
def agents():
    if not os.environ.get("RWKV7_AGENTS_DIR"):
        pytest.skip("needs RWKV7_AGENTS_DIR: see tests/clients/agents/install")
    if not shutil.which("bwrap") or subprocess.run([*NAMESPACE, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs bubblewrap")
    return Path(os.environ["RWKV7_AGENTS_DIR"]).resolve()


@pytest.fixture(scope="module")
def host(agents):
    search_path = os.pathsep.join(filter(None, [str(ROOT / "tests/support"), os.environ.get("PYTHONPATH")]))
    command = [*NAMESPACE, sys.executable, HERE / "agents/host.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(PYTHONPATH=search_path), **pipes) as process:
        yield SimpleNamespace(process=process, scripted_url=json.loads(process.stdout.readline()))


def sandbox(agents, home):
    """The start of a command that hides this machine's settings and credentials."""
    node = Path(shutil.which("node")).resolve().parents[1]
    pythons = [sys.prefix, sys.base_prefix, (agents / "python/bin/python").resolve().parents[1]]
    pythons.append(Path(pytest.__file__).parents[1])  # the installed packages
    command = ["bwrap", "--die-with-parent", "--clearenv", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
    for path in ["/usr", "/bin", "/lib", "/lib64", "/etc/ssl/certs", node, agents, HERE / "agents", *pythons]:
        command += ["--ro-bind-try", path, path]
    command += ["--bind", home, "/home/user", "--chdir", "/home/user", "--setenv", "HOME", "/home/user"]
    return [*command, "--setenv", "PATH", f"{agents}/node_modules/.bin:{node}/bin:/usr/bin:/bin", "timeout", "300"]


@pytest.fixture
def run(agents, host, tmp_path):
    """Run a command. `script` is what the scripted server's model writes, in one engine request after another."""

    def run(*command, script=None):
        words = [str(word) for word in (*sandbox(agents, tmp_path), *command)]
        print(json.dumps([words, script]), file=host.process.stdin, flush=True)
        result = SimpleNamespace(**json.loads(host.process.stdout.readline()))
        assert result.status == 0 and not result.refusals, result
        return result

    return run


@pytest.fixture
def configure_codex(tmp_path):
    def configure(url):
        (tmp_path / ".codex").mkdir()
        (tmp_path / ".codex/config.toml").write_text(recipe("Codex CLI", "toml").replace(DEMO_URL, url))

    return configure


def test_the_namespace_has_only_loopback(run):
    assert re.findall(r"(\w+):", run("cat", "/proc/net/dev").output) == ["lo"]


@pytest.mark.parametrize("client", ["openai", "anthropic", "LangChain"])
def test_a_librarys_recipe(run, client):
    assert run(sys.executable, "-c", recipe(client, "python")).output.strip()


@pytest.mark.parametrize("client", ["pydantic-ai", "openai-agents"])
def test_a_framework_completes_a_tool_loop(run, agents, client):
    assert run(agents / "python/bin/python", "-c", recipe(client, "python")).output == "It is 21 degrees in Paris.\n"


@pytest.mark.parametrize("server", [["playwright-mcp"], ["mcp-server-filesystem", "."]], ids=lambda words: words[0])
def test_the_tools_of_an_mcp_server_are_accepted(run, agents, server):
    tools = json.loads(run(agents / "python/bin/python", HERE / "agents/mcp_tools.py", *server).output)
    assert tools["called"] in tools["listed"] and len(tools["listed"]) > 10


def test_codex_completes_a_turn(run, configure_codex):
    configure_codex(DEMO_URL)
    result = run("bash", "-c", recipe("Codex CLI", "sh"))
    assert result.output.strip()


def test_claude_code_completes_a_turn(run):
    greedy = 'CLAUDE_CODE_EXTRA_BODY={"temperature": 0}'
    assert run("env", greedy, "bash", "-c", recipe("Claude Code", "sh")).output.strip()


def test_codex_runs_a_tool_in_a_namespace(run, host, configure_codex):
    configure_codex(host.scripted_url)
    script = [*calling("create_goal", objective="Count the rivers"), ">Done."]
    result = run("bash", "-c", recipe("Codex CLI", "sh"), script=script)
    assert result.output == "Done.\n" and '"objective":"Count the rivers","status":"active"' in result.prompt


def test_codex_applies_a_patch_from_a_custom_tool(run, host, configure_codex, tmp_path):
    """It offers that tool only to models whose names it knows."""
    configure_codex(host.scripted_url)
    patch = "*** Begin Patch\n*** Add File: river.txt\n+water\n*** End Patch\n"
    options = ["--model", "gpt-5.5", "--config", "model_reasoning_effort=none", "--sandbox", "danger-full-access"]
    run(
        "codex",
        "exec",
        *options,
        "--skip-git-repo-check",
        "Write.",
        script=[*calling("apply_patch", input=patch), ">Done."],
    )
    assert (tmp_path / "river.txt").read_text() == "water\n"


def test_claude_code_runs_a_tool(run, host, tmp_path):
    (tmp_path / "river.txt").write_text("flowing water\n")
    thought = ">Hm.</think"
    first, call = calling("Read", file_path="/home/user/river.txt")
    command = recipe("Claude Code", "sh").replace(DEMO_URL, host.scripted_url)
    result = run("bash", "-c", command, script=[thought + first, call, f"{thought}>Done."])
    assert result.output == "Done.\n" and "flowing water" in result.prompt.rpartition("<tool_response>")[2]
