"""Other APIs' fields: each is honoured, or refused by name unless it asks for nothing."""

import json

import pytest

from rwkv7.sampling_params import NO_LIMIT

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
VALID = {CHAT: {"messages": HI}, TEXT: {"prompt": "Hi"}, RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": HI}}
CONVERSATIONS = [CHAT, RESPONSES, MESSAGES]
SCHEMA = {"type": "object", "properties": {"mood": {"type": "string"}}}

# The fields that SillyTavern sends to its backends, with every sampler switched off.
SWITCHED_OFF = {
    **dict.fromkeys(["typical_p", "typical", "tfs", "tfs_z", "repetition_penalty", "rep_pen", "repeat_penalty"], 1),
    **dict.fromkeys(["num_beams", "length_penalty", "guidance_scale", "encoder_repetition_penalty", "n"], 1.0),
    **dict.fromkeys(["top_a", "min_p", "skew", "smoothing_factor", "dry_multiplier", "xtc_probability", "nsigma"], 0),
    **dict.fromkeys(["mirostat", "mirostat_mode", "epsilon_cutoff", "min_length", "min_tokens", "rep_pen_range"], 0.0),
    **dict.fromkeys(["grammar", "grammar_string", "negative_prompt", "custom_token_bans", "stop"], ""),
    **dict.fromkeys(["stopping_strings", "banned_strings", "logit_bias", "tools", "bad_words"], ()),
    **dict.fromkeys(["ban_eos_token", "ignore_eos", "early_stopping", "dynamic_temperature", "echo"], False),
    **dict.fromkeys(["add_bos_token", "do_sample", "temperature_last", "skip_special_tokens", "cache_prompt"], True),
    "seed": -1,
    "sampler_seed": -1,
    "json_schema": {},
    "guided_json": {},
    "response_format": {},
    "mirostat_tau": 5,
    "dry_base": 1.75,
    "xtc_threshold": 0.1,
    "dynatemp_low": 0,
    "dynatemp_high": 2,
    "repeat_last_n": 64,
    "truncation_length": 8192,
    "samplers": ["top_p", "temperature"],
    "thinking_budget": -1,
}


@pytest.fixture
def sent(scripted):
    """What the engine is asked for: its prompt, and the sampling."""

    def sent(route, fields):
        engine, http = scripted
        engine.script, first = ">a</think>b", len(engine.generating)
        response = http.post(route, json=VALID[route] | fields)
        assert response.status_code == 200, response.text
        request = engine.generating[first]
        return list(request.prompt), request.sampling

    return sent


@pytest.mark.parametrize("route", VALID)
def test_neutral_values_change_nothing(sent, route):
    assert sent(route, SWITCHED_OFF) == sent(route, {})


@pytest.mark.parametrize("route", VALID)
@pytest.mark.parametrize(
    ("foreign", "own"),
    [
        ({"max_new_tokens": 7.0, "n_predict": 7, "num_predict": 7}, {"max_tokens": 7}),
        ({"max_length": 7, "min_length": 2}, {"max_tokens": 7, "min_tokens": 2}),
        ({"max_tokens": 3, "max_output_tokens": 7}, {"max_tokens": 7}),
        ({"n_predict": 3, "max_tokens": 7}, {"max_tokens": 7}),
        ({"max_completion_tokens": -1}, {"max_tokens": NO_LIMIT}),
        ({"num_predict": -2}, {"max_tokens": NO_LIMIT}),
        ({"stop": ["x"], "stopping_strings": ["x", "y"], "stop_sequence": "z"}, {"stop": ["x", "y", "z"]}),
        ({"stop_sequences": ["x", 9.0, ""]}, {"stop": "x", "stop_token_ids": [9]}),
        ({"logit_bias": [[7, 2], [8, False]], "custom_token_bans": "9"}, {"logit_bias": {7: 2, 8: -100, 9: -100}}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"rep_pen": 1.2, "rep_pen_range": 0, "random_seed": 4.0}, {"repetition_penalty": 1.2, "seed": 4}),
        ({"options": {"num_predict": 7, "top_k": 2, "num_ctx": 9}, "top_k": 3}, {"max_tokens": 7, "top_k": 3}),
        ({"sampler": {"type": "Nucleus", "top_p": 0.2}, "bias": {"7": 1}}, {"top_p": 0.2, "logit_bias": {7: 1}}),
        ({"add_bos_token": False, "ban_eos_token": True}, {"add_special_tokens": False, "ignore_eos": True}),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_other_names_for_sampling(sent, route, foreign, own):
    assert sent(route, foreign) == sent(route, own) != sent(route, {})


@pytest.mark.parametrize("route", CONVERSATIONS)
@pytest.mark.parametrize(
    ("foreign", "own"),
    [
        ({"think": True}, {"reasoning_effort": "medium"}),
        ({"think": "high"}, {"reasoning_effort": "high"}),
        ({"think_type": "enShort"}, {"reasoning_effort": "low"}),
        ({"enable_think": True, "reasoning": {"effort": "high"}}, {"reasoning_effort": "high"}),
        ({"chat_template_kwargs": {"enable_thinking": True}}, {"reasoning_effort": "medium"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 2.0}}, {"thinking_budget": 2}),
        ({"reasoning": {"max_tokens": 2}}, {"thinking_budget": 2}),
        ({"thinking_token_budget": 2}, {"thinking_budget": 2}),
        ({"instructions": "Be brief."}, {"system": "Be brief."}),
        ({"system_prompt": [{"type": "text", "text": "Be brief."}]}, {"system": "Be brief."}),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_other_names_for_thinking_and_system_text(sent, route, foreign, own):
    assert sent(route, foreign) == sent(route, own) != sent(route, {})


@pytest.mark.parametrize(
    ("foreign", "response_format"),
    [
        ({"format": "json"}, {"type": "json_object"}),
        ({"structured_outputs": {"json_object": True}}, {"type": "json_object"}),
        ({"guided_json_object": True}, {"type": "json_object"}),
        ({"nvext": {"guided_json": SCHEMA}}, {"type": "json_schema", "schema": SCHEMA}),
        ({"response_schema": SCHEMA}, {"type": "json_schema", "schema": SCHEMA}),
        ({"format": SCHEMA}, {"type": "json_schema", "json_schema": {"schema": SCHEMA}}),
        (
            {"response_format": {"type": "json_object"}, "json_schema": SCHEMA},
            {"type": "json_schema", "schema": SCHEMA},
        ),
        ({"output_format": {"type": "json_schema", "schema": SCHEMA}}, {"type": "json_object", "schema": SCHEMA}),
        ({"response_format": {"type": "text"}, "regex": "a+"}, {"type": "regex", "regex": "a+"}),
        ({"grammar": 'root ::= "a"', "grammar_string": 'root ::= "a"'}, {"type": "grammar", "grammar": 'root ::= "a"'}),
    ],
)
def test_other_names_for_constraints(sent, foreign, response_format):
    assert sent(CHAT, foreign) == sent(CHAT, {"response_format": response_format}) != sent(CHAT, {})


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        *((route, {"typical_p": 0.9}, "typical_p") for route in VALID),
        (TEXT, {"mirostat": 2, "mirostat_tau": 5}, "mirostat"),
        (TEXT, {"dry_multiplier": 0.8}, "dry_multiplier"),
        (TEXT, {"bad_words": ["a"]}, "bad_words"),
        (TEXT, {"banned_tokens": ["word"]}, "banned_tokens"),
        (TEXT, {"prompt_logprobs": 0}, "prompt_logprobs"),
        (TEXT, {"best_of": 3, "n": 2}, "best_of"),
        (TEXT, {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        (TEXT, {"temperature": 0.7, "top_p": 0.9, "temperature_last": True}, "temperature_last"),
        (TEXT, {"temperature": 0.7, "min_p": 0.1, "samplers": ["min_p", "temperature"]}, "samplers"),
        (TEXT, {"min_temp": 0.5, "max_temp": 1.5}, "max_temp"),
        (TEXT, {"options": {"tfs_z": 0.5}}, "options.tfs_z"),
        (TEXT, {"options": {"temperature": -3}}, "options.temperature"),
        (TEXT, {"sampler": {"type": "Mirostat"}}, "sampler.type"),
        (TEXT, {"n_predict": 1.5}, "n_predict"),
        (TEXT, {"system_prompt": "Be brief."}, "system_prompt"),
        (TEXT, {"think": True}, "think"),
        (TEXT, {"ban_eos_token": "no"}, "ban_eos_token"),
        (RESPONSES, {"prompt": {"id": "pmpt_1"}}, "prompt"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"names": {"user": "Bob"}}, "names.user"),
        (CHAT, {"bnf_schema": "start ::= 'a';"}, "bnf_schema"),
        (CHAT, {"guided_regex": "("}, "guided_regex"),
        (CHAT, {"guided_decoding": {"choice": ["a"]}}, "guided_decoding"),
        (CHAT, {"guided_json": "{"}, "guided_json"),
        (CHAT, {"structured_outputs": "a"}, "structured_outputs"),
        (CHAT, {"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag"),
        (CHAT, {"guided_choice": ["a"], "guided_regex": "b"}, "guided_regex"),
        (CHAT, {"think": "some"}, "think"),
        (CHAT, {"messages": [HI[0] | {"raw": True}]}, "messages[0].raw"),
        (RESPONSES, {"n": 2}, "n"),
        (RESPONSES, {"reasoning": {"effort": "some"}}, "reasoning.effort"),
        (MESSAGES, {"logprobs": True}, "logprobs"),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "some"}}, "output_config.effort"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(scripted, route, fields, name):
    engine, http = scripted
    response = http.post(route, content=json.dumps(VALID[route] | fields))
    assert response.status_code == 400 and not engine.requests, response.text
    error = response.json()["error"]
    assert error["param"] == name and name in error["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2, "best_of": 2},
        {"temperature": 0.7, "top_p": 0.9, "sampler_priority": ["temperature", "top_p"]},
        {"messages": [*HI, {"role": "assistant", "content": "Oh"}], "continue_final_message": True},
    ],
)
def test_a_field_that_asks_for_what_happens_anyway_is_accepted(sent, fields):
    assert sent(CHAT, fields)
