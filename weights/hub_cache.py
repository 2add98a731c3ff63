"""The RWKV-7 models in the Hugging Face cache: finding them, and removing one. Nothing here asks the hub."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from huggingface_hub import CachedFileInfo, CachedRevisionInfo, HFCacheInfo, scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from rwkv7.weights.checkpoint import open_checkpoint
from rwkv7.weights.errors import LoadError, some
from rwkv7.weights.folder import CHECKPOINT_SUFFIXES, INDEX_SUFFIX, STANDARD_NAMES, choose_checkpoint, shard_names
from rwkv7.weights.grouped_format import GroupLayout
from rwkv7.weights.releases import G1_REPOSITORY, SIZES, newest_release
from rwkv7.weights.shape import ModelShape
from rwkv7.weights.source import TAGGED_NAME


@dataclass
class CachedModel:
    repo_id: str
    path: str  # of its checkpoint in the repository
    shape: ModelShape
    layouts: dict[str, GroupLayout]  # of the matrices that are stored quantised
    files: set[CachedFileInfo]  # the checkpoint and its shards, in every revision

    @property
    def name(self) -> str:
        """The value of `--model` that loads it."""
        path = PurePosixPath(self.repo_id, self.path)
        return str(path.parent if path.name in STANDARD_NAMES else path)

    @property
    def size(self) -> int:
        return sum({file.blob_path: file.size_on_disk for file in self.files}.values())

    def answers_to(self, name: str) -> bool:
        """Return whether `name` is its size, its repository, a folder of it, its file, or owner/repo:TAG."""
        if name.upper() in SIZES:
            return self.repo_id == G1_REPOSITORY and newest_release([self.path], name) is not None
        tagged = TAGGED_NAME.fullmatch(name)
        if tagged and tagged["place"] == self.repo_id:
            with suppress(LoadError):
                return bool(choose_checkpoint([self.path], self.repo_id, tagged["tag"]))
        return f"{self.repo_id}/{self.path}/".startswith(f"{name.rstrip('/')}/") and "/" in name.strip("/")


class HubCache:
    """The cached models: the files that open as a whole RWKV-7 checkpoint, whatever their names."""

    def __init__(self) -> None:
        self._info: HFCacheInfo | None = None
        with suppress(CacheNotFound):
            self._info = scan_cache_dir()

    def models(self, name: str | None = None) -> list[CachedModel]:
        """Return the models by name. With `name`, only repositories that it could be in are opened."""
        found: dict[tuple[str, str], CachedModel] = {}
        for repo in self._info.repos if self._info else ():
            is_wanted = name is None or name.startswith(repo.repo_id) or repo.repo_id == G1_REPOSITORY
            if repo.repo_type == "model" and is_wanted:
                for revision in repo.revisions:
                    for model in _models_in(repo.repo_id, revision):
                        found.setdefault((model.repo_id, model.path), model).files |= model.files
        return sorted(found.values(), key=lambda model: model.name)

    def find(self, name: str) -> CachedModel:
        """Return the one model that `name` stands for."""
        matches = [model for model in self.models(name) if model.answers_to(name)]
        matches = [model for model in matches if model.name == name] or matches
        if not matches:
            raise LoadError(f"No RWKV-7 model in the cache is named {name!r}; `rwkv7 models list` shows the names.")
        if len(matches) > 1:
            choices = some([f"{model.repo_id}/{model.path}" for model in matches], limit=12)
            raise LoadError(f"{name} stands for several models ({choices}); name each one that you mean.")
        return matches[0]

    def remove(self, models: Sequence[CachedModel]) -> int:
        """Delete the models' weights, and return the bytes freed. What another cached file shares with them stays."""
        assert self._info
        gc.collect()  # unmaps the files that were opened, which Windows would not delete otherwise
        deletion = self._info.delete_files(*{file for model in models for file in model.files})
        deletion.execute()
        return deletion.expected_freed_size


def _models_in(repo_id: str, revision: CachedRevisionInfo) -> Iterator[CachedModel]:
    files = {file.file_path: file for file in revision.files}
    indexes = [path for path in files if path.name.endswith(INDEX_SUFFIX)]
    others = [path for path in files if path.name in STANDARD_NAMES or path.suffix.lower() in CHECKPOINT_SUFFIXES]
    seen = set()
    for path in [*indexes, *others]:
        if path in seen:
            continue
        with suppress(LoadError, KeyError):  # another kind of model, or an unfinished download
            parts = {path, *map(path.with_name, shard_names(path))}
            seen |= parts
            checkpoint = open_checkpoint(path)
            relative = path.relative_to(revision.snapshot_path).as_posix()
            yield CachedModel(repo_id, relative, checkpoint.shape, checkpoint.layouts, {files[part] for part in parts})
