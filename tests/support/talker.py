"""A client that knows which of its turns were acknowledged, for tests that kill servers."""

import contextlib
import json

import httpx

TURNS_IN_A_SESSION = 8
SAMPLING = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


def user(text):
    return {"role": "user", "content": text}


class Talker:
    """Takes one turn after another, each with a key of its own, and repeats one that was not acknowledged."""

    def __init__(self, name):
        self.name = name
        self.replies = []  # to the turns that were acknowledged
        self.committed_unheard = 0

    def session_id(self, number):
        return f"{self.name}-{number // TURNS_IN_A_SESSION}"

    def ask(self, http, number):
        body = SAMPLING | {"messages": [user(f"{self.name} {number}")], "stream": bool(number % 2)}
        headers = {"X-Session-Id": self.session_id(number), "Idempotency-Key": str(number)}
        with http.stream("POST", "/chat/completions", json=body, headers=headers) as response:
            if response.status_code == 502:
                raise httpx.ReadError("the replica hung up on the proxy")
            assert response.status_code == 200, response.read()
            if not number % 2:
                return json.loads(response.read())["choices"][0]["message"]["content"]
            text = ""
            for line in filter(None, response.iter_lines()):
                (choice,) = json.loads(line.removeprefix("data: "))["choices"]
                text += choice["delta"].get("content") or ""
                if choice["finish_reason"]:
                    return text
        raise httpx.ReadError("the stream ended early")

    def talk(self, http, turns=10**9):
        with contextlib.suppress(httpx.TransportError):
            for _ in range(turns):
                self.replies.append(self.ask(http, len(self.replies)))

    def transcripts(self, http):
        firsts = range(0, len(self.replies) + 1, TURNS_IN_A_SESSION)
        return [http.get(f"/sessions/{self.session_id(first)}").json().get("messages", []) for first in firsts]

    def check(self, http):
        """The log has every acknowledged turn once, and perhaps the whole of the one that was under way."""
        if self.replies:
            assert self.ask(http, len(self.replies) - 1) == self.replies[-1]
        logged = [message["content"] for transcript in self.transcripts(http) for message in transcript]
        questions, replies = logged[::2], logged[1::2]
        assert questions == [f"{self.name} {number}" for number in range(len(replies))]
        assert replies[: len(self.replies)] == self.replies and len(replies) <= len(self.replies) + 1
        self.committed_unheard += len(replies) - len(self.replies)
