"""From the values of `--model` and `--tokenizer` to a checkpoint and its tokenizer."""

import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from rwkv7.weights.checkpoint import Checkpoint, open_checkpoint
from rwkv7.weights.errors import LoadError, cannot_read
from rwkv7.weights.folder import CHECKPOINT_SUFFIXES, STANDARD_NAMES, checkpoint_file
from rwkv7.weights.releases import G1_REPOSITORY, SIZES
from rwkv7.weights.synthetic import synthetic_checkpoint
from rwkv7.weights.tokenizer import Tokenizer
from rwkv7.weights.tokenizer_choice import check_fit, find_tokenizer, open_tokenizer

log = logging.getLogger(__name__)

DEMO = Path(__file__).parent / "demo"
HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<file>.*))?", re.ASCII)
TAGGED_NAME = re.compile(r"(?P<place>.+):(?P<tag>[\w.-]+)", re.ASCII)  # a folder or repository, and a quantisation
# Seconds to wait for an answer from the hub. The default model has the demo to fall back on, so it waits less.
HUB_TIMEOUT = 20.0
DEFAULT_MODEL_TIMEOUT = 4.0
_FAMILY = re.compile(r"world|(?<![a-z])g[01]", re.IGNORECASE)


@dataclass(frozen=True)
class ModelSource:
    name: str  # a short id, as listed by /v1/models
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    origin: str  # the fullest file or repository name, which tells a World release from a G1 one


@dataclass(frozen=True)
class _Weights:
    name: str
    origin: str
    checkpoint: Checkpoint
    folder: Path | None  # where to look for a tokenizer


def open_model(
    model: str | None, tokenizer: str | None, device: str, attention_window: int | None = None
) -> ModelSource:
    """Find a model, downloading it if need be. Only the default, `None`, falls back to the demo."""
    if attention_window is not None and not (type(attention_window) is int and attention_window > 0):
        raise LoadError(f"The attention window must be a whole number of tokens, from 1 up, not {attention_window!r}.")
    chosen = None if tokenizer is None else open_tokenizer(tokenizer)  # a typo should not cost a download
    try:
        if model is not None:
            weights = _find(model, device)
        else:
            size = "0.4b" if device == "cpu" else "1.5b"
            try:
                weights = _release(size, DEFAULT_MODEL_TIMEOUT)
            except (LoadError, OSError) as error:
                log.warning("Running the bundled demo model, a toy, in place of the default (%s). %s", size, error)
                weights, chosen = _demo(), None  # a tokenizer meant for the default cannot fit the demo
        rows = weights.checkpoint.shape.vocab
        if chosen:
            check_fit(chosen, rows)
        chosen = chosen or weights.checkpoint.tokenizer() or find_tokenizer(rows, weights.folder)
    except OSError as error:
        raise cannot_read(error.filename or model, error) from error
    if attention_window:
        _slide_attention(weights, attention_window)
    return ModelSource(weights.name, weights.checkpoint, chosen, _full_origin(weights))


def _slide_attention(weights: _Weights, window: int) -> None:
    checkpoint = weights.checkpoint
    if not checkpoint.shape.attention_layers:
        raise LoadError(
            f"{weights.name} has no attention layers, and no limit on its context; drop the attention window."
        )
    checkpoint.shape = replace(checkpoint.shape, sliding_window=window)


def _full_origin(weights: _Weights) -> str:
    """Add a GGUF file's title if its name does not tell World from G1. Its chat template is the same for both."""
    title = weights.checkpoint.title.rpartition("/")[2]
    return f"{weights.origin} ({title})" if title and not _FAMILY.search(weights.origin) else weights.origin


def _find(model: str, device: str) -> _Weights:
    if model == "demo":
        return _demo()
    if model.startswith("synthetic:"):
        size = model.removeprefix("synthetic:")
        name = f"synthetic:{size.upper()}"
        return _Weights(name, name, synthetic_checkpoint(size, device), None)
    if model.upper() in SIZES:
        return _release(model.lower(), HUB_TIMEOUT)
    if model and os.path.exists(_absolute(model)):
        return _local(_absolute(model))
    tagged = TAGGED_NAME.fullmatch(model)
    place = tagged["place"] if tagged else model
    tag = tagged["tag"] if tagged else None
    if tag and os.path.isdir(_absolute(place)):
        return _local(_absolute(place), tag)
    match = HUB_NAME.fullmatch(place)
    if match and not match["repo"].lower().endswith(CHECKPOINT_SUFFIXES):  # models/x.pth is a mistyped path
        file = (match["file"] or "").strip("/") or None
        if tag is None:
            return _from_hub(match["repo"], file)
        if file is None:
            return _from_hub_by_tag(match["repo"], tag)
    raise LoadError(
        f"There is no file or folder {model!r}; give a path, owner/repo, owner/repo/file, owner/repo/folder, "
        f"owner/repo:Q4_K_M, a size ({', '.join(SIZES).lower()}), demo or synthetic:SIZE."
    )


def _absolute(path: str) -> Path:
    """Make a path absolute without resolving links, which in the hub's cache lead to bare hashes."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def _demo() -> _Weights:
    return _Weights("demo", "demo", open_checkpoint(DEMO), DEMO)


def _local(path: Path, tag: str | None = None) -> _Weights:
    file = checkpoint_file(path, tag)
    name = path.name if path.is_dir() and not tag else file.stem
    # Folders further up say nothing about the model, and a stray "world" in one would choose the wrong template.
    origin = f"{_folder_name(file.parent)}/{file.name}" if path.is_dir() or file.name in STANDARD_NAMES else file.name
    return _Weights(name, origin, open_checkpoint(file), file.parent)


def _folder_name(folder: Path) -> str:
    """A folder's name, or the repository's if the folder is a snapshot in the hub's cache."""
    cached = re.search(r"/models--([^/]+)/snapshots/[^/]+$", folder.as_posix())
    return cached[1].replace("--", "/") if cached else folder.name


def _release(size: str, timeout: float) -> _Weights:
    from rwkv7.weights import hub  # slow to import, and local models do without it

    file = hub.fetch_release(size, timeout)
    return _Weights(file.stem, f"{G1_REPOSITORY}/{file.name}", open_checkpoint(file), file.parent)


def _from_hub_by_tag(repo_id: str, tag: str) -> _Weights:
    from rwkv7.weights import hub

    file = hub.fetch_tagged(repo_id, tag, HUB_TIMEOUT)
    return _Weights(f"{repo_id}:{tag}", f"{repo_id}/{file.name}", open_checkpoint(file), file.parent)


def _from_hub(repo_id: str, name: str | None) -> _Weights:
    from rwkv7.weights import hub

    file = hub.fetch(repo_id, name, HUB_TIMEOUT)
    if name is None or name in STANDARD_NAMES:
        short, origin = repo_id, f"{repo_id}/{file.name}"
    elif file.as_posix().endswith(f"/{name}"):
        short, origin = file.stem, f"{repo_id}/{name}"
    else:  # a subfolder
        short, origin = Path(name).name, f"{repo_id}/{name}/{file.name}"
    return _Weights(short, origin, open_checkpoint(file), file.parent)
