import gzip
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
from support.text import END, TEMPLATE, chat, chat_tokenizer, mixed_records, write_lines
from transformers import PreTrainedTokenizerFast

from dstrain.data.text import packing, records
from dstrain.data.text.sources import TextFiles
from dstrain.errors import UserError

TOKENIZER = chat_tokenizer()


def rows(file, length=200, tokenizer=TOKENIZER, **params):
    return TextFiles(files=[str(file)], **params).rows(tokenizer, length, packing=False)


def documents(*args, **params):
    text = rows(*args, **params)
    return [text.documents(row)[0] for row in range(len(text))]


def shown(file, tokenizer=TOKENIZER, **params):
    """Each document, with what is not learned in brackets."""

    def show(stored):
        runs = np.split(stored, np.flatnonzero(np.diff(stored < 0)) + 1)
        return "".join(f"[{tokenizer.decode(~run)}]" if run[0] < 0 else tokenizer.decode(run) for run in runs)

    return [show(stored).replace(END, "$") for stored in documents(file, tokenizer=tokenizer, **params)]


def test_each_kind_of_record(tmp_path):
    lines = [
        {"text": "Ahé"},
        {"text": " "},
        {"prompt": "1+1=", "completion": "2"},
        chat("hi", " hi ", "so?", "no", "x"),
    ]
    file = write_lines(tmp_path / "a.jsonl", lines)
    assert shown(file) == ["Ahé$", "[1+1=]2$", "[u:hi$\na:]hi$[\nu:so?$\na:]no$"]
    assert shown(write_lines(tmp_path / "b.jsonl", [{"body": "xy"}]), field="body", add_eos=False) == ["xy"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
            "{% generation %}<{{ m.content }}>{{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}",
            "[q]<a>$[r]<b>$",
        ),
        (  # only the last reply gets a thought, so an earlier part of the chat is no prefix of the whole
            "{% for m in messages %}{{ m.role[0] }}:{% if loop.last and m.role != 'user' %}<think>{% endif %}"
            "{{ m.content }} {{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}",
            "[u:q $a:]a $[u:r $a:]<think>b $",
        ),
        ("{{ strftime_now('%Y') }}" + TEMPLATE, "[2025u:q$\na:]a$[\nu:r$\na:]b$"),
    ],
)
def test_replies_are_found_in_other_templates(tmp_path, template, expected):
    file = write_lines(tmp_path / "a.jsonl", [chat("q", "a", "r", "b")])
    assert shown(file, chat_tokenizer(template)) == [expected]


def test_files_as_people_save_them(tmp_path):
    (tmp_path / "A.TXT").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n \r\n\r\nthree")
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b'\xef\xbb\xbf{"text": "four"}\r\n\r\n'))
    (tmp_path / "._A.TXT").write_bytes(b"\0\5")
    assert shown(tmp_path) == ["one\ntwo\n \n\nthree$", "four$"]
    assert shown(tmp_path, document="paragraph") == ["one\ntwo$", "three$", "four$"]
    assert shown(tmp_path / "[A-Z].TXT", document="line") == ["one$", "two$", "three$"]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_list_gives_the_records_of_its_lines(tmp_path, indent):
    records = [{"text": "one"}, {"prompt": "two", "completion": "three"}, chat("four", "five")]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "a.json").write_text("\n" + json.dumps(records, indent=indent), encoding="utf-8-sig")
    assert shown(tmp_path / "a.json") == shown(tmp_path / "a.jsonl") != []
    for text, told in [('[\n{"text": "a"},\n{"text" "b"}]', "b.json:3: not valid"), ('[{"text": "a"}, 1]', "record 2")]:
        (tmp_path / "b.json").write_text(text)
        with pytest.raises(UserError, match=told):
            shown(tmp_path / "b.json")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a"', "not valid JSON"),
        (b"[1]", "one JSON object"),
        (b'{"body": "a"}', "but has body"),
        (b'{"text": null}', "should be a string"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "other half"),
        (b'{"messages": [{"role": "user"}]}', "message 1 needs"),
        (b'{"messages": [{"role": "asistant", "content": "a"}]}', "Did you mean 'assistant'"),
        (json.dumps(chat("alone")).encode(), "nothing to learn"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line)
    with pytest.raises(UserError, match=f"a.jsonl:3: .*{cause}"):
        rows(tmp_path / "a.jsonl", cache_dir=tmp_path / "cache")
    assert not any(path.is_dir() for path in (tmp_path / "cache").iterdir())


