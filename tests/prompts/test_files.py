import json

import pyarrow
import pytest
from pyarrow import parquet

from deburr.errors import InputError
from deburr.prompts.files import read_prompts

A, B = "Why, oh why?", 'Say "café"; twice'
QUOTED = '"Say ""café""; twice"'


def read(tmp_path, name, content, column=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [text for _, text in read_prompts(tmp_path / name, column)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", f"{A}\n{B}\n"),
        ("p.txt", f"\ufeff{A}  \r\n\r\n \r\n{B}"),
        ("p.txt", f"{A}\r{B}\r"),
        ("p.txt", f"Prompt\n{A}\n{B}"),
        ("p.txt", f'id,prompt\n1,"{A}"\n2,{QUOTED}\n'),
        ("p.txt", f"{json.dumps({'prompt': A})}\n{json.dumps({'prompt': B})}"),
        ("p.csv", f'prompt\n"{A}"\n{QUOTED}\n'),
        ("p.csv", f"prompt\n{A}\n{QUOTED}\n"),
        ("P.CSV", f'\ufeffID, Prompt \r\n1,"{A}"\r\n,\r\n\r\n2,{QUOTED}\r\n'),
        ("p.csv", f"sep=;\nid;text\n1;{A}\nid;text\n2;{QUOTED}\n"),
        ("p.csv", f"My prompts\n\nid|question\n1|{A}\n2|{B}\n"),
        ("p.tsv", f"prompt\tnote\n{A}\tx\n{B}\ty\n"),
        ("p.json", json.dumps([A, B])),
        ("p.json", json.dumps({"prompts": [{"id": 1, "Prompt": A}, {"id": 2, "Prompt": B}]}, indent=2)),
        ("p.jsonl", f"\ufeff{json.dumps({'text': A})}\r\n\r\n{json.dumps({'text': None})}\n{json.dumps({'text': B})}"),
        ("p.jsonl", "\n".join(json.dumps({"messages": [{"role": "user", "content": p}]}) for p in (A, B))),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == [A, B]


def test_parquet(tmp_path):
    parquet.write_table(pyarrow.table({"id": [1, 2], "ask": [A, B]}), tmp_path / "p.parquet")
    assert [text for _, text in read_prompts(tmp_path / "p.parquet", "Ask")] == [A, B]


@pytest.mark.parametrize(
    "first", ["Text my brother, please", "Question: why?", "[laughs] Go on", "{name} is a placeholder", "Text me"]
)
def test_a_first_line_that_only_resembles_a_header_or_json(tmp_path, first):
    assert read(tmp_path, "p.txt", f"{first}\n{A}") == [first, A]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "a,b\n1,2\n", "ambiguous.*'a', 'b'"),
        ("p.csv", "prompt,text\n1,2\n", "ambiguous"),
        ("p.csv", "errand\nGo\n", "whether 'errand' is a header"),
        ("p.csv", "id,prompt\n1,Why, oh why\n", "line 2: more cells"),
        ("p.csv", 'id,prompt\n1,"Why\n2,How\n', "broken quoting"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": \n', "not valid JSON.*line 3"),
        ("p.jsonl", '{"prompt": "a"}\n{"other": "b"}\n', "line 2 has no column 'prompt'"),
        ("p.json", '[{"prompt": {"a": 1}}]', "must be text"),
        ("p.txt", "ok\ncafé".encode("cp1252"), "line 2.*UTF-8"),
        ("p.txt", "hello".encode("utf-16"), "UTF-8"),
        ("p.txt", "x" * 4_000_001, "too long"),
        ("p.parquet", "not parquet", "Parquet"),
        ("p.xlsx", "PK", "save it as"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read(tmp_path, name, content)
    assert name in str(caught.value)
