"""Which tokens of a chat are learned."""

import json
import random
import re

import numpy as np
import pytest
import tokenizers
from support.text import END, TEMPLATE, chat, chat_tokenizer, write_lines

from dstrain.data.text import template as templates
from dstrain.data.text.chat import ChatFormat
from dstrain.data.text.chatml import CHATML
from dstrain.data.text.display import show_records
from dstrain.data.text.sources import TextFiles
from dstrain.errors import UserError

MARKERS = ["<s>", "<u>", "<a>", "<e>", "<t>", "<c>", "</c>", "<m>", "<think>", "</think>"]
CALLS = "{% for c in m.tool_calls or [] %}<c>{{ c.function.name }} {{ c.function.arguments | tojson }}</c>{% endfor %}"
OPEN, CLOSE = "{% generation %}", "{% endgeneration %}"


def template(reply, other="<u>{{ m.content }}<e>", prompt="<a>", before=""):
    turns = "{% for m in messages %}{% if m.role == 'assistant' %}" + reply + "{% else %}" + other + "{% endif %}"
    return before + turns + "{% endfor %}{% if add_generation_prompt %}" + prompt + "{% endif %}"


def unmarked(source):
    return source.replace(OPEN, "{% if true %}").replace(CLOSE, "{% endif %}")


PLAIN = template("<a>{{ m.content }}<e>")
MARKED = {
    "turns that check each other": template(
        f"<a>{OPEN}{{{{ m.reasoning_content }}}}<m>{{{{ m.content | trim }}}}{CALLS}<e>{CLOSE}",
        "{% if m.role == 'tool' %}{% set call = (messages[:loop.index0] | selectattr('tool_calls') | list)[-1] %}"
        "{% if m.name not in call.tool_calls | map(attribute='function.name') %}{{ raise_exception('no call') }}"
        "{% endif %}<t>{{ m.name }}={{ m.content | tojson(ensure_ascii=True) }}"
        "{% else %}<u>{{ m.content }}<e>{% endif %}",
    ),
    "numbered turns and a prompt that opens the reasoning": template(
        f"<a>turn {{{{ loop.index }}}}\n<think>{OPEN}{{{{ m.reasoning_content }}}}</think>"
        f"{{{{ m.content }}}}{CALLS}<e>{CLOSE} ",
        "<u>{{ m.role }}: {{ m.content.strip() or 'nothing' }}<e> ",
        "<a>turn {{ messages | length + 1 }}\n<think>",
    ),
    "system messages at the top and calls before the content": template(
        f"<a>{OPEN}{CALLS}{{{{ m.reasoning_content }}}}|{{{{ m.content }}}}<e>{CLOSE}",
        "{% if m.role != 'system' %}<u>{{ m.content | upper }}<e>{% endif %}",
        before="{% for m in messages if m.role == 'system' %}{{ m.content }};{% endfor %}{{ tools | tojson }}",
    ),
}


def tokenizer_with(source):
    tokenizer = chat_tokenizer(source)
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.bos_token = "<s>"
    return tokenizer


@pytest.fixture
def shown(tmp_path):
    """Each document of some records, with what is learned in brackets."""

    def show(source, *records, tokenizer=None, **params):
        files = TextFiles(files=[write_lines(tmp_path / "a.jsonl", records)], **params)
        found = show_records(files, tokenizer or tokenizer_with(source), np.inf)
        documents = [parts for record in found for parts in record.documents]
        texts = ["".join(f"[{text}]" if learned else text for text, learned in parts) for parts in documents]
        return [text.replace(END, "$") for text in texts]

    return show


def call(arguments=None, name="tide"):
    return {"type": "function", "function": {"name": name, "arguments": arguments or {"at": "é"}}}


def replying(**reply):
    return {"messages": [{"role": "user", "content": "q"}, {"role": "assistant"} | reply]}


def random_chat(draw):
    def words():
        return "".join(draw.choices(["a", "tide", " ", "\n", "<b>", "é", "12", '"', "turn"], k=draw.randint(0, 4)))

    messages = []
    for _ in range(draw.randint(1, 4)):
        messages += [{"role": "system", "content": "Be " + words()}] * (draw.random() < 0.3)
        messages.append({"role": "user", "content": words()})
        for calls in [*(draw.randint(1, 2) for _ in range(draw.randint(0, 2))), 0]:
            names = draw.choices(["tide", "a"], k=calls)
            reply = {"role": "assistant", "content": words(), "reasoning_content": words()}
            messages.append(reply | ({"tool_calls": [call({"x": words()}, name) for name in names]} if calls else {}))
            messages += [{"role": "tool", "name": name, "content": words()} for name in names]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "tide"}}]}


