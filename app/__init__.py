"""A fast inference engine and server for RWKV-7 language models.

The names exported here, and `rwkv7.autograd.wkv7`, are the public API.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["LLM", "AsyncLLM", "Completion", "EngineError", "LoadError", "RequestError", "SamplingParams"]

_HOMES = {
    "LLM": "rwkv7.api.llm",
    "AsyncLLM": "rwkv7.api.async_llm",
    "Completion": "rwkv7.api.completion",
    "EngineError": "rwkv7.errors",
    "LoadError": "rwkv7.weights.errors",
    "RequestError": "rwkv7.errors",
    "SamplingParams": "rwkv7.sampling_params",
}

if TYPE_CHECKING:
    from rwkv7.api.async_llm import AsyncLLM
    from rwkv7.api.completion import Completion
    from rwkv7.api.llm import LLM
    from rwkv7.errors import EngineError, RequestError
    from rwkv7.sampling_params import SamplingParams
    from rwkv7.weights.errors import LoadError

    __version__: str
else:
    # Importing any subpackage runs this file, and `rwkv7 --help` should not wait for the engine.
    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
