"""Fields that change the answer in some API, and that a route refuses unless it declares them.

Ignoring one would give a wrong answer without a word. Settings that act only through another field, as `mirostat_tau`
does through `mirostat`, are not listed: clients send them whether or not the sampler is on.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rwkv7.errors import RequestError

RequestFields = Mapping[str, Any]  # under this server's names where it has them; the types are not yet checked


class Unsupported(NamedTuple):
    neutral: tuple[object, ...] = ()  # the values that ask for nothing, besides null and empty ones
    matters: Callable[[Any, RequestFields], bool] = lambda value, request: True


def check_neutral(name: str, value: object, request: RequestFields, sent_as: str) -> None:
    """Refuse a value that would change the answer to this request."""
    neutral, matters = UNSUPPORTED[name]
    if value not in neutral and matters(value, request):
        advice = f", or set it to {json.dumps(neutral[0])}" if neutral and sent_as.endswith(name) else ""
        raise RequestError(f"{sent_as} is not supported on this route: leave it out{advice}", sent_as)


def _penalises(_: object, request: RequestFields) -> bool:
    neutral = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    return any(request.get(name, value) != value for name, value in neutral.items())


def _order_matters(_: object, request: RequestFields) -> bool:
    """Whether the temperature changes which tokens are cut off. Chat has a `top_p` by default."""
    top_p = request.get("top_p", 1 if "prompt" in request else None)
    cuts_off = top_p != 1 or request.get("min_p", 0) != 0
    return cuts_off and request.get("temperature", 1) not in (0, 1)


def _puts_temperature_late(order: object, request: RequestFields) -> bool:
    """Whether `order` changes the answer by a late temperature. In KoboldCpp's numbers that is 5, and top-p is 2."""
    if not isinstance(order, list):
        return _order_matters(order, request)
    relevant = [sampler for sampler in order if sampler in ("temperature", 5, "top_p", "min_p", 2)]
    return bool(relevant) and relevant[0] not in ("temperature", 5) and _order_matters(order, request)


def _varies_temperature(highest: object, request: RequestFields) -> bool:
    lowest = (request.get(name) for name in ("min_temp", "dynatemp_low", "dynatemp_min"))
    switched_off = request.get("dynamic_temperature") is False or request.get("dynatemp_mode") == 0
    return highest not in lowest and not switched_off


def _starts_a_new_turn(_: object, request: RequestFields) -> bool:
    """Whether the reply is a new turn. A final assistant message is always continued, and any other answered."""
    match request.get("messages"):
        case [*_, {"role": "assistant"}]:
            return False
    return True


def _each(
    names: str, *neutral: object, matters: Callable[[Any, RequestFields], bool] | None = None
) -> dict[str, Unsupported]:
    return dict.fromkeys(names.split(), Unsupported(neutral, matters) if matters else Unsupported(neutral))


UNSUPPORTED: dict[str, Unsupported] = {
    # What only some routes of this server take.
    **_each("system suffix tools previous_response_id"),
    **_each("n", 1),
    **_each("echo logprobs enable_thinking", False),
    **_each("top_logprobs", 0),
    **_each("tool_choice", "none", "auto"),
    **_each("reasoning_effort", "none", "minimal"),
    **_each("thinking_budget", 0, -1),
    # OpenAI and Anthropic
    **_each("audio functions web_search_options moderation conversation container mcp_servers compaction thread"),
    **_each("prompt", matters=lambda value, request: isinstance(value, dict)),  # a stored template
    **_each("function_call", "none", "auto"),
    **_each("modalities", ["text"]),
    **_each("background", False),
    **_each("verbosity", "medium"),
    **_each("best_of", 1, matters=lambda value, request: value != request.get("n")),
    # Samplers
    **_each("typical_p typical typ_p tfs tfs_z", 1, 0),
    **_each("top_a epsilon_cutoff eta_cutoff smoothing_factor skew xtc_probability penalty_alpha noise", 0),
    **_each("mirostat mirostat_mode dry_multiplier no_repeat_ngram_size dynatemp_range dynatemp_mode", 0),
    **_each("top_n_sigma nsigma adaptive_target", 0, -1),
    **_each("min_keep", 0, 1),
    **_each("num_beams length_penalty encoder_repetition_penalty guidance_scale cfg_scale", 1),
    **_each("dynamic_temperature dynatemp use_beam_search token_healing global_penalty watermarking", False),
    **_each("max_temp dynatemp_high dynatemp_max", 1, 0, matters=_varies_temperature),
    **_each("temperature_last", False, matters=_order_matters),
    **_each("samplers sampler_priority", matters=_puts_temperature_late),
    **_each("sampler_order", [6, 0, 1, 3, 4, 2, 5], matters=_puts_temperature_late),  # KoboldCpp's default
    **_each("sampler.type sampler_override.type", "Nucleus"),
    **_each(
        "repeat_last_n rep_pen_range penalty_range repetition_range repetition_penalty_range", -1, 0, matters=_penalises
    ),
    **_each("repetition_decay", 0, matters=_penalises),
    **_each("negative_prompt logits_processors custom_logit_processor repetition_detection"),
    # Constraints
    **_each("allowed_token_ids allowed_tokens bad_words bad_words_ids banned_strings bnf_schema grammar_triggers"),
    **_each("structural_tag guided_whitespace_pattern guided_decoding"),
    **_each("structured_outputs structured_outputs.structural_tag structured_outputs.whitespace_pattern"),
    **_each("grammar_lazy structured_outputs.disable_additional_properties", False),
    # How a reply ends, and what comes with it
    **_each("include_stop_str_in_output no_stop_trim auto_max_new_tokens return_tokens_as_token_ids", False),
    **_each("trim_stop", True),
    **_each("n_probs", 0, matters=lambda value, request: not request.get("logprobs")),
    **_each("n_indent t_max_predict_ms max_time", 0, -1),
    **_each("stop_regex prompt_logprobs logprob_token_ids"),
    # What the model reads
    **_each("chat_template template instruction_template instruction_template_str character user_bio memory"),
    **_each("documents images image_data prompt_embeds input_ids contents response_prefix session_params"),
    **_each("lora lora_path lora_request"),
    **_each("truncate_prompt_tokens", -1),
    **_each("raw presystem", False),
    **_each("dialogue_idx", 0),
    **_each("user_name names.user names.User", "User"),
    **_each("assistant_name names.assistant names.Assistant", "Assistant"),
    **_each("system_name names.system names.System", "System"),
    **_each("add_generation_prompt", True, matters=_starts_a_new_turn),
    **_each("continue_final_message continue_", False, matters=_starts_a_new_turn),
}
