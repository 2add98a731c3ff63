"""Tune a state, and use it on a server that is already running. If the server has keys, set RWKV7_API_KEY.

rwkv7 serve --model demo &
python tune_and_upload.py pirate.jsonl "What is a mountain?" --model demo
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data", type=Path, help="conversations to learn from; the state is named after this file")
parser.add_argument("question")
parser.add_argument("--model", required=True, help="the one that the server runs")
parser.add_argument("--url", default="http://localhost:8000")
arguments = parser.parse_args()


def call(method: str, path: str, body: bytes) -> dict:
    headers = {"Authorization": f"Bearer {os.environ.get('RWKV7_API_KEY', 'none')}"}
    try:
        with urlopen(Request(arguments.url + path, body, headers, method=method)) as response:
            return json.load(response)
    except HTTPError as error:
        sys.exit(f"{method} {path}: {error.read().decode()}")


name = arguments.data.stem
file = Path(f"{name}.pth")
tune = ["tune", arguments.data, "--model", arguments.model, "--output", file]
subprocess.run([sys.executable, "-P", "-m", "rwkv7", *tune], check=True)
call("PUT", f"/v1/states/{name}", file.read_bytes())

for state in (None, name):
    request = {"messages": [{"role": "user", "content": arguments.question}], "temperature": 0, "state": state}
    reply = call("POST", "/v1/chat/completions", json.dumps(request).encode())
    print(f"{state or 'untuned'}: {reply['choices'][0]['message']['content']}")
