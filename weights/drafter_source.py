"""From the value of `--speculate` to the drafter that was made for the model.

A folder or a repository may hold one drafter, or one for each of several models.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from rwkv7.weights.drafter import (
    CONFIG_NAME,
    TENSORS_NAME,
    DrafterConfig,
    DrafterSource,
    read_drafter,
    synthetic_drafter,
)
from rwkv7.weights.errors import LoadError, some
from rwkv7.weights.source import HUB_NAME, HUB_TIMEOUT, ModelSource

_PLACES = (CONFIG_NAME, f"*/{CONFIG_NAME}", f"*/mtp/{CONFIG_NAME}")


def open_drafter(name: str, model: ModelSource, device: str) -> DrafterSource:
    """Find a drafter, downloading it if need be. `name` is a folder, owner/repo, owner/repo/folder or synthetic."""
    shape = model.checkpoint.shape
    if shape.attention_layers:
        raise LoadError(f"Drafters are made for plain RWKV-7, and {model.name} is RWKV-X; speculate with lookup.")
    if name == "synthetic":
        return synthetic_drafter(shape, device)
    place = name.removesuffix(CONFIG_NAME).removesuffix(TENSORS_NAME) or os.curdir
    folder, match = Path(os.path.expanduser(place)), HUB_NAME.fullmatch(place)
    if name and os.path.isdir(folder):
        file = _choose(_configs_in(folder), name, model)
    elif match:
        file = _from_hub(match["repo"], (match["file"] or "").strip("/"), name, model)
    else:
        raise LoadError(f"There is no folder {name!r}; speculate with off, lookup, a drafter's folder or owner/repo.")
    return read_drafter(file.parent, DrafterConfig.read(file), shape.vocab)


def _configs_in(folder: Path) -> list[Path]:
    return [file for place in _PLACES for file in folder.glob(place)]


def _choose(files: Iterable[Path], name: str, model: ModelSource) -> Path:
    """Return the one configuration that fits the model."""
    configs, shape = {file: DrafterConfig.read(file) for file in files}, model.checkpoint.shape
    if not configs:
        raise LoadError(f"{name} holds no drafter; give the folder of an {CONFIG_NAME} and an {TENSORS_NAME}.")
    fitting = [file for file, config in configs.items() if config.fits(shape, model.origin)]
    if not fitting:
        bases = "; ".join(sorted(_describe(each.base_model, each.layers, each.width) for each in configs.values()))
        own = _describe(model.name, shape.layers, shape.width)
        raise LoadError(f"{name} drafts for {bases}, not for {own}; run its model, or speculate with lookup.")
    if len(fitting) > 1:
        folders = some([str(file.parent) for file in fitting])
        raise LoadError(f"{name} holds several drafters that may be for {model.name} ({folders}); name one folder.")
    return fitting[0]


def _describe(name: str, layers: int, width: int) -> str:
    return f"{name!r} ({layers} layers of width {width})"


def _from_hub(repo_id: str, folder: str, name: str, model: ModelSource) -> Path:
    """Download each drafter's configuration, and the tensors of the one that fits, unless it is cached."""
    from rwkv7.weights.hub import Repository  # slow to import, and local drafters do without it

    repository = Repository(repo_id, HUB_TIMEOUT)
    for snapshot in repository.snapshots():
        whole = [file for file in _configs_in(snapshot / folder) if file.with_name(TENSORS_NAME).is_file()]
        with suppress(LoadError):
            return _choose(whole, name, model)
    available = repository.list_files()
    paths = [path for path in map(PurePosixPath, available) if path.name == CONFIG_NAME and path.is_relative_to(folder)]
    downloaded = {repository.download(str(path), available): path for path in paths}
    chosen = _choose(downloaded, name, model)
    repository.download(str(downloaded[chosen].with_name(TENSORS_NAME)), available)
    return chosen
