"""What a chat request asks for besides its messages and sampling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rwkv7.chat.messages import as_list
from rwkv7.chat.tools import Tool
from rwkv7.errors import RequestError

# What each effort adds to the user's text. None is no thinking.
_EFFORTS = {"none": None, "minimal": None, "low": " (think a bit)", "medium": ""}
_EFFORTS |= dict.fromkeys(["high", "xhigh", "max"], " (think a lot)")


class ThinkingPlan(NamedTuple):
    suffix: str  # added to the user's last text
    budget: int | None  # in tokens


class ToolChoice(NamedTuple):
    tools: Sequence[Tool]  # those that this reply may call
    required: bool = False
    parallel: bool = False


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    """Thinking, tools and format of a reply, under OpenAI's names and as unchecked JSON. The methods check them."""

    reasoning_effort: object = None
    thinking_budget: object = None
    tools: object = None  # None keeps a session's tools
    tool_choice: object = None
    parallel_tool_calls: bool = True
    response_format: object = None
    logprobs: int | None = None  # how many alternatives to report for each token

    def thinking(self) -> ThinkingPlan | None:
        """The thought that is asked for, if any."""
        effort, budget = self.reasoning_effort, self.thinking_budget
        if budget is not None and (not isinstance(budget, int) or isinstance(budget, bool) or budget < 0):
            raise RequestError("thinking_budget must be a whole number, 0 or more", "thinking_budget")
        if effort is None:
            effort = "medium" if budget else "none"
        if not isinstance(effort, str) or effort not in _EFFORTS:
            raise RequestError(f"reasoning_effort must be one of {', '.join(_EFFORTS)}", "reasoning_effort")
        suffix = _EFFORTS[effort]
        return None if suffix is None or budget == 0 else ThinkingPlan(suffix, budget)

    def choice_among(self, tools: Sequence[Tool]) -> ToolChoice:
        """Which of `tools` the reply may call, and whether it must."""
        choice: ToolChoice
        match self.tool_choice:
            case "none":
                return ToolChoice(())
            case None | "auto" | "required":
                choice = ToolChoice(tools, self.tool_choice == "required", self.parallel_tool_calls)
            case {"type": "function"} as named:
                return ToolChoice(_named([named], tools), required=True)
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": allowed}}:
                allowed = _named(as_list(allowed, "tool_choice"), tools)
                choice = ToolChoice(allowed, mode == "required", self.parallel_tool_calls)
            case _:
                raise RequestError(
                    "tool_choice must be none, auto, required, a function or allowed_tools", "tool_choice"
                )
        if choice.required and not choice.tools:
            raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
        return choice


def _named(references: Sequence[object], tools: Sequence[Tool]) -> list[Tool]:
    by_name = {tool.name: tool for tool in tools}
    chosen = {}
    for reference in references:
        match reference:
            case {"function": {"name": str(name)}} if name in by_name:
                chosen[name] = by_name[name]
            case _:
                raise RequestError(f"tool_choice names no function among the tools: {reference!r:.100}", "tool_choice")
    return list(chosen.values())
