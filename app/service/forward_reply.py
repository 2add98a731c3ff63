"""The reply to a request for the model's own output."""

from collections import deque

from rwkv7.chat.reply import Reply
from rwkv7.engine.messages import ReadoutTensors, Update


class ReadoutReply(Reply):
    """Collects `chunks`. Take them as they come: from a GPU they are in pinned memory, which is scarce."""

    def __init__(self, prompt_tokens: int) -> None:
        super().__init__(0, prompt_tokens)
        self.chunks: deque[ReadoutTensors] = deque()

    def add(self, update: Update) -> bool:
        if update.tensors:
            self.chunks.append(update.tensors)
        return super().add(update)