@pytest.mark.parametrize("name", MARKED)
def test_learned_tokens_are_those_of_transformers_mask_with_or_without_markers(name, tmp_path):
    draw, reference = random.Random(0), tokenizer_with(MARKED[name])
    records = [random_chat(draw) for _ in range(60)]
    source = TextFiles(files=[write_lines(tmp_path / "a.jsonl", records)])
    for tokenizer in (reference, tokenizer_with(unmarked(MARKED[name]))):
        for record, (_, documents) in zip(records, source.encoder(tokenizer).encode(source.records()), strict=True):
            theirs = reference.apply_chat_template(
                record["messages"], record["tools"], return_assistant_tokens_mask=True
            )
            expected = np.where(theirs["assistant_masks"], theirs["input_ids"], ~np.array(theirs["input_ids"]))
            assert [document.tolist() for document in documents] == [expected.tolist()], record


@pytest.mark.parametrize(
    ("source", "stops", "expected"),
    [
        (PLAIN, ["<e>"], ["<u>q<e><a>[a<e>]<u>r<e><a>[b<e>]"]),
        # Of two closing tokens, the one that also ends the user's turn stops the model.
        (template("<a>{{ m.content }}<m><e>\n"), ["<e>"], ["<u>q<e><a>[a<m><e>]\n<u>r<e><a>[b<m><e>]\n"]),
        # The next turn's first token ends a reply, so the last one gets it too.
        (template("<a>{{ m.content }}\n", "<u>{{ m.content }}"), ["<u>"], ["<u>q<a>[a\n<u>]r<a>[b\n<u>]"]),
        # No token does, so each reply ends a document.
        (
            template("A:{{ m.content }}|end|", "Q:{{ m.content }}|end|", "A:"),
            [],
            ["Q:q|end|A:[a$]", "Q:q|end|A:a|end|Q:r|end|A:[b$]"],
        ),
        # <m> also ends the reasoning, where the model must go on.
        (
            template(
                "<a>{{ m.reasoning_content + '<m>' if m.reasoning_content }}{{ m.content }}"
                "{{ '<e>' if loop.last else '<m>' }}"
            ),
            ["<e>"],
            ["<u>q<e><a>[a<e>]", "<u>q<e><a>a<m><u>r<e><a>[b<e>]"],
        ),
        (template(f"<a>{OPEN}{{{{ m.content }}}}{CLOSE} <e>"), ["<e>"], ["<u>q<e><a>[a <e>]<u>r<e><a>[b <e>]"]),
        (template(f"{OPEN}({{{{ m.content }}}}){CLOSE}", "{{ m.content }}", ""), [], ["q[(a)$]", "q(a)r[(b)$]"]),
        (
            template(
                "{{ reply(m) }}",
                before=f"{{% macro reply(m) %}}<a>{OPEN}{{{{ m.content }}}}<e>.{CLOSE}{{% endmacro %}}",
            ),
            ["<e>"],
            ["<u>q<e><a>[a<e>.]<u>r<e><a>[b<e>.]"],
        ),
        (PLAIN.replace("m.content", "m.content[0].text"), ["<e>"], ["<u>q<e><a>[a<e>]<u>r<e><a>[b<e>]"]),
        (template("A:{{ m.content }}<e>", prompt=""), ["<e>"], ["<u>q<e>A:[a<e>]<u>r<e>A:[b<e>]"]),
        (
            template(
                "<a>{{ m.content }}<e>",
                before="{{ raise_exception('unfinished') if messages[-1].role == 'user' and messages[1:] }}",
            ),
            ["<e>"],
            ["<u>q<e><a>[a<e>]<u>r<e><a>[b<e>]"],
        ),
    ],
)
def test_each_reply_is_learned_up_to_a_stop_token(shown, source, stops, expected):
    assert shown(source, chat("q", "a", "r", "b")) == expected
    assert ChatFormat(tokenizer_with(source)).usual_stops() == [END, *stops]


