"""The settings in a `config.json` that would make the same tensors a different network.

Sizes and token ids are never taken from this file: converters leave wrong ones in it.
"""

import json
from pathlib import Path

from rwkv7.weights.errors import LoadError
from rwkv7.weights.sidecar_files import read_json

STANDARD_SETTINGS = {
    "attn": None,
    "norm_first": True,
    "norm_bias": True,
    "norm_eps": 1e-5,
    "layer_norm_epsilon": 1e-5,
    "hidden_act": "sqrelu",
}


def check_config(path: Path) -> None:
    if not path.is_file():
        return
    config = read_json(path)
    changed = [key for key, standard in STANDARD_SETTINGS.items() if config.get(key, standard) != standard]
    value_dim = config.get("value_dim")
    value_dims = value_dim if isinstance(value_dim, list) else [value_dim]
    if "hidden_size" in config and any(dim not in (None, config["hidden_size"]) for dim in value_dims):
        changed.append("value_dim")
    if changed:
        setting = f"{changed[0]} to {json.dumps(config[changed[0]])[:80]}"
        raise LoadError(
            f"{path} sets {setting}, which is a variant of RWKV-7 that is not supported; use a standard one."
        )
