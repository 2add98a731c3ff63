"""The two ways a request can fail: through its own fault, or through the engine's.

Each kind of error has a `code`, which clients and logs see.
"""


class RequestError(ValueError):
    """A request is invalid. `param` names the field at fault, where there is one."""

    code: str | None = None

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class EngineError(RuntimeError):
    """A valid request could not be finished."""

    code = "engine_error"


class PromptTooLong(RequestError):
    """A prompt, with its history, has more tokens than the model or the operator allows."""

    code = "context_length_exceeded"

    @classmethod
    def of(cls, tokens: int | None, limit: int) -> "PromptTooLong":
        """Word it as Anthropic and as OpenAI do: clients look for their phrases, and then shorten the history."""
        length = f"{tokens} tokens > {limit} maximum" if tokens else f"more than {limit} tokens"
        return cls(
            f"prompt is too long: {length}. This model's maximum context length is {limit} tokens, with any history."
        )


class StateMissing(EngineError):
    """The state that a request resumes from has left the cache. It has to be sent again with its whole history."""