def test_a_tool_call_may_have_a_stop_token_of_its_own(shown):
    source = template("<a>{{ m.content }}" + CALLS, "{{ '<t>' if m.role == 'tool' else '<u>' }}{{ m.content }}")
    assert shown(source, replying(tool_calls=[call()])) == ['<u>q<a>[<c>tide {"at": "é"}</c><t>]']
    assert ChatFormat(tokenizer_with(source)).usual_stops() == [END, "<u>", "<t>"]


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("m.content | tojson", '{"at": "six", "n": 6}'),
        ("m.content", '{"at": "six", "n": 6}'),
        ("'' + m.content", '{"at": "six", "n": 6}'),
        ("(m.content | string)[:8]", '{"at": "'),
        ("m.content | string | length", "21"),
    ],
)
def test_a_tools_result_is_not_learned_however_it_is_printed(shown, printed, expected):
    source = template(
        "<a>{{ m.content }}" + CALLS + "<e>", "<u>{{ m.content if m.role == 'user' else " + printed + " }}<e>"
    )
    record = replying(tool_calls=[call()])
    record["messages"] += [{"role": "tool", "content": {"at": "six", "n": 6}}, {"role": "assistant", "content": "b"}]
    (text,) = shown(source, record, drop_unprinted="string" in printed)
    assert text == f'<u>q<e><a>[<c>tide {{"at": "é"}}</c><e>]<u>{expected}<e><a>[b<e>]'


def test_replies_that_follow_each_other_or_open_the_chat(shown):
    messages = [{"role": "assistant", "content": "a"}, {"role": "assistant", "tool_calls": [call()]}] * 2
    both = '<a>[a<e>]<a>[<c>tide {"at": "é"}</c><e>]'
    assert shown(template("<a>{{ m.content }}" + CALLS + "<e>"), {"messages": messages}) == [both * 2]


@pytest.mark.parametrize("printed", ["| tojson }}", "}}", "+ '' }}"])
@pytest.mark.parametrize("arguments", [{"at": "é"}, '{"at":"\\u00e9"}', json.dumps('{"at": "é"}')])
def test_arguments_are_learned_as_json_however_they_are_given_and_printed(shown, printed, arguments):
    source = template("<a>{{ m.content }}" + CALLS.replace("| tojson }}", printed) + "<e>")
    records = [
        replying(content=None, tool_calls=[call(arguments)]),
        replying(function_call=call(arguments)["function"]),
    ]
    assert shown(source, *records) == ['<u>q<e><a>[<c>tide {"at": "é"}</c><e>]'] * 2


@pytest.mark.parametrize(
    ("source", "record", "told", "without"),
    [
        (PLAIN, replying(content="I ask tide.", tool_calls=[call()]), "2's tool call", "I ask tide.<e>"),
        (PLAIN, replying(content="a", thinking="so"), "2's reasoning", "[a<e>]"),
        (PLAIN, replying(reasoning="so"), "2's reasoning", "<e>"),
        (
            PLAIN.replace("<a>{{ m.content", "<a>{{ m.content.split('</think>')[-1]"),
            chat("q", "<think>so</think>a"),
            "2's reasoning",
            "[a<e>]",
        ),
        (
            template("<a>" + CALLS.replace("or []", "[:1]") + "<e>"),
            replying(tool_calls=[call()] * 2),
            "2's tool call",
            '<c>tide {"at": "é"}</c><e>',
        ),
        (
            template("<a>" + CALLS + "<e>"),
            replying(content="a", tool_calls=[call()]),
            "2's content",
            '[<c>tide {"at": "é"}</c><e>]',
        ),
        (
            template("<a>{{ m.content }}<e>", "{{ '<u>' + m.content + '<e>' if m.role == 'user' }}"),
            chat("q", "a") | {"system": "s"},
            "1's text",
            "[a<e>]",
        ),
    ],
)
def test_what_the_template_does_not_print_is_refused_or_dropped_on_request(shown, source, record, told, without):
    with pytest.raises(UserError, match=f"a.jsonl:1: the chat template does not print message {told}"):
        shown(source, record)
    assert shown(source, record, drop_unprinted=True) == ["<u>q<e><a>" + without]


