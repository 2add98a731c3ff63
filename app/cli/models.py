"""`rwkv7 models`."""

import json
import logging
from typing import Annotated, Any

from typer import Argument, Typer

from rwkv7.cli.flags import JsonFlag, with_flags
from rwkv7.cli.terminal import notice, print_table, printable
from rwkv7.options.engine import EngineOptions
from rwkv7.weights.releases import G1_REPOSITORY, SIZES, newest_release

models = Typer(help="List, download and remove the RWKV-7 models in the Hugging Face cache.", no_args_is_help=True)

_Names = Annotated[
    list[str],
    Argument(metavar="MODEL...", help="A size such as 1.5b, owner/repo, owner/repo/file or owner/repo:Q4_K_M."),
]
_RELEASE_BYTES_PER_WEIGHT = 2  # they are published in bfloat16


@models.command("list")
@with_flags
def list_(engine: Annotated[EngineOptions, "device"], as_json: JsonFlag = False) -> None:
    """List the cached models and the published sizes, and whether each fits the memory that is free."""
    from rwkv7.model.device import choose_device
    from rwkv7.model.diagnostics import fitting_quantizations
    from rwkv7.model.memory import free_memory
    from rwkv7.weights.hub_cache import HubCache

    device = choose_device(engine.device)
    logging.getLogger("rwkv7").setLevel(logging.ERROR)  # what loading each model would say
    cached = HubCache().models()
    entries = [(model.name, True, model.size, model.shape, model.layouts) for model in cached]
    for size, shape in SIZES.items():
        if not any(model.answers_to(size) for model in cached):
            entries.append((size.lower(), False, shape.parameters * _RELEASE_BYTES_PER_WEIGHT, shape, {}))
    rows = []
    for name, is_cached, size_in_bytes, shape, layouts in entries:
        fitting = fitting_quantizations(shape, layouts, device)
        row = {"name": name, "cached": is_cached, "bytes": size_in_bytes, "parameters": shape.parameters}
        rows.append(row | {"fits": bool(fitting), "quantize": fitting[0] if fitting else None})
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        print_table([("NAME", "CACHED", "SIZE", "PARAMETERS", "FITS"), *map(_cells, rows)])
        notice(f"[{device} has {_gigabytes(free_memory(device))} free. `rwkv7 models pull NAME` downloads a model.]")


@models.command("pull")
@with_flags
def pull(names: _Names, engine: Annotated[EngineOptions, "tokenizer"]) -> None:
    """Download models, and check that they open. A size gets its newest release."""
    from rwkv7.weights.hub import Repository
    from rwkv7.weights.source import HUB_TIMEOUT, open_model

    for name in names:
        model = name
        if name.upper() in SIZES:  # --model would make do with an older release in the cache
            newest = newest_release(Repository(G1_REPOSITORY, HUB_TIMEOUT).list_files(), name)
            model = f"{G1_REPOSITORY}/{newest}" if newest else name
        source = open_model(model, engine.tokenizer, "cpu")
        notice(f"{source.name} is ready: rwkv7 chat --model {name}")


@models.command("rm")
@with_flags
def remove(names: _Names) -> None:
    """Delete the weights of cached models. If a name stands for none or for several, nothing is deleted."""
    from rwkv7.weights.hub_cache import HubCache

    cache = HubCache()
    found = [cache.find(name) for name in names]
    freed = cache.remove(found)
    removed = ", ".join(dict.fromkeys(model.name for model in found))
    notice(f"Removed {printable(removed)}, which frees {_gigabytes(freed)}.")


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    fits = "yes" if row["fits"] else "no"
    if row["quantize"]:
        fits = f"with --quantize {row['quantize']}"
    cached = "yes" if row["cached"] else "no"
    return printable(row["name"]), cached, _gigabytes(row["bytes"]), f"{row['parameters'] / 1e9:.2f}B", fits


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB"
