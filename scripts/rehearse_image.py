"""Build and start a target of the Dockerfile without a container engine.

python scripts/rehearse_image.py BASE TARGET FOLDER

BASE is a root file system that stands in for the base image, and FOLDER a new folder to work in. Each RUN is run in a
copy of BASE. The result is started as Kubernetes would: under an unknown user id, with a read-only root, an empty
volume, and a network of its own. This needs root, bubblewrap and util-linux.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Template

REPOSITORY = Path(__file__).resolve().parents[1]
USER = 54321
PASSED_ON = ("SSL_CERT_FILE", "PIP_CERT")  # to the build alone

# The steps of a container's life. Its arguments are the server's command, and $PROBE is the health check.
LIFE = """
set -eu
if test -w / || eval "$PROBE"; then exit 1; fi
"$@" & server=$!
until eval "$PROBE" 2>/dev/null; do kill -0 $server; sleep 1; done
python -c "
import json, urllib.request as web
body = {'messages': [{'role': 'user', 'content': 'What is a river?'}], 'session_id': 's', 'temperature': 0}
reply = json.load(web.urlopen('http://127.0.0.1:8000/v1/chat/completions', json.dumps(body).encode()))
print(reply)
assert 'water' in reply['choices'][0]['message']['content']"
kill -TERM $server; wait $server
"""
# What only some starts need: the clients of shared stores, and a compiler for Triton.
CONTENTS = """
set -eu
python -c "import s3fs, valkey"
if python -c "import triton" 2>/dev/null; then
  headers=$(python -c "import sysconfig; print(sysconfig.get_path('include'))")
  echo '#include <Python.h>' | gcc -xc - -shared -fPIC -I"$headers" -o launcher.so
fi
"""


@dataclass
class Stage:
    root: Path
    folder: str = "/"
    variables: dict[str, str] = field(default_factory=lambda: {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin"})
    commands: dict[str, list[str]] = field(default_factory=dict)  # ENTRYPOINT, CMD and HEALTHCHECK


def read_stages(text: str) -> dict[str, list[tuple[str, str]]]:
    """The instructions of each stage, by its name."""
    stages: dict[str, list[tuple[str, str]]] = {}
    for line in filter(None, re.sub(r"(?m)^#.*\n|\\\n", "", text).splitlines()):
        word, _, rest = line.partition(" ")
        if word == "FROM":
            rest, _, name = rest.split()
            instructions = stages[name] = []
        instructions.append((word, rest))
    return stages


class Builder:
    def __init__(self, base: Path, folder: Path) -> None:
        self._base, self._folder = Stage(base), folder
        self._instructions = read_stages((REPOSITORY / "Dockerfile").read_text())
        self._built: dict[str, Stage] = {}

    def build(self, name: str) -> Stage:
        if name not in self._built:
            (_, origin), *instructions = self._instructions[name]
            parent = self.build(origin) if origin in self._instructions else self._base
            stage = replace(parent, root=self._folder / name)
            subprocess.run(["cp", "--archive", parent.root, stage.root], check=True)
            for word, rest in instructions:
                print(f"[{name}] {word} {rest}", flush=True)
                self._apply(stage, word, rest)
            self._built[name] = stage
        return self._built[name]

    def _apply(self, stage: Stage, word: str, rest: str) -> None:
        if word == "RUN":
            variables = stage.variables | {name: os.environ[name] for name in PASSED_ON if name in os.environ}
            run(["--bind", stage.root, "/", "--chdir", stage.folder], ["sh", "-c", rest], variables)
        elif word == "COPY":
            self._copy(stage, *rest.split())
        elif word == "WORKDIR":
            stage.folder = rest
            (stage.root / rest[1:]).mkdir(exist_ok=True)
        else:
            configure(stage, word, rest)

    def _copy(self, stage: Stage, *words: str) -> None:
        target = stage.root / os.path.join(stage.folder, words[-1])[1:]
        if words[0].startswith("--from="):
            sources = {self.build(words[0].removeprefix("--from=")).root / words[1][1:]: target}
        else:
            kept = re.findall(r"(?m)^!(.+)", (REPOSITORY / ".dockerignore").read_text())
            sources = {REPOSITORY / name: target / name for name in kept}
        for source, place in sources.items():
            place.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, place, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(source, place)


def configure(stage: Stage, word: str, rest: str) -> None:
    """Follow an instruction that changes no file."""
    if word == "ENV":
        pairs = shlex.split(Template(rest).substitute(stage.variables))
        stage.variables = stage.variables | dict(pair.split("=", 1) for pair in pairs)
    elif word in ("ENTRYPOINT", "CMD", "HEALTHCHECK"):
        stage.commands = stage.commands | {word: json.loads(rest[rest.index("[") :])}
    elif word not in ("EXPOSE", "USER", "VOLUME"):
        raise ValueError(f"{word} is not rehearsed")


def start(stage: Stage, mounts: list[str | Path], as_user: list[str]) -> None:
    """Go through a container's life, with the demo model."""
    variables = stage.variables | {"RWKV7_MODEL": "demo", "RWKV7_PORT": "tcp://10.96.0.7:80", "OMP_NUM_THREADS": "1"}
    variables["RWKV7_DEVICE"] = "cpu"  # the sandbox has no GPU
    variables["PROBE"] = shlex.join(stage.commands["HEALTHCHECK"])
    command = [*as_user, "sh", "-c", LIFE, "sh", *stage.commands["ENTRYPOINT"], *stage.commands["CMD"]]
    run([*mounts, "--chdir", stage.folder, "--unshare-net", "--unshare-pid"], command, variables)


def run(options: list[str | Path], command: list[str], variables: dict[str, str]) -> None:
    devices = ["--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev", "--die-with-parent"]
    subprocess.run([shutil.which("bwrap") or "bwrap", *options, *devices, *command], env=variables, check=True)


def main(base: str, target: str, folder: str) -> None:
    work = Path(folder).absolute()
    work.mkdir()
    stage = Builder(Path(base), work).build(target)
    subprocess.run(["cp", "--archive", stage.root / "data", work / "volume"], check=True)  # as Docker fills a new one
    as_user = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
    mounts: list[str | Path] = ["--ro-bind", stage.root, "/", "--bind", work / "volume", "/data"]
    start(stage, mounts, as_user)
    run([*mounts, "--chdir", stage.folder], [*as_user, "sh", "-c", CONTENTS], stage.variables)
    print(f"The target {target} builds, serves and stops.")


if __name__ == "__main__":
    main(*sys.argv[1:])