def test_reasoning_that_a_template_hides_in_earlier_turns_is_learned_too(shown):
    source = template("<a>" + OPEN + "{{ m.reasoning_content ~ '<m>' if loop.last }}{{ m.content }}<e>" + CLOSE)
    record = chat("q", "a", "r", "b")
    record["messages"][1]["reasoning_content"], record["messages"][3]["reasoning_content"] = "x", "y"
    assert shown(unmarked(source), record) == ["<u>q<e><a>[x<m>a<e>]", "<u>q<e><a>a<e><u>r<e><a>[y<m>b<e>]"]
    assert shown(source, record) == ["<u>q<e><a>[a<e>]<u>r<e><a>[y<m>b<e>]"]


def test_chatml_prints_every_part(shown):
    record = replying(content="a", thinking="so", tool_calls=[call()]) | {"tools": '[{"name": "tide"}]'}
    assert shown(CHATML, record) == [
        '<|im_start|>system\nYou can call these tools:\n{"name": "tide"}$\n'
        "<|im_start|>user\nq$\n<|im_start|>assistant\n"
        '[<think>\nso\n</think>\na\n<tool_call>{"name": "tide", "arguments": {"at": "é"}}</tool_call>$]\n'
    ]


@pytest.mark.parametrize("source", [PLAIN, template(f"<a>{OPEN}{{{{ m.content }}}}<e>{CLOSE}")])
def test_replies_and_records_that_are_switched_off_are_not_learned(shown, source):
    for switch in [
        {"weight": 0},
        {"weight": 0.0},
        {"train": False},
        {"loss": False},
        {"masked": True},
        {"label": False},
    ]:
        record = chat("q", "a", "r", "b")
        record["messages"][1] |= switch
        record["messages"][3] |= {"weight": 1, "masked": None, "tool_calls": None}
        assert shown(source, record) == ["<u>q<e><a>a<e><u>r<e><a>[b<e>]"]
    pair = {"prompt": "q", "completion": "a"}
    records = [chat("q", "a") | {"label": False}, pair | {"label": False}, pair | {"label": True}]
    records += [{"text": "ab", "weight": 0}, {"text": "ab", "label": 0}]
    assert shown(source, *records) == ["<u>q<e><a>a<e>", "qa$", "q[a$]", "ab$", "a[b$]"]


@pytest.mark.parametrize(
    ("record", "told"),
    [
        (replying(content="a", weight=0.5), "'weight': 0.5"),
        (chat("q", "a") | {"label": 0}, "'label' is 0"),
        (replying(tool_calls=[call("{at: 1")]), "'arguments' of tide is a string that is not valid JSON"),
        (replying(content=[{"type": "image"}]), "not text"),
        (chat("q", "a") | {"chat_template_kwargs": {"add_generation_prompt": True}}, "cannot set"),
    ],
)
def test_what_has_no_right_reading_is_refused(shown, record, told):
    with pytest.raises(UserError, match=f"a.jsonl:1: .*{told}"):
        shown(PLAIN, record)


def test_a_records_variables_reach_the_template(shown):
    quiet = "{{ '</think>' if enable_thinking is false }}"
    source = template(f"<a>{quiet}{{{{ m.content }}}}<e>", prompt=f"<a>{quiet}")
    records = [chat("q", "a") | {"chat_template_kwargs": given} for given in ({"enable_thinking": False}, None)]
    assert shown(source, *records) == ["<u>q<e><a></think>[a<e>]", "<u>q<e><a>[a<e>]"]


def test_one_exchange_in_other_shapes(shown):
    question, answer = chat("q", "a")["messages"]
    records = [
        {"prompt": [question], "completion": [answer], "text": None},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
        {"instruction": "q", "input": "", "output": "a"},
        replying(content=[{"type": "text", "text": "a"}]),
    ]
    assert shown(PLAIN, *records) == ["<u>q<e><a>[a<e>]"] * 4
    earlier = {"prompt": chat("q", "a", "r")["messages"], "completion": [answer]}
    assert shown(PLAIN, earlier) == ["<u>q<e><a>a<e><u>r<e><a>[a<e>]"]


def test_start_and_end_tokens_are_not_doubled(shown):
    tokenizer = tokenizer_with("{{ bos_token }}" + PLAIN)
    start = ("<s>", tokenizer.bos_token_id)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[start]
    )
    records = [{"text": "a"}, {"text": f"<s>a{END}"}, {"prompt": "<s>q", "completion": f"a{END}\n"}]
    records += [chat("<s>q", "a<e>\n"), chat("q", f"a{END}")]
    assert shown(None, *records, tokenizer=tokenizer) == ["<s>[a$]"] * 2 + ["<s>q[a$\n]"] + ["<s><u>q<e><a>[a<e>]"] * 2


