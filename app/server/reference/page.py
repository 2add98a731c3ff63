"""The OpenAPI document as one page. The usual viewers would load scripts from other hosts; this loads nothing."""

import html
import json
import re
import shlex
from collections.abc import Iterator

from rwkv7.server.reference.document import Json

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif; }
body { max-width: 56rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2.5rem; font: 600 1.15rem ui-monospace, monospace; overflow-wrap: anywhere; }
h3 { margin-bottom: 0; font-size: 1rem; }
code { font: 0.9em ui-monospace, monospace; }
pre { margin-top: 0.4rem; padding: 0.8rem; border-radius: 6px; background: #8882; white-space: pre-wrap; }
summary { cursor: pointer; }
details { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; }
td, th { padding: 0.3rem 1rem 0.3rem 0; border-top: 1px solid #8884; text-align: left; vertical-align: top; }
"""


def render(document: Json, base_url: str) -> str:
    operations = [(method, path, item) for path, items in document["paths"].items() for method, item in items.items()]
    links = (
        f'<tr><td><a href="#{item["operationId"]}"><code>{method.upper()} {path}</code></a><td>{_text(item["summary"])}'
        for method, path, item in operations
    )
    sections = (part for operation in operations for part in _section(document, base_url, *operation))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>rwkv7 API</title>'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{_STYLE}</style>'
        f'<h1>rwkv7 API</h1><p>{_text(document["info"]["description"])} This page shows <a href="openapi.json">'
        f"openapi.json</a>.<table>{''.join(links)}</table>{''.join(sections)}</html>"
    )


def _section(document: Json, base_url: str, method: str, path: str, operation: Json) -> Iterator[str]:
    yield f'<h2 id="{operation["operationId"]}">{method.upper()} {path}</h2>'
    yield f"<p>{_text(operation['summary'])}.<br>Returns: {_text(operation['responses']['200']['description'])}"
    fields = {item["name"]: item | item["schema"] for item in operation["parameters"] if item["in"] == "query"}
    required = []
    if body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
        schema = document["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
        fields, required = schema["properties"], schema.get("required", [])
        url = shlex.quote(base_url + path.replace("{id}", "ada"))
        for title, example in body["examples"].items():
            command = f"curl {url} \\\n  --json {shlex.quote(json.dumps(example['value']))}"
            yield f"<h3>{_text(title)}</h3><pre><code>{html.escape(command)}</code></pre>"
    if fields:
        yield "<details><summary>Fields</summary><table><tr><th>Field<th>Type<th>Meaning"
        for name in sorted(fields, key=lambda name: (name not in required, name)):
            kind = _kind(fields[name]) + (", required" if name in required else "")
            yield f"<tr><td><code>{name}</code><td>{kind}<td>{_text(fields[name]['description'])}"
        yield "</table></details>"


def _kind(schema: Json) -> str:
    kinds = (option.get("type", "object") for option in schema.get("anyOf", [schema]))
    return " or ".join(kind for kind in kinds if kind != "null")


def _text(markdown: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(markdown))
