"""How a chat request becomes engine requests.

A reply is a thought, then text, then tool calls, and any of them may be missing. One request serves for as long as
the model is left alone. A follow-up takes over where the sampling changes or text is fed to the model: at a thought's
budget, and where a grammar begins. Free text thus never waits for a grammar's masks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rwkv7.chat.grammar.replies import call_rules, calls_grammar, text_grammar
from rwkv7.chat.grammar.response_format import parse_format
from rwkv7.chat.options import ReplyOptions, ThinkingPlan, ToolChoice
from rwkv7.chat.template import AFTER_TAG, CHAT_SAMPLING, REASONING_SAMPLING, GenerationPrompt, Preamble, Template
from rwkv7.chat.tools import FENCED, TAGGED, CallForm, Tool
from rwkv7.copying import replace
from rwkv7.errors import RequestError
from rwkv7.sampling_params import Sampling, SamplingParams

_CALL_SAMPLING = replace(CHAT_SAMPLING, temperature=0.0)  # the model author makes calls greedily


@dataclass(frozen=True, kw_only=True)
class Plan:
    generation_prompt: GenerationPrompt
    prefix: str  # the assistant's text that the reply continues
    thinking: ThinkingPlan | None
    thought: Sampling
    text: Sampling  # has a grammar if there is a response format
    text_preamble: Preamble
    stops: Sequence[str]  # the caller's stop strings that the reply matches itself
    tool_names: Sequence[str]  # that may be called
    calls: Mapping[CallForm, Sampling]
    forced: CallForm | None  # the answer is a call in this form

    @property
    def plain(self) -> bool:
        """Whether the reply is nothing but text, so that it needs no parser."""
        if self.thinking or self.tool_names or self.text.logprobs is not None:
            return False
        return not (self.stops and self.text.min_tokens)

    @property
    def first(self) -> Sampling:
        """The sampling of the first request."""
        if self.thinking:
            return self.thought
        return self.calls[self.forced] if self.forced else self.text

    @property
    def suffix(self) -> str:
        """What the prompt adds to the user's last text. It is no part of the history."""
        return self.thinking.suffix if self.thinking else ""


def plan_reply(
    template: Template, options: ReplyOptions, tools: Sequence[Tool], params: SamplingParams, prefix: str = ""
) -> Plan:
    """Check `options`, and plan a new reply or the rest of one that begins with `prefix`."""
    thinking, choice = options.thinking(), options.choice_among(tools)
    text_format = parse_format(options.response_format)
    if thinking and template.new_thought is None:
        raise RequestError(f"reasoning_effort: models of the {template.name} template cannot think", "reasoning_effort")
    prompt = template.generation_prompt(prefix)
    if prompt is not template.new_reply:
        thinking = None  # the answer is already under way
        if text_format or choice.required:
            name = "tool_choice" if choice.required else "response_format"
            raise RequestError(f"{name} cannot be enforced on a continued assistant message", name)
    forced = _forced_form(choice)
    if thinking and template.new_thought:
        prompt = template.new_thought
    elif forced:
        prompt = _opening_a_call(prompt, forced)

    defaults = REASONING_SAMPLING if thinking else CHAT_SAMPLING
    defaults = replace(defaults, stop=prompt.stops, logprobs=options.logprobs)
    text = free = params.over(defaults)
    preamble = AFTER_TAG if thinking else prompt.preamble
    if text_format:
        text = _constrained(params, defaults, text_grammar(text_format, preamble.literal, bool(choice.tools)))
        preamble = replace(preamble, single_blank=not text_format.is_json)

    # The engine would also find a stop string in the preamble, in a thought, and in the opening of a call.
    in_parts = bool(thinking or choice.tools)
    given = params.over(Sampling()).stop if params.stop else ()
    stops = [stop for stop in given if in_parts or preamble.could_hold(stop)]
    return Plan(
        generation_prompt=prompt,
        prefix=prefix,
        thinking=thinking,
        thought=_without_stops(free, stops),
        text=_without_stops(text, stops),
        text_preamble=preamble,
        stops=stops,
        tool_names=[tool.name for tool in choice.tools],
        calls=_call_samplings(choice, tools, params, options.logprobs),
        forced=forced,
    )


def raw_sampling(params: SamplingParams, response_format: object, logprobs: int | None) -> Sampling:
    """The sampling of a raw completion, which is always one request."""
    defaults = Sampling(logprobs=logprobs)
    text_format = parse_format(response_format)
    return _constrained(params, defaults, text_grammar(text_format, None)) if text_format else params.over(defaults)


def _forced_form(choice: ToolChoice) -> CallForm | None:
    if not choice.required:
        return None
    return TAGGED if choice.parallel else FENCED  # a fence holds one call, and is the surest way to get one


def _opening_a_call(prompt: GenerationPrompt, form: CallForm) -> GenerationPrompt:
    if form is TAGGED and prompt.preamble.literal:  # tags were trained after a thought, and the fence without one
        return GenerationPrompt(f"{prompt.text}{prompt.preamble.literal}\n{form.opening}")
    return GenerationPrompt(f"Assistant: {form.opening}")


def _call_samplings(
    choice: ToolChoice, offered: Sequence[Tool], params: SamplingParams, logprobs: int | None
) -> dict[CallForm, Sampling]:
    if not choice.tools:
        return {}
    rules, fallback = call_rules(offered, {tool.name for tool in choice.tools})
    return {
        form: replace(
            _constrained(params, _CALL_SAMPLING, calls_grammar(form, rules, choice.parallel)),
            fallback_grammar=fallback and calls_grammar(form, fallback, choice.parallel),
            stop=(),
            min_tokens=0,
            logprobs=logprobs,
        )
        for form in (TAGGED, FENCED)
    }


def _constrained(params: SamplingParams, defaults: Sampling, grammar: str) -> Sampling:
    """Sampling in which the grammar decides the end. JSON repeats its quotes and keys, so penalties would bend it."""
    defaults = replace(defaults, presence_penalty=0.0, frequency_penalty=0.0, stop=())
    return replace(params.over(defaults), grammar=grammar, ignore_eos=False, stop_token_ids=())


def _without_stops(sampling: Sampling, stops: Sequence[str]) -> Sampling:
    if not stops:
        return sampling
    removed = set(stops).difference(CHAT_SAMPLING.stop)
    return replace(sampling, stop=tuple(stop for stop in sampling.stop if stop not in removed))
