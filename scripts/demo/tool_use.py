"""Tool calls in both of RWKV's forms: a fenced JSON call, and <tool_call> tags."""

import json
from random import Random
from typing import NamedTuple

from lexicon import Lexicon
from phrases import expand
from spans import copied
from turns import Turn


class Tool(NamedTuple):
    """Each text is a template. Requests and answers call the arguments {0} and {1}; results are {n} and {word}."""

    name: str
    description: str
    arguments: list[tuple[str, str]]  # name, kind of value
    request: str
    results: list[tuple[dict[str, str], str]]  # the fields of a result, and the answer to give from it


CITY = ("city|city|location|location|place", "city")
WEATHER = Tool(
    "get_weather|get_weather|get_weather|get_current_weather|weather|get_forecast",
    "[Get|Return|Look up] the [|current ]weather [in|for] a [|given ][city|location][.|]|[Current weather|Weather][.|]",
    [CITY],
    "[What is|What's|How is|Tell me|Check|Get] the weather [|like ][in|in|for] {0}[?|?| today?| right now?]"
    "|Weather in {0}?|Is it [raining|cold|warm] in {0}?|What is the temperature in {0}?",
    [
        ({"temperature|temperature|temp|temp_c|celsius": "{n}"}, "It is {n} degrees in {0}."),
        ({"weather|condition|sky|forecast": "{word}"}, "It is {word} in {0}."),
        (
            {"temperature|temperature|temp|temp_c": "{n}", "condition|conditions|weather|sky": "{word}"},
            "It is {n} degrees and {word} in {0}.",
        ),
    ],
)
NUMBER_RESULT = [({"result|value|answer": "{n}"}, "The result is {n}.")]
TOOLS = [
    *[WEATHER] * 5,
    Tool(
        "get_time|get_current_time|clock",
        "[Get|Return] the [|current |local ]time in a city[.|]",
        [CITY],
        "What time is it in {0}?|[What is|What's|Tell me] the time in {0}?",
        [({"time": "{time}"}, "It is {time} in {0}.")],
    ),
    Tool(
        "add|add|add_numbers|sum",
        "Add two [numbers|integers][.|]",
        [("a|a|x|first", "number"), ("b|b|y|second", "number")],
        "What is {0}[ + |+| plus ]{1}?|Add {0} and {1}.",
        NUMBER_RESULT,
    ),
    Tool(
        "multiply|product",
        "Multiply two [numbers|integers][.|]",
        [("a|a|x|first", "number"), ("b|b|y|second", "number")],
        "What is {0} [*|times] {1}?|Multiply {0} [and|by] {1}.",
        NUMBER_RESULT,
    ),
    Tool(
        "search|web_search|lookup",
        "Search [the web|for information|the documents][.|]",
        [("query|query|q|text", "word")],
        "[Search for|Look up|Search the web for|Find] {0}.",
        [({"result|title|answer": "{word}"}, "I found this: {word}.")],
    ),
    Tool(
        "set_timer|start_timer",
        "[Set|Start] a timer[.|]",
        [("minutes|duration", "number")],
        "[Set|Start] a timer for {0} minutes.",
        [({"status": "{word}"}, "The timer's status is {word}.")],
    ),
    Tool(
        "get_user|find_contact|get_phone_number",
        "[Look up|Find] a [person|user|contact] by name[.|]",
        [("name|person", "name")],
        "What is the phone number of {0}?|[Look up|Find] the [user|contact] {0}.",
        [({"phone|number": "{n}"}, "The number for {0} is {n}.")],
    ),
]
SKIES = "sunny|sunny|cloudy|rainy|windy|foggy|snowy|clear|overcast|raining|stormy|rain|snow"


