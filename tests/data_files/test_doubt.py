"""Nothing is dropped or reordered unless the file says so beyond doubt."""

import json

import numpy as np
import pandas as pd
import pytest

import circuitmatch as cm
from circuitmatch.data import objects, tables
from circuitmatch.experiment.longer import read_longer
from tests.data_files.helpers import offered, read, saved

SPECIAL = "0 1 <bos> <sep>"


@pytest.mark.parametrize(
    ("name", "text", "vocab", "wanted"),
    [
        ("x.csv", "x1,x2,x3,y1\n0,1,1,0", "0 1", {"all": ["0 1 1 0"], "x1..x3": ["0 1 1"]}),
        ("x.csv", "a1,a2,b1,b2\n0,0,1,1", "0 1", {"all": ["0 0 1 1"], "b1..b2": ["1 1"]}),
        ("x.csv", "b3,b2,b1,b0\n1,1,0,0", "0 1", {"all": ["1 1 0 0"], "b0..b3": ["0 0 1 1"]}),
        ("x.csv", "start,t1,t2,end\n1,0,0,1", "0 1", {"all": ["1 0 0 1"], "t1..t2": ["0 0"]}),
        ("x.csv", "start,t1,t2,end\n<bos>,0,0,<eos>", "0 1 <bos>", {"start..t2": ["<bos> 0 0"]}),
        ("x.csv", "t1,t10,t2\n0,0,1", "0 1", {"all": ["0 0 1"], "t1..t10": ["0 1 0"]}),
        ("x.csv", "x,y,z\n0,1,0", "0 1", {"all": ["0 1 0"], "x,z": ["0 0"]}),
        ("x.csv", "left,right,xor\n0,1,1", "0 1", {"left..right": ["0 1"]}),
        ("x.csv", "seq,t1,t2\n1,5,5\n2,6,6\n3,7,7", "0..9", {"t1..t2": ["5 5", "6 6", "7 7"]}),
        ("x.csv", "seq,seq\n0 1,1 1", "0 1", {"seq": ["0 1"], "2": ["1 1"]}),
        ("x.csv", "my bits,more\n01,11", "0 1", {"my bits": ["0 1"]}),
        (
            "x.tsv",
            "<bos> 0 1 1 <sep>\t1",
            SPECIAL,
            {"1": ["<bos> 0 1 1 <sep>"], "all": ["<bos> 0 1 1 <sep> 1"]},
        ),
        (
            "x.csv",
            "0,1,2,3\n8,2,3,6",
            "0..9",
            {"all": ["0 1 2 3", "8 2 3 6"], "header": ["8 2 3 6"]},
        ),
        ("x.csv", "My data\n0,1,2\n8,2,3", "0..9", {"header": ["8 2 3"]}),
        ("x.csv", "0\n0 1\n1 1", "0 1", {"all": ["0", "0 1", "1 1"], "header": ["0 1", "1 1"]}),
        ("x.csv", "0,1\n1,0 1\n0,1 1", "0 1", {"header:1": ["0 1", "1 1"]}),
        ("x.csv", "1,5,9\n2,8,2\n3,4,4", "0..9", {"2..3": ["5 9", "8 2", "4 4"]}),
        ("x.csv", "a,b,c\nb,a,c", "a b", {"1..2": ["a b", "b a"]}),
        ("x.csv", "a , b\nb , a", 'a b ","', {"line": ["a , b", "b , a"]}),
        ("x.csv", "bits\n011\n100", None, {"header": ["0 1 1", "1 0 0"]}),
        ("x.txt", "0110 1\n0001 0", None, {"1": ["0 1 1 0", "0 0 0 1"]}),
        ("x.txt", "0,1,1\n1,0,0", None, {"all": ["0 1 1", "1 0 0"]}),
        ("x.csv", "0110 1\n01 0", "0 1", {"1": ["0 1 1 0", "0 1"]}),
        ("x.json", '{"text": ["0 1", "1"], "test": ["0 0"]}', "0 1", {"text": ["0 1", "1"]}),
        ("x.txt", "0110 1\n 0\n01 0", "0 1", {"all": ["0 1 1 0 1", "0", "0 1 0"]}),
        ("x.txt", "0 1 -> 1\n1 1 -> 0", "0 1", {"1": ["0 1", "1 1"]}),
        ("x.txt", "a b b 1\nb a 0", "a b", {"1": ["a b b", "b a"]}),
        ("x.txt", "0 1 1\n1 0", "a b", {"all=ids": ["a b b", "b a"]}),
        ("x.csv", "1,1\n1,0\n2,1", "<bos> 0 1", {"all=ids": ["0 0", "0 <bos>", "1 0"]}),
        (
            "x.jsonl",
            '{"seq": [1, 1]}',
            "<bos> 0 1",
            {"seq=tokens": ["1 1"], "seq=ids": ["0 0"]},
        ),
        (
            "x.json",
            '{"train": ["0 1", "1 1"], "test": ["0 0"]}',
            "0 1",
            {"train": ["0 1", "1 1"], "test": ["0 0"]},
        ),
        (
            "x.json",
            '{"train": [{"text": "0 1"}], "test": [{"text": "0 0"}]}',
            "0 1",
            {"train": ["0 1"], "test": ["0 0"]},
        ),
        (
            "x.json",
            '{"train": {"text": ["01"]}, "test": {"p": ["00"], "q": ["11"]}}',
            "0 1",
            {"train": ["0 1"], "test:q": ["1 1"]},
        ),
        (
            "x.json",
            '{"train": [[0, 1]], "test": [[0, 0]]}',
            "0 1",
            {"train": ["0 1"], "test": ["0 0"]},
        ),
        (
            "x.json",
            '{"0": {"0": 1, "1": 1}, "1": {"0": 0, "1": 0}}',
            "0 1",
            {"by-column": ["1 0", "1 0"], "by-row": ["1 1", "0 0"]},
        ),
    ],
)
def test_doubt_is_refused_with_flags_that_settle_it(name, text, vocab, wanted, tmp_path):
    path = saved(tmp_path, name, text)
    with pytest.raises(cm.CircuitMatchError, match="several readings") as refusal:
        read(path, vocab)
    readings = offered(path, refusal.value, vocab)
    assert {flag: readings.get(flag) for flag in wanted} == wanted


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("x.csv", "1,-1,1,-1", "line 1: negative numbers.*padding is only at an end"),
        ("x.csv", "-1,1,1,-1", "padding is only at an end"),
        ("x.csv", "0,,1", "line 1: an empty cell.*padding is only at an end"),
        ("x.json", "[[0, null, 1]]", "padding is only at an end"),
        ("x.csv", 'seq\n"0 1\n1 1\n0 0', "line 2 cannot be read: it has an open quote"),
        ("x.csv", 'seq\n"0 1\n1 1"\n0 0', "line 2: .*quote left open"),
        ("x.csv", "seq\n[0 1 ... 1 0]", "cut short"),
        ("x.json", '{"train": ["0 1"], "test": ["0 2 2"]}', "test would fail"),
        ("x.csv", "2 2 1\n0 1", "line 1: the token 2"),
        ("x.csv", "c,c,c\n0,1,1", "line 1: the token c"),
        ("x.txt", "1. 0 1\n2. 1 1", "line 1: the token 1."),
        ("x.txt", "0 1\n#01#", "line 2: the token #01#"),
        ("x.csv", "1,1,n/a\n1,0,0", "line 1: the token n/a"),
        ("x.jsonl", '{"text": "0 1"}\n{"txet": "1 1"}', "line 2 has no key text"),
        ("x.csv", "t1,t2,t3,length\n1,0,0,1\n1,1,0,2", "is 0 padding"),
        ("x.csv", "id,t1,t2\n1,0,1\n2,0,0\nTotal,0,1", "line 4 seems to be a row of totals"),
        ("x.json", '[{"text": [[0, 1], [1]]}]', "records in it"),
    ],
)
def test_a_fault_is_named(name, text, cause, tmp_path):
    with pytest.raises(cm.CircuitMatchError, match=cause):
        read(saved(tmp_path, name, text))


