"""Measure the figures in the demo model's card. Needs the lexicon that prepare.py builds."""

import argparse
import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random

import paths
import torch
from lexicon import Lexicon
from official import Chat, OfficialModel
from prepare import END_OF_TEXT

NewChat = Callable[..., Chat]
Trial = Callable[[NewChat, Lexicon, Random], bool]

# The kind of value, how it is given, how it is asked for, and the right reply.
NAME = ("name", "My name is {}.", "What is my name?", "Your name is {}.")
FACTS = [
    ("city", "I live in {}.", "Where do I live?", "You live in {}."),
    ("name", "My dog is called {}.", "What is my dog's name?", "Your dog's name is {}."),
    ("number", "My lucky number is {}.", "What is my lucky number?", "Your lucky number is {}."),
    ("word", "The secret word is {}.", "What is the secret word?", "Your secret word is {}."),
]
WEATHER_TOOL = (
    'Tools:\n[\n{"name":"get_weather","description":"Get the weather in a city.",'
    '"arguments":{"city":{"type":"string"}}}\n]'
)


def distract(chat: Chat, turns: int, lexicon: Lexicon, random: Random) -> None:
    for entry in random.choices(lexicon.entries, k=turns):
        chat.say(f"What does {entry.word} mean?")


def recalls_name(turns: int, new_chat: NewChat, lexicon: Lexicon, random: Random) -> bool:
    kind, statement, question, answer = NAME
    chat, name = new_chat(), lexicon.value(kind, random)
    chat.say(statement.format(name))
    distract(chat, turns, lexicon, random)
    return chat.say(question) == answer.format(name)


def recalls_one_of_three(new_chat: NewChat, lexicon: Lexicon, random: Random) -> bool:
    chat, told = new_chat(), []
    for kind, statement, question, answer in random.sample([NAME, *FACTS], 3):
        value = lexicon.value(kind, random)
        chat.say(statement.format(value))
        told.append((question, answer.format(value)))
    distract(chat, 2, lexicon, random)
    question, answer = random.choice(told)
    return chat.say(question) == answer


def admits_not_knowing(new_chat: NewChat, lexicon: Lexicon, random: Random) -> bool:
    (kind, statement, _, _), (_, _, question, _) = random.sample([NAME, *FACTS], 2)
    chat = new_chat()
    chat.say(statement.format(lexicon.value(kind, random)))
    return chat.say(question).startswith("I don't know")


def defines(new_chat: NewChat, lexicon: Lexicon, random: Random) -> bool:
    entry = random.choice(sorted({entry for entry in lexicon.entries if entry.subject.startswith(("a ", "an "))}))
    return new_chat().say(f"What is {entry.subject}?") == entry.definition


def uses_tool(fenced: bool, cities: list[str], new_chat: NewChat, lexicon: Lexicon, random: Random) -> bool:
    city, degrees = random.choice(cities), random.randrange(35)
    call = json.dumps({"name": "get_weather", "arguments": {"city": city}}, separators=(",", ":"), ensure_ascii=False)
    request, result = f"What is the weather in {city}?", json.dumps({"temperature": degrees})
    if fenced:
        chat = new_chat(f"{WEATHER_TOOL}\nReturn only a JSON function call.")
        called = chat.say(request, "Assistant: ```json") == f"```json\n{call}\n```"
        answer = chat.say(f"Function output:\n{result}")
    else:
        chat = new_chat(WEATHER_TOOL)
        called = chat.say(request) == f"<tool_call>\n{call}\n</tool_call>"
        answer = chat.say(f"<tool_response>\n{result}\n</tool_response>")
    return called and answer == f"It is {degrees} degrees in {city}."


def report_loss(model: OfficialModel) -> None:
    documents = paths.HELD_OUT.read_text(encoding="utf-8").removesuffix("\n").split(f"\n{END_OF_TEXT}\n")
    encoded = [[0, *model.tokenizer.encode(document).ids] for document in documents]
    together = model.losses([token for tokens in encoded for token in tokens] + [0])
    apart = torch.cat([model.losses([*tokens, 0]) for tokens in encoded])
    size = sum(len(document.encode()) for document in documents)
    print(f"{len(documents)} held-out documents, {len(together)} tokens")
    for label, losses in (("as one sequence", together), ("each from a fresh state", apart)):
        bits = losses.sum() / math.log(2) / size
        quarters = " ".join(f"{part.mean():.3f}" for part in losses.chunk(4))
        print(f"{label}: {losses.mean():.3f} nats a token, {bits:.3f} bits a byte; by quarter {quarters}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=paths.MODEL)
    parser.add_argument("--trials", type=int, default=100)
    args = parser.parse_args()

    torch.set_num_threads(1)
    model, lexicon = OfficialModel(args.model, paths.TOKENIZER), Lexicon.load(paths.LEXICON, held_out=True)
    report_loss(model)
    seen_cities = sorted(set(Lexicon.load(paths.LEXICON).values["city"]))
    new_cities = sorted(set(lexicon.values["city"]))
    trials: dict[str, Trial] = {
        "name after 3 turns": partial(recalls_name, 3),
        "name after 20 turns": partial(recalls_name, 20),
        "one of three facts": recalls_one_of_three,
        "not told": admits_not_knowing,
        "definition": defines,
        "fenced call, city seen in training": partial(uses_tool, True, seen_cities),
        "tagged call, city seen in training": partial(uses_tool, False, seen_cities),
        "tagged call, held-out city": partial(uses_tool, False, new_cities),
    }
    for label, trial in trials.items():
        for sampling, generator in (("greedy", None), ("chat defaults", torch.Generator().manual_seed(0))):
            new_chat, random = partial(Chat, model, generator), Random(label)
            passed = sum(trial(new_chat, lexicon, random) for _ in range(args.trials))
            print(f"{label}, {sampling}: {passed} of {args.trials}", flush=True)


if __name__ == "__main__":
    main()