class Toolbox:
    """A few tools under randomly chosen names, offered and called in one form."""

    def __init__(self, lexicon: Lexicon, random: Random) -> None:
        self._lexicon, self._random = lexicon, random
        self._fenced = random.random() < 0.4
        self._separators = (",", ":") if random.random() < 0.7 else (", ", ": ")
        chosen = {tool.name: tool for tool in random.choices(TOOLS, k=random.choice([1, 1, 1, 2, 2, 3]))}
        self._tools = [
            tool._replace(
                name=self._name(tool.name), arguments=[(self._name(key), kind) for key, kind in tool.arguments]
            )
            for tool in chosen.values()
        ]

    def prompt(self) -> str:
        if self._random.random() < 0.15:
            listing = "\n".join(map(self._signature, self._tools))
        else:
            listing = "[\n" + ",\n".join(map(self._declaration, self._tools)) + "\n]"
        if self._fenced:
            return f"Tools:\n{listing}\nReturn only a JSON function call."
        advice = (
            "||\n[Call a tool|Use a tool|Call a function] [if|when] [needed|it helps|you need one][| with <tool_call>]."
        )
        return f"Tools:\n{listing}{expand(advice, self._random)}"

    def use(self) -> list[Turn]:
        """A request and its calls, then their results and the answer."""
        random = self._random
        tool = random.choice(self._tools)
        values = [self._lexicon.value(kind, random) for _, kind in tool.arguments]
        request, calls = expand(tool.request, random).format(*values), [values]
        if not self._fenced and tool.arguments[0][1] == "city" and random.random() < 0.2:
            calls.append([self._lexicon.value("city", random)])
            request = request.replace(values[0], values[0] + expand(" and | and | and in ", random) + calls[1][0])
        results, answers = zip(*(self._result(tool, call) for call in calls), strict=True)
        if self._fenced:
            reply, output = f"```json\n{self._call(tool, values)}\n```", f"Function output:\n{results[0]}"
        else:
            reply = "\n".join(f"<tool_call>\n{self._call(tool, call)}\n</tool_call>" for call in calls)
            output = "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)
        return [
            Turn(request, reply, "One of my tools can do this. I should call it."),
            Turn(output, " ".join(answers), "The tool has answered. I should report its result."),
        ]

    def _name(self, template: str) -> str:
        name = expand(template, self._random)
        return f"{name}_{self._random.choice(self._lexicon.entries).word}" if self._random.random() < 0.1 else name

    def _signature(self, tool: Tool) -> str:
        arguments = (f"{key}: {'number' if kind == 'number' else 'string'}" for key, kind in tool.arguments)
        return f"- {tool.name}({', '.join(arguments)})"

    def _declaration(self, tool: Tool) -> str:
        random = self._random
        properties: dict[str, dict[str, object]] = {}
        for key, kind in tool.arguments:
            properties[key] = {"type": expand("integer|number", random) if kind == "number" else "string"}
            if random.random() < 0.25:
                properties[key][expand("description|description|title", random)] = expand(
                    f"[The {key}|{key.capitalize()}][| name| to use]", random
                )
        if tool.request == WEATHER.request and random.random() < 0.2:
            properties["unit"] = {"type": "string", "enum": ["celsius", "fahrenheit"]}
        declaration = {"name": tool.name, "description": expand(tool.description, random), "arguments": properties}
        if random.random() < 0.15:
            declaration["description"] = ""
            if random.random() < 0.6:
                del declaration["description"]
        return json.dumps(declaration, separators=self._separators)

    def _call(self, tool: Tool, values: list[str]) -> str:
        arguments = (
            f'"{copied(key)}":' + (copied(value) if kind == "number" else f'"{copied(value)}"')
            for (key, kind), value in zip(tool.arguments, values, strict=True)
        )
        return f'{{"name":"{copied(tool.name)}","arguments":{{{",".join(arguments)}}}}}'

    def _result(self, tool: Tool, arguments: list[str]) -> tuple[str, str]:
        """What the tool returns, as JSON or as bare text, and the answer that reports it."""
        random = self._random
        fields, answer = random.choice(tool.results)
        weather = tool.request == WEATHER.request
        values = {
            "n": random.randint(0, 99 if random.random() < 0.3 else 35)
            if weather
            else int(self._lexicon.value("number", random)),
            "word": expand(SKIES, random) if weather and random.random() < 0.9 else self._lexicon.value("word", random),
            "time": f"{random.randrange(24)}:{random.randrange(60):02}",
        }
        items = [(expand(key, random), values[value.strip("{}")]) for key, value in fields.items()]
        random.shuffle(items)
        if random.random() < 0.3:
            unit = expand("| degrees|°C| C|C", random) if weather else ""
            result = expand(", | and ", random).join(f"{v}{unit if isinstance(v, int) else ''}" for _, v in items)
        else:
            echo = [(tool.arguments[0][0], arguments[0])] if random.random() < 0.2 else []
            extra = [("unit", "celsius")] if weather and random.random() < 0.15 else []
            separators = random.choice([(",", ":"), (", ", ": ")])
            result = json.dumps(dict(echo + items + extra), separators=separators, ensure_ascii=False)
        return result, answer.format(*map(copied, arguments), **{key: copied(value) for key, value in values.items()})