@pytest.mark.parametrize(
    ("name", "text", "vocab", "wanted"),
    [
        (
            "x.json",
            '{"columns": ["text"], "index": [0, 1], "data": [["a b"], ["b b"]]}',
            "a b",
            ["a b", "b b"],
        ),
        ("x.csv", "seq\n[0 1 1]\n[1 0]", "0 1", ["0 1 1", "1 0"]),
        ("x.csv", 'seq\n"[np.int64(0), np.int64(1)]"', "0 1", ["0 1"]),
        ("x.csv", "seq\n[ ] [ ]\n[]", "[ ]", ["[ ] [ ]", "[ ]"]),
        ("x.csv", "seq\n\"['[', ']']\"", "[ ]", ["[ ]"]),
        ("x.csv", "seq\n0 ; 1", '0 1 ";"', ["0 ; 1"]),
        ("x.tsv", "seq\tlabel\n0,1,1\t1", "0 1", ["0 1 1"]),
        ("x.json", "[[1, -1, 1, -1]]", "-1 1", ["1 -1 1 -1"]),
        ("x.json", '["011", "10"]', None, ["0 1 1", "1 0"]),
        ("x.txt", "#ab#\nab", None, ["# a b #", "a b"]),
        ("x.txt", "# a b #\n# b #", None, ["# a b #", "# b #"]),
        ("x.txt", "# Some strings\n// More\nab", None, ["a b"]),
        ("x.txt", "# 0 0\n#remark\n0 1 // why", "0 1", ["0 1"]),
        ("x.txt", "// Some fractions\n/ / 1", '1 "/"', ["/ / 1"]),
        ("x.txt", "0 1 1 yes\n1 0 no", "0 1", ["0 1 1", "1 0"]),
        ("x.txt", "yes: 0 1 1\nno: 1 0", "0 1", ["0 1 1", "1 0"]),
        ("x.txt", "[ 1 ]\n[ 0 1 ]", None, ["[ 1 ]", "[ 0 1 ]"]),
        ("x.json", '{"text": "0 1", "tags": ["short"]}', "0 1", ["0 1"]),
        ("x.txt", "abba: 1\nbb: 0", "a b", ["a b b a", "b b"]),
        ("x.txt", "seq label\n011 1\n10 0", "0 1", ["0 1 1", "1 0"]),
        ("x.txt", "hello\nword\nabc", None, ["h e l l o", "w o r d", "a b c"]),
        ("x.csv", "word\ntext\nabc", "a..z", ["t e x t", "a b c"]),
        ("x.csv", "id,name,label\n1,ab,0", "a..z", ["a b"]),
        ("x.csv", ",True\nab,False\nb,True", "a b", ["a b", "b"]),
        ("x.csv", "ab,y\nba,n", "a b", ["a b", "b a"]),
    ],
)
def test_what_the_file_says_is_read(name, text, vocab, wanted, tmp_path):
    assert read(saved(tmp_path, name, text), vocab) == wanted


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("t1,t2\n-,-\n0,1\n1,1", "line 2 has nothing in common"),
        ("1,1,-1\n1,0,0", "token or padding"),
    ],
)
def test_what_only_a_vocabulary_could_settle_is_refused(text, cause, tmp_path):
    with pytest.raises(cm.CircuitMatchError, match=f"{cause}.* vocab line"):
        read(saved(tmp_path, "x.csv", text), None)


