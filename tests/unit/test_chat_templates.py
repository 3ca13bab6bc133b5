"""Chat templates: what is sent to them, what the gateway learns from them, and the tokens that end their turns."""

import json
import re

import pytest

from minedraft.checkpoints.vocabulary import read_eos_ids
from minedraft.engine.inputs.chat import configure_chat, describe_template, render_chat
from minedraft.errors import InvalidRequestError, StartupError
from minedraft.gateway.formats.events import ToolCall
from minedraft.gateway.prepared_chat import PreparedChat
from minedraft_client import ServerInfo
from support import models
from support.fuzz_text import message, parse
from support.templates import FAMILIES

USER = {"role": "user", "content": "Question"}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}}]
CALLS = [
    {"id": f"call_{text}_0123456789", "type": "function", "function": {"name": "f", "arguments": f'{{"a": "{text}"}}'}}
    for text in ("first", "second")
]
RESULTS = [{"role": "tool", "tool_call_id": call["id"], "content": f"result{n}"} for n, call in enumerate(CALLS)]
HISTORY = [USER, {"role": "assistant", "content": None, "tool_calls": CALLS}, *RESULTS]


def tokenizer_with(template, special=()):
    tokenizer = models.byte_tokenizer()
    tokenizer.chat_template = template
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def prepare(tokenizer, messages, sampling=None, tools=TOOLS, **options):
    """The gateway's request, and the prompt that the server makes of it."""
    server = ServerInfo(**describe_template(tokenizer, options))
    chat = PreparedChat(server, messages, sampling or {}, tools=tools, template_options=options)
    return chat, render_chat(tokenizer, chat.messages, chat.parameters["chat_template_kwargs"])


@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_format_is_chosen_from_its_template_and_its_calls_can_be_sent_back(name):
    family = FAMILIES[name]
    tokenizer = tokenizer_with(family.template, family.special)
    chat, prompt = prepare(tokenizer, [USER], {"skip_special_tokens": True})
    said = message(calls=[("f", {"a": "12"})], reasoning="Hm.")
    text = render_chat(tokenizer, [USER, said], {"tools": TOOLS, "add_generation_prompt": False})
    ids = tokenizer.encode(text.removeprefix(prompt).removesuffix("<|end|>"))
    text = tokenizer.decode(ids, skip_special_tokens=chat.parameters["skip_special_tokens"])
    for cut in range(len(text)):
        assert parse(chat.parser(), text, [cut]) == ("Hm.", "", [("f", '{"a": "12"}')])

    (call,) = (event for event in chat.parser().feed(text, "stop") if isinstance(event, ToolCall))
    assert re.fullmatch("[A-Za-z0-9]{9}" if name in ("mistral_list", "mistral_ids") else r"call_\w+", call.id)
    assert all(part in prepare(tokenizer, HISTORY)[1] for part in ("first", "second", "result0", "result1"))
    without_tools = prepare(tokenizer, [USER], tools=[])[0].parameters
    assert without_tools.get("skip_special_tokens", True) == (not family.special)


@pytest.mark.parametrize(
    ("name", "pattern"), [("mistral_ids", r"\[CALL_ID\](\w{9})\["), ("kimi", r"(functions\.f:\d)<")]
)
def test_ids_are_rewritten_alike_in_calls_and_results(name, pattern):
    prompt = render_chat(tokenizer_with(FAMILIES[name].template), HISTORY, {})
    first, second = re.findall(pattern, prompt)
    assert first != second and f"{first}result0" in prompt and f"{second}result1" in prompt


def test_parallel_calls_are_split_for_a_template_that_takes_one_at_a_time():
    prompt = render_chat(tokenizer_with(FAMILIES["llama3"].template), [*HISTORY[:2], *reversed(RESULTS)], {})
    assert re.findall(r'"first"|"second"|result\d', prompt) == ['"first"', "result0", '"second"', "result1"]


INLINED = "\n".join(
    f'<tool_call>\n{{"name": "f", "arguments": {{"a": "{a}"}}}}\n</tool_call>' for a in ("first", "second")
)
RESPONSES = "\n".join(f"<tool_response>\nresult{index}\n</tool_response>" for index in range(2))
ALTERNATE = "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('alternate') }}{% endif %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ (tools or [''])[0] }}" + each_message("{{ m.content }}|"), f"Question|{INLINED}|result0|result1|"),
        (each_message(ALTERNATE + "{{ m.content }}|"), f"Question|{INLINED}|{RESPONSES}|"),
        (
            each_message(
                "{{ m.content or '' }}{% for c in m.tool_calls %}{{ '' + c.function.arguments }}{% endfor %}|"
            ),
            'Question|{"a": "first"}{"a": "second"}|result0|result1|',
        ),
    ],
    ids=["takes tools but writes no calls", "knows no tools", "takes arguments as text"],
)
def test_earlier_calls_reach_the_model_under_any_template(template, expected):
    assert render_chat(tokenizer_with(template), HISTORY, {}) == expected


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.thinking }}{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p[p.type] }}{% endfor %}{% endif %}",
    ],
    ids=["field", "part"],
)
def test_earlier_reasoning_is_given_in_the_form_that_the_template_reads(body):
    messages = [USER, {"role": "assistant", "content": "B", "reasoning_content": "A"}]
    assert render_chat(tokenizer_with(each_message(body)), messages, {}) == "QuestionAB"


