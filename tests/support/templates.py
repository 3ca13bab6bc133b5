"""Small chat templates, one for each format of tool calls. They need neither torch nor a tokenizer to render."""

from dataclasses import dataclass

DEEPSEEK = {
    name: f"<\uff5ctool▁{name.replace('_', '▁')}\uff5c>"
    for name in ("calls_begin", "call_begin", "sep", "call_end", "calls_end")
}
THINK = ("<think>\n", "\n</think>\n\n")
_GEMMA_VALUE = """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}{% for k in v %}{{ k }}:{{ value(v[k]) }}{{ ',' * (not loop.last) }}{% endfor %}}
{%- elif v is sequence %}[{% for each in v %}{{ value(each) }}{{ ',' * (not loop.last) }}{% endfor %}]
{%- elif v is boolean %}{{ v | lower }}{% else %}{{ v }}{% endif %}{% endmacro %}"""
_CHECK_ID = "{% if c.id | length != 9 %}{{ raise_exception('an id needs nine characters') }}{% endif %}"


def _each(call, before="", after=""):
    """Jinja that writes every call of the message `m`. In `call`, the call is `c` and its function is `f`."""
    loop = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    return "{% if m.tool_calls %}" + before + loop + after + "{% endif %}"


@dataclass(frozen=True)
class Family:
    """How a family writes an assistant's message."""

    calls: str  # Jinja
    reasoning: tuple[str, str] = THINK
    content: str = "{{ m.content }}"
    special: tuple[str, ...] = ()  # its tags that are special tokens
    parallel: bool = True
    content_with_calls: bool = True

    @property
    def message(self):
        opening, closing = self.reasoning
        reasoning = f"{{% if m.reasoning_content %}}{opening}{{{{ m.reasoning_content }}}}{closing}{{% endif %}}"
        return reasoning + self.content + self.calls

    @property
    def template(self):
        return (
            "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>{{ m.role }}\n"
            f"{{% if m.role == 'assistant' %}}{self.message}"
            "{% else %}{{ m.tool_call_id }}{{ m.content }}{% endif %}<|end|>{% endfor %}"
            "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
        )


_JSON = "{{ f.arguments | tojson }}"
_MISTRAL = {"reasoning": ("[THINK]", "[/THINK]"), "special": ("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]")}
FAMILIES = {
    "hermes": Family(_each("{{ '\n' }}<tool_call>\n{{ f | tojson }}\n</tool_call>")),
    "llama3": Family(
        _each(
            "{% if not loop.first %}{{ raise_exception('one call only') }}{% endif %}"
            '{"name": "{{ f.name }}", "parameters": ' + _JSON + "}"
        ),
        parallel=False,
        content_with_calls=False,
    ),
    "qwen_xml": Family(
        _each(
            "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
            "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
            "</function>\n</tool_call>\n"
        )
    ),
    "glm": Family(
        _each(
            "<tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key>"
            "<arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>"
        )
    ),
    "gemma4": Family(
        _GEMMA_VALUE + _each("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
        reasoning=("<|channel>thought\n", "\n<channel|>"),
        special=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
    "mistral_list": Family(
        _each(_CHECK_ID + "{{ dict(f, id=c.id) | tojson }}{{ ', ' * (not loop.last) }}", "[TOOL_CALLS][", "]"),
        **_MISTRAL,
    ),
    "mistral_ids": Family(_each(_CHECK_ID + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _JSON), **_MISTRAL),
    "mistral_args": Family(_each("[TOOL_CALLS]{{ f.name }}[ARGS]" + _JSON), **_MISTRAL),
    "deepseek_v3": Family(
        _each(
            "{call_begin}function{sep}%s\n```json\n%s\n```{call_end}\n".format(**DEEPSEEK) % ("{{ f.name }}", _JSON),
            DEEPSEEK["calls_begin"],
            DEEPSEEK["calls_end"],
        )
    ),
    "deepseek_v31": Family(
        _each(
            "{call_begin}%s{sep}%s{call_end}".format(**DEEPSEEK) % ("{{ f.name }}", _JSON),
            DEEPSEEK["calls_begin"],
            DEEPSEEK["calls_end"],
        )
    ),
    "kimi": Family(
        _each(
            "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
            + _JSON
            + "<|tool_call_end|>",
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
        )
    ),
    "harmony": Family(
        _each(
            "{% if m.content or not loop.first %}<|end|><|start|>assistant{% endif %}"
            "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>" + _JSON
        ),
        reasoning=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        content="{% if m.content %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
        special=("<|channel|>", "<|message|>", "<|constrain|>"),
    ),
}
