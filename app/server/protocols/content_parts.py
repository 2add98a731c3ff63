"""The parts of a message as text. The three chat protocols share the code, as proxies mix their forms."""

import base64
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from rwkv7.chat.messages import as_object, string_field
from rwkv7.errors import RequestError

# Claude Code changes this line with each conversation. The model would read it first, and no prefix would ever match.
_BILLING_LINE = re.compile(r"\s*x-anthropic-billing-header:.*\n?")
_IMAGES = ("image", "input_image", "image_url")
_UNSEEN_IMAGE = "[An image, which this model cannot see.]"


def text_of(content: object, where: str, *, from_tool: bool = False) -> str:
    """Return a string, or the text of a list of parts, joined by newlines.

    An image is refused, unless a tool returned it: the client cannot take that back, and would fail on every turn.
    """
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string or a list of parts", where)
    texts = (part_text(part, f"{where}[{index}]", from_tool=from_tool) for index, part in enumerate(content))
    return "\n".join(text for text in texts if text is not None)


def system_text(content: object, where: str) -> str:
    text = text_of(content, where)
    billing = _BILLING_LINE.match(text)
    return text[billing.end() :] if billing else text


def part_text(part: object, where: str, *, from_tool: bool = False) -> str | None:
    """Return a part's text, or None for a part that the model does not read, such as an earlier thought."""
    if isinstance(part, str):
        return part
    part = as_object(part, where)
    kind = part.get("type")
    match kind:
        case "text" | "input_text" | "output_text":
            return string_field(part, "text", where)
        case "refusal":
            return string_field(part, "refusal", where)
        case "thinking" | "redacted_thinking" | "reasoning" | "reasoning_text":
            return None
        case "tool_reference":
            return string_field(part, "tool_name", where)
        case "compaction":
            return string_field(part, "content", where, "")
        case "search_result":
            return _headed(part, ("title", "source"), text_of(part.get("content"), f"{where}.content"), where)
        case "document":
            return _headed(part, ("title", "context"), _document_text(part.get("source"), f"{where}.source"), where)
        case "file":
            return _file_text(as_object(part.get("file"), f"{where}.file"), f"{where}.file")
        case "input_file":
            return _file_text(part, where)
    if from_tool and kind in _IMAGES:
        return _UNSEEN_IMAGE
    raise RequestError(f"{where} has type {kind!r:.40}, but only text is supported", f"{where}.type")


def _headed(part: Mapping[str, Any], headings: tuple[str, ...], text: str, where: str) -> str:
    lines = [string_field(part, name, where, "") for name in headings]
    return "\n".join(filter(None, [*lines, text]))


def _document_text(source: object, where: str) -> str:
    source = as_object(source, where)
    match source.get("type"):
        case "text":
            return string_field(source, "data", where)
        case "content":
            return text_of(source.get("content"), f"{where}.content")
        case "base64":
            return _decode(string_field(source, "data", where), f"{where}.data")
    raise RequestError(f"{where} must hold the document's text: this server fetches and stores no files", where)


def _file_text(file: Mapping[str, Any], where: str) -> str:
    if file.get("file_data") is None:
        raise RequestError(f"{where} needs file_data: this server fetches and stores no files", where)
    return _headed(file, ("filename",), _decode(string_field(file, "file_data", where), f"{where}.file_data"), where)


def _decode(encoded: str, where: str) -> str:
    """Return the text of a file that is given in Base64, or as a data URL."""
    header, payload = ";base64", encoded
    if encoded.startswith("data:"):
        header, _, payload = encoded.partition(",")
    try:
        if header.endswith(";base64"):
            data = base64.b64decode(payload.replace("\r", "").replace("\n", ""), validate=True)
        else:
            data = unquote_to_bytes(payload)
        if not data.startswith(b"%PDF-") and b"\0" not in data:
            return data.decode("utf-8-sig")
    except ValueError:
        pass
    raise RequestError(f"{where} must be a UTF-8 text file in Base64: PDFs and other files are not supported", where)