def test_a_tool_gets_the_fields_that_the_template_needs():
    template = "{% for t in tools or [] %}{{ t.function.name + ':' + t.function.description }}{% endfor %}"
    assert render_chat(tokenizer_with(template), [USER], {"tools": TOOLS}) == "f:"


@pytest.mark.parametrize("name", ["hermes", "deepseek_v3", "deepseek_v31", "glm"])
def test_a_template_without_tools_gets_them_in_the_system_message_with_an_example_that_parses(name):
    chat, prompt = prepare(tokenizer_with(FAMILIES[name].template.replace("if tools", "if false")), [USER])
    assert json.dumps(TOOLS[0]["function"]) in prompt
    assert len(parse(chat.parser(), prompt)[2]) == 1 and ("<tool_call>" in prompt) == ("deepseek" not in name)


@pytest.mark.parametrize(
    ("messages", "sampling", "options", "reasons"),
    [
        ([USER], {}, {}, True),
        ([USER], {}, {"add_generation_prompt": False}, False),
        (HISTORY, {}, {}, False),
        ([USER], {"guided_regex": ".*"}, {}, False),
        ([USER], {"guided_regex": ".*</think>.*"}, {}, True),
        ([USER, {"role": "assistant", "content": "So"}], {}, {"continue_final_message": True}, False),
        ([USER, {"role": "assistant", "content": "<think>So"}], {}, {"continue_final_message": True}, True),
    ],
)
def test_the_output_starts_as_reasoning_only_if_the_prompt_has_opened_it(messages, sampling, options, reasons):
    opens = "{% if add_generation_prompt and messages[-1].role == 'user' %}<think>\n{% endif %}"
    chat, _ = prepare(tokenizer_with(FAMILIES["hermes"].template + opens), messages, sampling, **options)
    assert parse(chat.parser(), "hm</think>yes")[:2] == (("hm", "yes") if reasons else ("", "hm</think>yes"))


def test_a_given_template_takes_default_arguments_documents_and_a_message_to_continue():
    tokenizer = models.byte_tokenizer()
    configure_chat(tokenizer, "{{ documents[0].text if documents }}" + models.TEMPLATE, {"speaker": "Ann"})
    assert render_chat(tokenizer, [USER], {}).endswith("<|start|>Ann\n")
    assert describe_template(tokenizer, {"speaker": "Bo"})["generation_prompt"] == "<|end|><|start|>Bo\n"
    options = {"documents": [{"text": "Fact"}], "continue_final_message": True}
    assert render_chat(tokenizer, [USER], options) == "Fact<|start|>user\nQuestion"
    for bad in ({"documents": ["Fact"]}, {"continue_final_message": True, "add_generation_prompt": True}):
        with pytest.raises(InvalidRequestError, match=f"^{next(iter(bad))}"):
            render_chat(tokenizer, [USER], bad)
    for template, defaults in [("{% for", {}), ("templat.jinja", {}), (None, {"tokenize": True})]:
        with pytest.raises(StartupError, match="chat template"):
            configure_chat(tokenizer, template, defaults)


@pytest.mark.parametrize("calls", ["f", [5], [{"function": {}}]])
def test_a_malformed_earlier_call_is_refused_by_name(calls):
    with pytest.raises(InvalidRequestError, match=r"^messages\[1\].tool_calls"):
        render_chat(models.byte_tokenizer(), [USER, {"role": "assistant", "tool_calls": calls}], {})


@pytest.mark.parametrize(
    ("template", "vocab_size", "expected"),
    [
        (None, 300, {0, 2}),
        (each_message("{{ m.content }} <|turn|>\n"), 300, {0, 2, 3}),
        (each_message("<|start|>{{ m.content }}{{ '<|call|>' if m.tool_calls }}"), 300, {0, 2, 260}),
        (each_message("{{ m.content }}<|call|>"), 260, {0, 2}),
    ],
)
def test_the_tokenizers_eos_and_the_templates_end_of_turn_end_an_output(tmp_path, template, vocab_size, expected):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0}')
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 1, "vocab_size": vocab_size}))
    assert read_eos_ids(tmp_path, tokenizer_with(template, ["<|call|>"])) == expected


def test_text_that_came_with_calls_does_not_end_the_turn_before_the_model_answers_their_results():
    turn = "{{ m.reasoning }}{{ m.tool_calls | tojson if m.tool_calls }}{{ m.content if m.role != 'assistant' }}"
    late_text = "{% for m in messages if m.role == 'assistant' and m.content %}{{ m.content }}<|end|>{% endfor %}"
    messages = [USER, {**HISTORY[1], "content": "Let me look."}, *RESULTS]
    prompt = render_chat(tokenizer_with(each_message(turn) + late_text), messages, {})
    assert prompt.startswith("QuestionLet me look.[") and prompt.endswith("result0result1")