def test_a_long_text_gets_the_tokens_that_it_would_get_whole(tmp_path, monkeypatch):
    text = "\n".join(record["text"] for record in mixed_records(60) if "text" in record)
    rules = tokenizers.Tokenizer(tokenizers.models.BPE())
    rules.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    rules.normalizer = tokenizers.normalizers.Prepend("▁")
    rules.train_from_iterator(
        [text], tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    )
    rules.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=rules, eos_token="</s>")
    monkeypatch.setattr(records, "BLOCK_CHARACTERS", 50)
    (tmp_path / "a.txt").write_text(text)
    pieces = documents(tmp_path / "a.txt", 16, tokenizer)
    assert [0, *np.concatenate([piece[1:] for piece in pieces])] == [*tokenizer(text).input_ids, 1]
    halves = [documents(tmp_path / "a.txt", 16, tokenizer, part=part) for part in [(0, 0.7), (0.7, 1)]]
    targets = [np.concatenate([piece[1:] for piece in some]) for some in (halves[0] + halves[1], pieces)]
    assert all(halves) and np.array_equal(*targets)


def test_long_chats_are_cut_or_left_out(tmp_path):
    file = write_lines(tmp_path / "a.jsonl", [chat("q", "abcdefgh"), chat("abcdefgh", "a")])
    assert shown(file, length=9) == ["[u:q$\na:]abc"]
    assert Counter(truncated=1, dropped=1).items() <= rows(file, 9).notes.items()
    with pytest.raises(UserError, match="no reply within 3 tokens"):
        rows(file, 3)


@pytest.mark.parametrize("seed", range(3))
def test_packing_keeps_every_piece_and_wastes_little(seed, monkeypatch):
    monkeypatch.setattr(packing, "WINDOW", 700)
    draw = random.Random(seed)
    pieces = [packing.Piece(n, min(256, 1 + int(draw.lognormvariate(3.5, 1)))) for n in range(2000)]
    packed = list(packing.pack(pieces, 256))
    filled = [sum(piece.size for piece in row) for row in packed]
    assert sorted(piece for row in packed for piece in row) == pieces
    assert max(filled) <= 256 and np.mean(filled) > 0.98 * 256


def test_text_is_tokenised_once_until_it_or_the_cache_changes(tmp_path, monkeypatch):
    reads, read = [], TextFiles.records
    monkeypatch.setattr(TextFiles, "records", lambda self: reads.append(1) or read(self))
    file, cache = write_lines(tmp_path / "a.jsonl", mixed_records(50)), tmp_path / "cache"

    def fingerprint(length=200):
        return rows(file, length, cache_dir=cache).fingerprint()

    with ThreadPoolExecutor() as ranks:
        first, *others = ranks.map(fingerprint, [200, 200, 30])
    assert len(reads) == 1 and first == others[0] != others[1]
    next(cache.glob("*/tokens")).write_bytes(b"cut")
    assert fingerprint() == first and len(reads) == 2
    write_lines(tmp_path / "a.jsonl", mixed_records(50)[::-1])
    assert fingerprint() != first


@pytest.mark.parametrize("name", ["train.parquet", "train.CSV", "train.tsv.gz", "train.jsonl.zst", "deep/data.arrow"])
def test_other_formats_are_refused_by_name(tmp_path, name):
    (tmp_path / "deep").mkdir()
    for file in ("README.md", "other.txt", name):
        (tmp_path / file).write_text("text,label\nwren,1\n")
    for given in (tmp_path, tmp_path / name, tmp_path / "*"):
        with pytest.raises(UserError, match=f"{name} is a .* file, which is not read"):
            rows(given)


def test_what_describes_the_data_is_not_learned(tmp_path):
    for name in ("README.md", "LICENSE.txt", "dataset_info.json"):
        (tmp_path / name).write_text("about")
    with pytest.raises(UserError, match="holds no data"):
        rows(tmp_path)
    write_lines(tmp_path / "a.jsonl", [{"text": "one"}])
    assert shown(tmp_path) == shown(tmp_path / "*") == ["one$"] and shown(tmp_path / "README.md") == ["about$"]
    (tmp_path / "a.jsonl").rename(tmp_path / "a.txt")
    with pytest.raises(UserError, match=r"a\.txt holds JSON records"):
        rows(tmp_path)
    (tmp_path / "a.txt").unlink()
    (tmp_path / "guide.md").write_text("page")
    assert shown(tmp_path / "*.md") == ["about$", "page$"]