def test_a_long_chat_is_rendered_a_few_times_only(shown, monkeypatch):
    sizes, render = [], templates.render_jinja_template
    monkeypatch.setattr(
        templates, "render_jinja_template", lambda chats, **k: sizes.append(len(chats[0])) or render(chats, **k)
    )
    (text,) = shown(TEMPLATE, chat(*"qa" * 200))
    assert len(re.findall(r"\[a\$\]", text)) == 200 and sum(sizes) < 3 * 400


def test_a_default_system_message_is_not_learned_before_an_opening_reply(shown):
    turns = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<e>{% endfor %}"
    source = (
        "<s>system\nBe an assistant\nfor all<e>" + turns + "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )
    record = {"messages": [{"role": "assistant", "content": "Hello"}]}
    assert shown(source, record) == ["<s>system\nBe an assistant\nfor all<e><s>assistant\n[Hello<e>]"]


@pytest.mark.parametrize("role", ["model", "bot", "ChatGPT"])
def test_a_reply_is_learned_under_other_names_of_its_role(shown, role):
    record = chat("a", "b", "c", "d")
    record["messages"][1]["role"] = role
    turns = [{"from": message["role"], "value": message["content"]} for message in record["messages"]]
    records = record, {"messages": turns}, {"conversations": turns, "text": None}
    assert shown(PLAIN, *records) == ["<u>a<e><a>[b<e>]<u>c<e><a>[d<e>]"] * 3


def replying(**reply):
    return {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": ""} | reply]}


@pytest.mark.parametrize("key", ["args", "input"])
def test_a_call_keeps_its_arguments_under_other_keys(shown, key):
    (text,) = shown(CHATML, replying(tool_calls=[{"name": "f", key: {"a": 1}}]))
    assert '[<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>$]' in text


def test_tools_that_a_table_stored_as_strings_are_escaped_once(shown):
    tool = {"name": "f", "parameters": {"type": "object"}}
    stored = json.dumps(tool | {"parameters": json.dumps(tool["parameters"])})
    assert shown(CHATML, chat("a", "b") | {"tools": [stored]}) == shown(CHATML, chat("a", "b") | {"tools": [tool]})


def test_a_reply_under_an_unknown_key_is_never_learned_as_empty(shown):
    with pytest.raises(UserError, match=r"empty reply.*'toolCalls'"):
        shown(PLAIN, replying(toolCalls=[{"name": "f"}]))
    with pytest.raises(UserError, match="not text"):
        shown(PLAIN, replying(content=[{"type": "reasoning_text", "text": "hm"}]))
    assert shown(template("<a>{{ m.content }}{{ m.plan }}<e>"), replying(plan="go")) == ["<u>q<e><a>[go<e>]"]
    assert shown(PLAIN, replying(refusal="No"), replying(name="me")) == ["<u>q<e><a>[No<e>]", "<u>q<e><a>[<e>]"]


def test_an_instruction_keeps_its_context_and_system_prompt(shown):
    record = {"instruction": "i", "context": "c", "output": "o", "system_prompt": "s"}
    assert shown(PLAIN, record) == ["<u>s<e><u>i\n\nc<e><a>[o<e>]"]


def test_what_describes_a_data_set_or_points_to_it_is_not_learned(tmp_path):
    for name in ("SOURCE.md", "CITATION.md", "README.md", "requirements.txt", "source.txt"):
        (tmp_path / name).write_text(name)
    assert [record.text for record in TextFiles(files=[str(tmp_path)]).records()] == ["source.txt"]
    (tmp_path / "source.txt").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(UserError, match="Git LFS"):
        list(TextFiles(files=[str(tmp_path)]).records())


def test_a_header_that_ends_each_question_is_not_learned_before_an_opening_reply(shown):
    source = template("{{ '<a>' * loop.first }}{{ m.content }}<e>", "<u>{{ m.content }}<a>", "", before="Think hard.")
    record = {"messages": [{"role": "assistant", "content": "Hello"}, *chat("a", "b")["messages"]]}
    assert shown(source, record) == ["Think hard.<a>[Hello<e>]<u>a<a>[b<e>]"]