def test_run_gives_a_result_for_an_empty_last_line_and_for_hashes(cli, tmp_path):
    program = saved(tmp_path, "p.crasp", "ANY := #[j <= i] Q_a >= 1")
    inputs = saved(tmp_path, "x.txt", "#ab#\nb\n\n")
    _, out, _ = cli("run", program, "--json", "--inputs", inputs, "--keep-empty")
    assert [x["accepts"] for x in json.loads(out)] == [True, False, False]


def test_longer_inputs_are_read_by_the_same_rule(trained, example, tmp_path):
    path = saved(tmp_path, "x.tsv", "<bos> 0 1 1 <sep>\t1")
    given = trained("bin_majority"), example("bin_majority"), None, path
    with pytest.raises(cm.CircuitMatchError, match=r"the longer inputs: .* several readings"):
        read_longer(*given, cm.Settings())
    batch = read_longer(*given, cm.Settings(column="1")).batch
    assert batch.tokens(0) == ["<bos>", "0", "1", "1", "<sep>"]


def test_a_table_in_memory_is_read_as_its_file_is():
    cells = {"t1": [0, 1], "t2": [1, 1], "label": [1, 0]}
    for frame in (pd.DataFrame(cells), pd.DataFrame([[0, 1], [1, 1]]), cells):
        assert read(frame, "<bos> 0 1") == ["0 1", "1 1"]
    arrow = pytest.importorskip("pyarrow")
    assert read(arrow.table(cells)) == ["0 1", "1 1"]
    assert read(arrow.table({"text": ["0 1", "1"], "label": [1, 0]})) == ["0 1", "1"]


def test_an_archive_with_several_arrays_is_settled_by_column(tmp_path):
    np.savez(path := tmp_path / "x.npz", train=[[0, 1], [1, 1]], test=[[0, 0]], y=[1, 0])
    with pytest.raises(cm.CircuitMatchError) as refusal:
        read(path, "a b")
    assert offered(path, refusal.value, "a b") == {"train": ["a b", "b b"], "test": ["a a"]}


@pytest.mark.parametrize(("kind", "cause"), [(np.int64, "unpacks to"), (np.int8, "51,200 ids")])
def test_a_small_archive_of_too_many_ids_is_refused(kind, cause, tmp_path, monkeypatch):
    np.savez_compressed(path := tmp_path / "x.npz", np.zeros((100, 512), kind))
    assert read(path) == [" ".join("0" * 512)] * 100
    monkeypatch.setattr(objects, "MAX_IDS", 50_000)
    with pytest.raises(cm.CircuitMatchError, match=cause):
        read(path)


@pytest.mark.parametrize("name", ["x.txt", "x.jsonl"])
def test_too_many_rows_are_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 3)
    with pytest.raises(cm.CircuitMatchError, match="4 rows, and the limit is 3"):
        read(saved(tmp_path, name, '"0 1"\n' * 4))
