"""How a chat request becomes engine requests.

A reply is a thought, then text, then tool calls, and any of them may be missing. One request serves for as long as
the model is left alone. Another takes over where the sampling changes or text is put in the model's mouth: at a
thought's budget, and where a grammar begins. Free text thus never waits for a grammar's masks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from rwkv7.chat.grammars import arguments_schema, calls_grammar, check_schema, json_grammar
from rwkv7.chat.options import ChatOptions, Thinking, ToolChoice
from rwkv7.chat.template import AFTER_TAG, CHAT_SAMPLING, Cue, Lead, Template
from rwkv7.chat.tools import FENCED, TAGGED, CallForm, Tool
from rwkv7.engine.errors import RequestError
from rwkv7.engine.params import Sampling, SamplingParams

# JSON repeats its quotes and keys, so penalties would bend it. The model author makes calls greedily.
_JSON_SAMPLING = replace(CHAT_SAMPLING, presence_penalty=0.0, frequency_penalty=0.0)
_CALL_SAMPLING = replace(_JSON_SAMPLING, temperature=0.0)


@dataclass(frozen=True)
class Plan:
    cue: Cue
    text: Sampling  # of the answer's text, which has a grammar if it must be JSON
    stops: Sequence[str]  # the caller's stop strings that the reply matches itself
    thinking: Thinking | None = None
    thought: Sampling = CHAT_SAMPLING
    tool_names: Sequence[str] = ()  # that may be called
    calls: Mapping[CallForm, Sampling] = field(default_factory=dict)
    forced: CallForm | None = None  # the answer is a call in this form
    begun: str = ""  # the assistant's text that the reply continues

    @property
    def plain(self) -> bool:
        """Whether the reply is nothing but text."""
        return not (self.thinking or self.tool_names) and self.text.logprobs is None

    @property
    def first(self) -> Sampling:
        """The sampling of the first request."""
        return self.thought if self.thinking else self.calls[self.forced] if self.forced else self.text

    @property
    def suffix(self) -> str:
        """What the prompt adds to the user's last text. It is no part of the history."""
        return self.thinking.suffix if self.thinking else ""


def plan_reply(
    template: Template, options: ChatOptions, tools: Sequence[Tool], params: SamplingParams, begun: str = ""
) -> Plan:
    """Check `options`, and plan a new reply or the rest of one that has `begun`."""
    thinking, choice, schema = options.thinking(), options.choice_among(tools), options.schema()
    if thinking and template.new_thought is None:
        raise RequestError(f"reasoning_effort: models of the {template.name} template cannot think", "reasoning_effort")
    cue = template.cue(begun)
    if cue is not template.new_reply:
        thinking = None  # the answer is already under way
        if schema is not None or choice.required:
            name = "tool_choice" if choice.required else "response_format"
            raise RequestError(f"{name} cannot be enforced on a continued assistant message", name)
    # A fence holds one call, and is the surest way to get one.
    forced = (TAGGED if choice.parallel else FENCED) if choice.required else None
    if thinking and template.new_thought:
        cue = template.new_thought
    elif forced:
        cue = _forcing(cue, forced)

    text = free = params.over(replace(CHAT_SAMPLING, stop=cue.stops))
    calls = _call_samplings(choice, tools, params)
    if schema is not None:
        check_schema(schema, "response_format")
        grammar = json_grammar(AFTER_TAG if thinking else cue.lead, schema, choice.tools, choice.parallel)
        text = _constrained(params, _JSON_SAMPLING, grammar)
    if options.logprobs is not None:
        text, free = replace(text, logprobs=options.logprobs), replace(free, logprobs=options.logprobs)

    # The engine would also find a stop string in the lead, in a thought, and in the opening of a call.
    in_parts = bool(thinking or choice.tools) or options.logprobs is not None
    given = params.over(Sampling()).stop if params.stop else ()
    stops = [stop for stop in given if in_parts or cue.lead.could_hold(stop)]
    names = [tool.name for tool in choice.tools]
    return Plan(cue, _without(text, stops), stops, thinking, _without(free, stops), names, calls, forced, begun)


def raw_sampling(params: SamplingParams, response_format: object, logprobs: int | None) -> Sampling:
    """Raw text has no parts, so one request is all of its plan."""
    sampling = params.over(Sampling())
    if (schema := ChatOptions(response_format=response_format).schema()) is not None:
        check_schema(schema, "response_format")
        sampling = _constrained(params, Sampling(), json_grammar(Lead(), schema, (), parallel=False))
    return sampling if logprobs is None else replace(sampling, logprobs=logprobs)


def _forcing(cue: Cue, form: CallForm) -> Cue:
    if form is TAGGED and cue.lead.literal:  # tags were trained after a thought, and the fence without one
        return Cue(f"{cue.text}{cue.lead.literal}\n{form.opening}", Lead())
    return Cue(f"Assistant: {form.opening}", Lead())


def _call_samplings(choice: ToolChoice, offered: Sequence[Tool], params: SamplingParams) -> dict[CallForm, Sampling]:
    if not choice.tools:
        return {}
    names = {tool.name for tool in choice.tools}
    for index, tool in enumerate(offered):
        if tool.name in names:
            check_schema(arguments_schema(tool), f"tools[{index}]")
    grammars = {form: calls_grammar(form, choice.tools, choice.parallel) for form in (TAGGED, FENCED)}
    return {form: replace(_constrained(params, _CALL_SAMPLING, text), stop=()) for form, text in grammars.items()}


def _constrained(params: SamplingParams, defaults: Sampling, grammar: str) -> Sampling:
    return replace(params.over(defaults), grammar=grammar, ignore_eos=False, stop_token_ids=())


def _without(sampling: Sampling, stops: Sequence[str]) -> Sampling:
    if not stops:
        return sampling
    own = set(stops).difference(CHAT_SAMPLING.stop)
    return replace(sampling, stop=tuple(stop for stop in sampling.stop if stop not in own))
