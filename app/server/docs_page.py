"""The OpenAPI document as one page. The usual viewers would load scripts from other hosts; this loads nothing."""

import html
import json
import re
import shlex
from collections.abc import Iterator

from rwkv7.server.protocols.body import Json

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif; overflow-wrap: anywhere; }
body { max-width: 56rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2.5rem; font: 600 1.15rem ui-monospace, monospace; }
h3 { margin-bottom: 0; font-size: 1rem; }
code { font: 0.9em ui-monospace, monospace; }
pre { margin-top: 0.4rem; padding: 0.8rem; border-radius: 6px; background: #8882; white-space: pre-wrap; }
summary { padding: 0.4rem 0; cursor: pointer; }
dt { padding-top: 0.4rem; border-top: 1px solid #8884; }
dd { margin: 0 0 0.4rem 1rem; }
"""
_FILE = "application/octet-stream"


def render(document: Json) -> str:
    contents: dict[str, str] = {}  # by subject
    sections: list[str] = []
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route, subject = f"{method.upper()} {path}", operation["tags"][0]
            link = (
                f'<dt><a href="#{operation["operationId"]}"><code>{route}</code></a><dd>{_text(operation["summary"])}'
            )
            contents[subject] = contents.get(subject, "") + link
            sections.append(f'<h2 id="{operation["operationId"]}">{route}</h2>')
            sections += _section(document, method, path, operation)
    index = "".join(f"<h3>{subject}</h3><dl>{links}</dl>" for subject, links in contents.items())
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>rwkv7 API</title>'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{_STYLE}</style>'
        f'<h1>rwkv7 API</h1><p>{_text(document["info"]["description"])} This page shows <a href="openapi.json">'
        f"openapi.json</a>. There is also a <a href='./'>chat page</a>.{index}{''.join(sections)}</html>"
    )


def _section(document: Json, method: str, path: str, operation: Json) -> Iterator[str]:
    yield f"<p>{_text(operation['summary'])} {_text(operation['description'])}"
    command = _curl(document["servers"][0]["url"], method, path, operation)
    fields = {each["name"]: each["schema"] for each in operation.get("parameters", ()) if each["in"] == "query"}
    required = []
    body = operation.get("requestBody", {}).get("content", {}).get("application/json")
    if body:
        schema = document["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
        fields, required = schema["properties"], schema.get("required", [])
        for title, example in body["examples"].items():
            yield f"<h3>{_text(title)}</h3>" + _code([*command, f"--json {shlex.quote(json.dumps(example['value']))}"])
    else:
        yield _code(command)
    answer = operation["responses"]["200"]["content"].get("application/json")
    if answer:
        yield f"<details><summary>A sample answer, abridged</summary>{_code([json.dumps(answer['example'], indent=2)])}"
        yield "</details>"
    if fields:
        yield "<details><summary>Fields</summary><dl>"
        for name in sorted(fields, key=lambda name: (name not in required, name)):
            kind = _kind(fields[name]) + (", required" if name in required else "")
            yield f"<dt><code>{name}</code> <small>{kind}</small><dd>{_text(fields[name]['description'])}"
        yield "</dl></details>"


def _curl(base_url: str, method: str, path: str, operation: Json) -> list[str]:
    """Return the lines of a command that calls a route, less any JSON body."""
    for parameter in operation.get("parameters", ()):
        for example in parameter["schema"].get("examples", ()):
            name = parameter["name"]
            path = path.replace(f"{{{name}}}", example) if parameter["in"] == "path" else f"{path}?{name}={example}"
    program = "curl" if method in ("get", "post") else f"curl -X {method.upper()}"
    lines = [f"{program} {shlex.quote(base_url + path)}"]
    if "security" in operation:
        lines.append('-H "Authorization: Bearer $RWKV7_API_KEY"')
    for option, message in (("--data-binary @", operation.get("requestBody")), ("-o ", operation["responses"]["200"])):
        if message and _FILE in message["content"]:
            lines.append(option + message["content"][_FILE].get("x-file-name", "file.safetensors"))
    return lines


def _kind(schema: Json) -> str:
    kinds = dict.fromkeys(option.get("type", "object") for option in schema.get("anyOf", [schema]))
    return " or ".join(kind for kind in kinds if kind != "null")


def _code(lines: list[str]) -> str:
    text = " \\\n  ".join(lines)
    return f"<pre><code>{html.escape(text)}</code></pre>"


def _text(markdown: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(markdown))
