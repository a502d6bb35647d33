"""The template `chatml`, which prints every part of a chat. Its turns end in the tokenizer's own end token."""

CHATML = r"""
{%- if tools -%}
    {{- '<|im_start|>system\nYou can call these tools:' -}}
    {%- for tool in tools -%}{{- '\n' + tool | tojson -}}{%- endfor -%}
    {{- eos_token + '\n' -}}
{%- endif -%}
{%- for message in messages -%}
    {{- '<|im_start|>' + message.role + '\n' -}}
    {%- if message.reasoning_content -%}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n' -}}
    {%- endif -%}
    {{- message.content -}}
    {%- for call in message.tool_calls or [] -%}
        {%- set function = call.function or call -%}
        {{- '\n' if message.content or not loop.first else '' -}}
        {{- '<tool_call>' + {'name': function.name, 'arguments': function.arguments} | tojson + '</tool_call>' -}}
    {%- endfor -%}
    {{- eos_token + '\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}
""".strip()
