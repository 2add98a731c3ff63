"""Runs inside a network namespace: two servers, and the commands that test_agents.py sends, one JSON line each."""

import json
import subprocess
import sys

from scripted_engine import ScriptedEngine
from server import read_metrics, serve, serve_in_thread

from rwkv7.chat.template import TEMPLATES
from rwkv7.service.service import Service


def main():
    engine = ScriptedEngine()
    with (
        serve("demo", "--device", "cpu", "--port", "8000") as demo,
        serve_in_thread(Service(engine, TEMPLATES["g1"])) as scripted_url,
    ):
        print(json.dumps(scripted_url), flush=True)
        for line in sys.stdin:
            command, script = json.loads(line)
            engine.__init__(script, engine.tokenizer)
            before = read_metrics(demo.url)
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
            counted = {name: value - before.get(name, 0) for name, value in read_metrics(demo.url).items()}
            result = {
                "status": done.returncode,
                "output": done.stdout,
                "stderr": done.stderr,
                "refusals": [name for name, count in counted.items() if "errors_total" in name and count],
                "prompt": engine.last_prompt if engine.prompts else "",
            }
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
