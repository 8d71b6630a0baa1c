#!/usr/bin/env python3
"""Writes what tests/text compares with: chat templates and tokenizers, with transformers' answers.

Needs transformers 5.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

Json = dict[str, Any]

FOLDER = Path(__file__).parent.parent / "tests/text/fixtures"

PIECES = ["<unk>", "<s>", "</s>", "▁", "a", "b", "<", ">", "x", "y", "▁a", "▁b"]
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
SPACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
# As Llama 2's was converted: it puts a space before the text that follows any special token.
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [{"id": n, "content": PIECES[n], "special": True} | FLAGS for n in range(3)],
    "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACE]},
    "decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
    "model": {
        "type": "BPE",
        "vocab": {piece: number for number, piece in enumerate(PIECES)},
        "merges": ["▁ a", "▁ b"],
        "byte_fallback": True,
    },
}
TEXTS = ["a b", " a", "<s>a</s>b", "a</s> b", "a<x>b <y> a"]

PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast"}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
LISTED = {
    "added_tokens_decoder": {
        **{str(n): {"content": PIECES[n], "special": True} | FLAGS for n in range(3)},
        "12": {"content": "<y>", "special": False} | FLAGS | {"lstrip": True},
        "13": {"content": "<x>", "special": True} | FLAGS,
    }
}
STRIPPING = {"2": {"content": "</s>", "special": True} | FLAGS | {"rstrip": True}}
SETTINGS = "tokenizer_config.json"
FOLDERS: dict[str, Json] = {
    "no settings": {SETTINGS: PLAIN},
    "tokens only in added_tokens_decoder": {SETTINGS: PLAIN | LISTED},
    "other flags in added_tokens_decoder": {SETTINGS: PLAIN | {"added_tokens_decoder": STRIPPING}},
    "tokens only named": {SETTINGS: PLAIN | {"pad_token": "<x>", "unk_token": "<y>"}},
    "additional tokens": {SETTINGS: PLAIN | {"additional_special_tokens": ["<y>", "<x>"]}},
    "extra tokens": {SETTINGS: PLAIN | {"extra_special_tokens": {"image_token": "<x>"}}},
    "older files": {
        SETTINGS: PLAIN | {"pad_token": "<unk>"},
        "special_tokens_map.json": {"pad_token": "<x>"},
        "added_tokens.json": {"<x>": 13, "<y>": 12},
    },
    "llama, not legacy": {SETTINGS: LLAMA | LISTED | {"legacy": False}},
    "llama, legacy": {SETTINGS: LLAMA | {"legacy": True}},
    "llama, by default": {SETTINGS: {"tokenizer_class": "LlamaTokenizerFast"}},
    "llama, with no space": {SETTINGS: LLAMA | {"add_prefix_space": False}},
    "legacy is only llama's": {SETTINGS: PLAIN | {"legacy": False}},
}

VARIABLES: Json = {
    "messages": [
        {"role": "system", "content": " Be <brief> & 'kind'. "},
        {"role": "user", "content": [{"type": "text", "text": "Zürich?"}], "reasoning": "hm"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "with": {"z": 1}}]},
    ],
    "tools": [{"name": "f", "about": "a<b & 'é' \"😀\"\n", "needs": [], "more": {}, "by": 1e-05}],
    "numbers": [1, -2, 2.0, 0.1, 1e-07, 1e16, 1.5e300, True, None],
    "text": "one, twö,  three\n",
}
KINDS = "[none, 'ab', [1], {'a': 1}, 1, 1.5, true, missing, (1, 2), range(2), [1, 2][1:]]"
TESTS = ["iterable", "sequence", "mapping", "string", "number", "integer", "boolean", "none"]
EXPRESSIONS = """
tools | tojson
tools | tojson(indent=2)
tools | tojson(indent=0)
tools | tojson(indent='\\t', sort_keys=true)
tools | tojson(ensure_ascii=true, separators=(',', ':'))
tools | tojson(true)
tools | tojson(indent=none, ensure_ascii=False)
numbers | tojson
{'b': 1, 2: none, none: (1, 2)} | tojson
'<' + messages[0] | tojson + '>'
missing | tojson
tools
tools | string
numbers
numbers[4]
numbers[4] | string
'' ~ numbers[2] ~ none ~ true
numbers[4] ~ ' ' ~ numbers[5] ~ numbers ~ tools[0]
1e-7 ~ '~' ~ 1e22~1 / 100000 ~ [1e16] ~ -1e-5 ~ missing
'a' ~ 1e-7 | string | upper ~ 2 * 1e-9 + 'b'
[numbers[4] | upper, numbers | lower, numbers[5] | trim, 1e-7 | title, [1e-7] | capitalize]
numbers[4] | safe
numbers[4] | replace(1e-7, 1e16)
text | replace(',', 1e-7, count=1)
[1, 2] | join(1e-7)
numbers | map('string') | list
numbers | map('trim') | list
{'b': 1e-7, 'a': ['x']} | pprint
'{0} {1} {x} {1[4]}'.format(1e-7, numbers, x=[1e16])
'%s %s' | format(1e-7, numbers)
'%(a)s' | format(a=[1e-7])
'%s=%5.2f %s' % ('a', 1.5, [1e-7])
'%s' % numbers ~ '%d%%' % 5 ~ '%(by)s' % tools[0]
'%s %s' % 'a'
numbers[1] % 3 ~ ' ' ~ numbers[2] % 0.75
numbers[0] % 0
['a\xa0\u200b\\u2028e\u0301\U000e0001{', missing]
[tools[0].keys(), {'a': 1e-7}.values(), {'a': 1e-7}.items()]
'name' in tools[0].keys() and tools[0].values() | length
[range(3), range(1, 9, 2), range(4)[1], range(3) | reverse | list, range(0) | length]
text | truncate(9)
text | truncate(9, true, '>', 0)
text | truncate(length=12, leeway=0)
numbers | join(' ')
messages[0].keys() | list
messages[0].items() | list
messages | map(attribute='role') | join(', ')
messages | join(', ', attribute='role')
messages | selectattr('role', 'equalto', 'user') | list | length
messages | rejectattr('tool_calls', 'undefined') | list | length
messages[0].get('name', 'nobody')
messages[2].content is defined
messages[1].thinking ~ messages[1].reasoning_content
none | trim
none | length
[(1,), (), 1e-9]
'a\\n\\nb' | indent(blank=true)
messages[2].content | default('none', true)
messages[2].content + 'a'
messages[-1].tool_calls[0]['with'] | dictsort
messages[5] is defined
missing | length
missing | trim
missing | list
missing.role
'a' in missing
'a' in none
text | length
text[-3:] ~ text[::-1]
text | title
text | capitalize
text | indent(2)
text | indent(2, first=true)
text | indent('> ', true)
text | replace(',', ';', 1)
text | trim('o\\n')
'<a href="/">&\\'' | e
text.split()
text.split(',')
text.split(',', 1)
text.split(none, 1)
text.split(',', maxsplit=1)
text.rsplit(',', 1)
text.rsplit()
text.rsplit(none, 1)
text.partition(', ')
text.rpartition(', ')
text.rpartition('!')
text.removeprefix('one').removesuffix('\\n')
text.strip().rstrip('e').lstrip('no')
text.startswith(('a', 'o'))
text.find('three')
text.find(',', 4)
text.rfind(',', 0, -9)
text.index('t')
text.index('!')
text.splitlines()
text.title()
'{} {x}'.format(1, x='a')
'%s=%d' | format('a', 1)
['a', 'b'].index('b')
7 // 2 ~ ' ' ~ 7 / 2 ~ ' ' ~ -7 % 3 ~ ' ' ~ 2 ** 3
2.5 | round
'12' | int + 'x' | int
'-' * 3
[1] + [2]
dict(b=1, a=2)
strftime_now is defined
strftime_now('%d %b %Y') | length
bos_token ~ pad_token
documents is none
raise_exception('no')
"""
TURNS = """{{ bos_token }}
{%- set state = namespace(turns=0) %}
{% if tools is iterable and tools | length > 0 %}
    {% for tool in tools %}
{{ tool | tojson }}
    {% endfor %}
{% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    [{{ message.role | upper }} after {{ loop.previtem.role }}]
    {% if message.content is sequence and message.content is not string %}
        {{- message.content | map(attribute='text') | join }}
    {% else %}
        {%+ generation %}{{ message.tool_calls }}{%endgeneration%}
    {% endif %}
{% endfor %}
{{ state.turns }}{% if add_generation_prompt %} [ASSISTANT]{% endif %}
"""
TEMPLATES = [
    TURNS,
    "{% set a = 1 %}{% generation %}{% set a = 2 %}{% endgeneration %}{{ a }}",
    "{% macro show(x) %}{{ '~' ~ x }}{% endmacro %}~{# ~ #}{% raw %}{{ 1 ~ 2 }}{% endraw %}{{ show(1e-7) }}",
    "{% for key, value in tools[0].items() %}{{ key ~ value }}{{ loop.last }}{% endfor %}",
    "{% for key, value in tools[0] | items %}{{ key }}={{ value }};{% endfor %}",
    *("{% for x in " + KINDS + " %}{{ x is " + test + " }} {% endfor %}" for test in TESTS),
    *("{{ " + expression + " }}" for expression in EXPRESSIONS.strip().splitlines()),
]


def load(files: Json) -> PreTrainedTokenizerBase:
    with tempfile.TemporaryDirectory() as folder:
        everything = {"tokenizer.json": TOKENIZER, "config.json": {"model_type": "llama"}} | files
        for name, contents in everything.items():
            (Path(folder) / name).write_text(json.dumps(contents))
        return AutoTokenizer.from_pretrained(folder)


def tokenizer_case(name: str, files: Json) -> Json:
    tokenizer = load(files)
    ids = [tokenizer.encode(text) for text in TEXTS]
    decoded = [tokenizer.decode(own, skip_special_tokens=True) for own in ids]
    return {"name": name, "files": files, "texts": TEXTS, "ids": ids, "decoded": decoded}


def template_case(tokenizer: PreTrainedTokenizerBase, template: str, variables: Json) -> Json:
    """Its text is None if the template fails."""
    others = {name: value for name, value in variables.items() if name != "messages"}
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
    try:
        text = tokenizer.apply_chat_template(variables["messages"], **options | others)
    except Exception:
        text = None
    return {"template": template, "text": text}


def write(name: str, rows: list[Json]) -> None:
    lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
    (FOLDER / name).write_text("".join(lines), encoding="utf-8")


def main() -> None:
    write("tokenizer.json", [TOKENIZER])
    write("tokenizers.jsonl", [tokenizer_case(name, files) for name, files in FOLDERS.items()])
    # Each value is JSON text, so that its keys keep their order.
    write("variables.json", [{name: json.dumps(value) for name, value in VARIABLES.items()}])
    tokenizer = load({SETTINGS: PLAIN | {"bos_token": "<s>"}})
    write("templates.jsonl", [template_case(tokenizer, own, VARIABLES) for own in TEMPLATES])


if __name__ == "__main__":
    main()
