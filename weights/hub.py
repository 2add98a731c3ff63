"""Checkpoints from the Hugging Face hub, by way of its cache. What is cached is used without asking the hub."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TypeVar

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from rwkv7.weights.errors import LoadError, brief, some
from rwkv7.weights.folder import (
    CONFIG,
    STANDARD_NAMES,
    TOKENIZER_NAMES,
    checkpoint_file,
    choose_checkpoint,
    is_part_of_split,
    shard_names,
    split_model,
)
from rwkv7.weights.releases import G1_REPOSITORY, newest_release

log = logging.getLogger(__name__)
T = TypeVar("T")

PROBE_BYTES = 2**16  # more than the few packets that some firewalls let through before they stall a connection


def fetch_release(size: str, timeout: float) -> Path:
    """The newest cached G1 checkpoint of a size, or else the newest on the hub."""
    repository = Repository(G1_REPOSITORY, timeout)
    cached = {file.name: file for snapshot in repository.snapshots() for file in snapshot.iterdir() if file.is_file()}
    if name := newest_release(cached, size):
        return cached[name]
    names = repository.list_files()
    if name := newest_release(names, size):
        return repository.download(name, names)
    raise LoadError(f"{G1_REPOSITORY} has no G1 release of size {size}; name a checkpoint as owner/repo/file.")


def fetch(repo_id: str, name: str | None, timeout: float) -> Path:
    """Find or download a checkpoint with the files that go with it. `name` is a file, a subfolder or None."""
    repository = Repository(repo_id, timeout)
    # The one checkpoint in the cache need not be the repository's only one, unless its name says so.
    cached = repository.find_cached(name)
    if cached and (cached.name in STANDARD_NAMES or cached.as_posix().endswith(f"/{name}")):
        return cached
    try:
        names = repository.list_files()
    except LoadError:
        if cached:
            return cached
        raise
    if name is None or name not in names:
        name = _choose_in_folder(repo_id, name, names)
    return repository.find_cached(name) or repository.download(name, names)


def fetch_tagged(repo_id: str, tag: str, timeout: float) -> Path:
    """Find or download the GGUF file of one quantisation, such as Q4_K_M."""
    repository = Repository(repo_id, timeout)
    for snapshot in repository.snapshots():
        cached = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]
        with suppress(LoadError):
            return snapshot / choose_checkpoint(cached, repo_id, tag)
    names = repository.list_files()
    return repository.download(choose_checkpoint(names, repo_id, tag), names)


def _choose_in_folder(repo_id: str, folder: str | None, names: list[str]) -> str:
    if folder is None:
        return choose_checkpoint(names, repo_id)
    inside = [name.removeprefix(f"{folder}/") for name in names if name.startswith(f"{folder}/")]
    if not inside:
        top_level = {name.split("/")[0] for name in names if not name.startswith(".")}
        raise LoadError(f"{repo_id} has no file {folder!r}, nor such a folder; it holds {some(top_level)}.")
    return f"{folder}/{choose_checkpoint(inside, f'{repo_id}/{folder}')}"


class Repository:
    """One model repository. `timeout` is how many seconds the hub may take to answer."""

    def __init__(self, repo_id: str, timeout: float) -> None:
        self._id = repo_id
        self._timeout = timeout

    def snapshots(self) -> list[Path]:
        """The cached revisions, the most recently downloaded first."""
        folder = Path(constants.HF_HUB_CACHE) / f"models--{self._id.replace('/', '--')}"
        snapshots = [path for path in folder.glob("snapshots/*") if path.is_dir()]
        return sorted(snapshots, key=lambda path: path.stat().st_mtime, reverse=True)

    def find_cached(self, name: str | None) -> Path | None:
        for snapshot in self.snapshots():
            try:
                file = checkpoint_file(snapshot / (name or ""))
                if all(file.with_name(shard).is_file() for shard in shard_names(file)):
                    return file
            except LoadError:
                continue  # an unfinished download
        return None

    def list_files(self) -> list[str]:
        with self._explaining_failure():
            info = _within(self._timeout, lambda: hf.model_info(self._id, timeout=self._timeout))
        return [sibling.rfilename for sibling in info.siblings or []]

    def download(self, name: str, available: list[str]) -> Path:
        """Download a checkpoint, its shards, and the configuration and tokenizer beside it."""
        if is_part_of_split(name):
            raise split_model(f"{self._id}/{name}")
        folder = PurePosixPath(name).parent
        companions = [str(folder / companion) for companion in (CONFIG, *TOKENIZER_NAMES)]
        with self._explaining_failure():
            _within(self._timeout, lambda: self._probe(name))
            log.info("Downloading %s/%s to %s", self._id, name, constants.HF_HUB_CACHE)
            # The weights come last, so that finding them in the cache means that the rest is there too.
            for companion in companions:
                if companion in available:
                    hf.hf_hub_download(self._id, companion)
            file = Path(hf.hf_hub_download(self._id, name))
            for shard in shard_names(file):
                if shard != file.name:
                    hf.hf_hub_download(self._id, str(folder / shard))
        return file

    def _probe(self, name: str) -> None:
        """Read a file's start. Files come from other hosts than listings do, and a download retries for minutes."""
        url = hf.hf_hub_url(self._id, name)
        headers = build_hf_headers() | {"Range": f"bytes=0-{PROBE_BYTES - 1}"}
        session = hf.get_session()
        with session.stream("GET", url, headers=headers, timeout=self._timeout, follow_redirects=True) as reply:
            hf_raise_for_status(reply)
            next(reply.iter_raw(PROBE_BYTES), None)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except LoadError:
            raise
        except Exception as error:  # the hub's, its HTTP client's, its transfer library's, or the disk's
            raise LoadError(_explain(self._id, error)) from error


def _explain(repo_id: str, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{repo_id} is gated; accept its terms on the hub, then set HF_TOKEN or run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{repo_id} is neither a folder here nor on the hub; check the spelling, or set HF_TOKEN if it is private."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"The checkpoint from {repo_id} is not cached and HF_HUB_OFFLINE is set; unset it, or give a local file."
    if isinstance(error, OSError) and error.errno:
        return f"Cannot store {repo_id} in {constants.HF_HUB_CACHE} ({brief(error)}); point HF_HOME at another disk."
    cause = f"HTTP {error.response.status_code}" if isinstance(error, errors.HfHubHTTPError) else brief(error)
    return f"Cannot download {repo_id} from {constants.ENDPOINT} ({cause}); check the network, or give a local file."


def _within(seconds: float, call: Callable[[], T]) -> T:
    """Give up on `call` after a while. Socket timeouts alone miss a hanging name lookup and a trickling reply."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:  # noqa: BLE001 - raised again in the caller's thread
            outcome.set_exception(error)

    threading.Thread(target=run, name="hub-request", daemon=True).start()  # an executor would be waited for at exit
    try:
        return outcome.result(seconds)
    except TimeoutError:
        raise TimeoutError(f"no answer in {seconds:g} s") from None
