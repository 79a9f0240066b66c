import json

import numpy as np
import pandas as pd
import pytest
import torch

import circuitmatch as cm
from circuitmatch.data import reading
from circuitmatch.data.ends import with_bos, without_padding
from circuitmatch.data.files import write_atomically
from circuitmatch.data.inputs import read_lines
from circuitmatch.experiment import binding

VOCAB = cm.Vocab.parse("a b <bos> <sep> <eos> <pad>")
WANTED = [["<bos>", "a", "b", "<sep>"], ["<bos>", "b", "<sep>"]]
IDS = np.array([[2, 0, 1, 3], [2, 1, 3, 5]])
TEXT = "<bos> a b <sep>\n<bos> b <sep>\n"
FILES = {
    "bom.txt": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.txt": TEXT.encode("utf-16"),
    "spaces.txt": "// two\n<bos>\ta\xa0b  <sep>  \n<bos> “b” <sep>\n".encode(),
    "unspaced.txt": b"<bos>ab<sep>\nb<sep>",
    "padded.txt": b"<pad> <bos> a b <sep>\nb <sep> <pad> <pad>",
    "tokens.jsonl": b'["<bos>", "a", "b", "<sep>"]\n{"text": "b <sep>", "label": 1}',
    "ids.jsonl": b'{"input_ids": [2, 0, 1, 3]}\n'
    b'{"input_ids": [2, 1, 3, 0], "attention_mask": [1, 1, 1, 0]}',
    "list.json": b"[[2, 0, 1, 3], [2, 1, 3, -100]]",
    "cells.csv": b"<bos>,a,b,<sep>\n<bos>,b,<sep>,",
    "column.csv": b"id;tokens;label\n7;<bos> a b <sep>;1\n8;b <sep>;0",
    "pandas.csv": b",0,1,2,3\n0,2,0,1,3\n1,2,1,3,5",
    "ids.npy": lambda path: np.save(path, IDS),
    "ids.pt": lambda path: torch.save({"input_ids": torch.from_numpy(IDS)}, path),
}


def written(folder, name, content):
    path = folder / name
    content(path) if callable(content) else path.write_bytes(content)
    return path


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_sequences(name, tmp_path):
    batch = with_bos(without_padding(cm.read_inputs(written(tmp_path, name, FILES[name]), VOCAB)))
    assert [batch.tokens(n) for n in range(len(batch))] == WANTED


@pytest.mark.parametrize(
    "given",
    [TEXT.splitlines(), WANTED, IDS, IDS.tolist(), {"input_ids": torch.from_numpy(IDS)}],
    ids=["strings", "tokens", "array", "ids", "tokenizer output"],
)
def test_sequences_in_memory_are_read_like_files(given):
    batch = cm.read_inputs(given, VOCAB)
    assert [batch.tokens(n) for n in range(len(batch))] == WANTED


@pytest.mark.parametrize(
    ("given", "cause"),
    [(3, "a path or a list, not 3"), ([], "no sequences"), ([[0.5]], "sequence 1")],
)
def test_other_objects_are_refused(given, cause):
    with pytest.raises(cm.CircuitMatchError, match=cause):
        cm.read_inputs(given, VOCAB)


@pytest.mark.parametrize(
    ("name", "content", "vocab", "cause"),
    [
        ("x.jsonl", b"[0, 1]", "1 0", "all=tokens gives 0 1; --column all=ids gives 1 0"),
        ("x.txt", b"110", "0..20", "cut in several ways"),
        ("x.csv", b"a b,a\nb a,b", "a b", "which is the sequence"),
        ("x.jsonl", b'{"p": "a a", "q": "b b"}', "a b", "is the sequence"),
        ("x.jsonl", b'["a"]\n["a"', "a b", "line 2 is not JSON"),
        ("x.npy", lambda path: np.save(path, np.ones((2, 2))), "a b", "integer ids"),
        ("x.npy", lambda path: np.save(path, np.array([{}])), "a b", "more than arrays"),
        ("x.npy", lambda path: np.save(path, IDS), "a b", "row 1: no token has the id 2"),
    ],
)
def test_what_is_ambiguous_or_wrong_says_why(name, content, vocab, cause, tmp_path):
    with pytest.raises(cm.CircuitMatchError, match=cause):
        cm.read_inputs(written(tmp_path, name, content), cm.Vocab.parse(vocab))


def test_a_program_reads_the_same_however_it_was_saved(examples, tmp_path):
    text = (examples / "d2.crasp").read_text().replace("Q_a", "Q[“a”]").replace(" := ", "\xa0:=\t")
    path = written(tmp_path, "p.crasp", text.replace("\n", " \r\n\r\n").encode("utf-16"))
    assert cm.load_program(path) == cm.load_program(examples / "d2.crasp")


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_earlier_files_whole(fault, tmp_path, monkeypatch):
    one, two = tmp_path / "one", tmp_path / "two"
    write_atomically({one: b"old", two: b"old"})
    real = type(one).write_bytes

    def failing(path, data):
        real(path, data[:1])
        if "two" in path.name:
            raise fault

    monkeypatch.setattr(type(one), "write_bytes", failing)
    with pytest.raises((cm.CircuitMatchError, KeyboardInterrupt)):
        write_atomically({one: b"new", two: b"new"})
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == {"one": b"old", "two": b"old"}


def read(folder, name, text, vocab="0 1", **options):
    batch = cm.read_inputs(written(folder, name, text.encode()), cm.Vocab.parse(vocab), **options)
    return ["".join(batch.tokens(n)) for n in range(len(batch))]


DIGITS = "<pad> <bos> <sep> 0..9"


@pytest.mark.parametrize(
    ("name", "text", "vocab", "wanted"),
    [
        ("x.csv", "Sequences,,\n0,1,1\n1,0,0", "0 1", "011 100"),
        ("x.csv", "Sequences\n0,1,1\n1,0,0", "0 1", "011 100"),
        ("x.csv", "seq,y\n011,1\n100,0", "0 1", "011 100"),
        (
            "x.csv",
            "My data,\nfrom May,\n,\nLabel;SEQ\n1;011\n0;100".replace(",", ";"),
            "0 1",
            "011 100",
        ),
        ("x.csv", "id,t1,t2,t3,y\n7,0,1,1,1\n8,1,0,0,0", "0 1", "011 100"),
        ("x.csv", "t9,t10,note\n1,0,a long remark\n0,1,and another", "0 1", "10 01"),
        ("x.csv", "0.0e+00,1.0e+00\n1.0e+00,0.0e+00", "0 1", "01 10"),
        ("x.csv", "bits\n011\n100", "0 1", "011 100"),
        ("x.csv", "0,1,1.0\n1,0,", "0 1", "011 10"),
        ("x.csv", ",tokens\n0,\"['a', 'b']\"\n1,\"['b']\"", "a b", "ab b"),
        ("x.txt", "0,1,1\n1,0,0", "0 1", "011 100"),
        ("x.txt", "0 1 1\n\t1 0 0\t", "0 1", "011 100"),
        ("x.txt", "0 , 1\n1 ; 0", '0 1 "," ";"', "0,1 1;0"),
        ("x.txt", "abba\tTRUE\nbb\tFALSE", "a b", "abba bb"),
        ("x.json", '[["(())", true], [")(", false]]', "( )", "(()) )("),
        ("x.json", '{"note": "x", "data": [{"text": "0 1"}, {"text": "1"}]}', "0 1", "01 1"),
        ("x.json", '{"seq": {"0": "0 1", "1": "1 1"}, "y": {"0": 1, "1": 0}}', "0 1", "01 11"),
        ("x.csv", ",0,1,2\n0,5,9,7\n1,8,2,3", "0..9", "597 823"),
        ("x.csv", "input_ids\n1 3 4 2", DIGITS, "<bos>01<sep>"),
        ("x.csv", "1,10,4,2\n1,11,2", DIGITS, "<bos>71<sep> <bos>8<sep>"),
        ("x.csv", 'input_ids,attention_mask\n0 1 0,1 1 0\n"[1, 1]","[0, 1]"', "0 1", "01 1"),
        ("x.jsonl", '{"text": "0 1 1", "attention_mask": [1, 1, 1]}', "0 1", "011"),
        (
            "x.json",
            '{"input_ids": [[0, 1, 1], [1, 0]], "attention_mask": [[1, 1, 1], [1, 1]]}',
            "0 1",
            "011 10",
        ),
    ],
)
def test_a_table_with_one_reading_is_read(name, text, vocab, wanted, tmp_path):
    assert read(tmp_path, name, text, vocab) == wanted.split()


@pytest.mark.parametrize(
    ("name", "text", "vocab", "column", "wanted"),
    [
        ("x.tsv", "0110\t1\n0001\t0", "0 1", "1", "0110 0001"),
        ("x.txt", "0110\t1\n0001\t0", "0 1", "all", "01101 00010"),
        ("x.txt", "0110 1\n0001 0", "0 1", "1", "0110 0001"),
        ("x.csv", "Src,Tgt\n011,110\n10,01", "0 1", "src", "011 10"),
        ("x.csv", "0,5,9\n1,8,2\n2,4,4", "0..9", "2..3", "59 82 44"),
        ("x.json", '{"train": ["0 1", "1 1"], "test": ["0 0"]}', "0 1", "train", "01 11"),
    ],
)
def test_one_with_several_is_refused_and_column_settles_it(
    name, text, vocab, column, wanted, tmp_path
):
    with pytest.raises(
        cm.CircuitMatchError, match=f"--column {column} gives {' '.join(wanted.split()[0])}"
    ):
        read(tmp_path, name, text, vocab)
    assert read(tmp_path, name, text, vocab, column=column) == wanted.split()


@pytest.mark.parametrize(
    ("text", "vocab", "cause"),
    [
        ("t1,t2\n0,1,1\n1,0,0", "0 1", "wider than the header"),
        ("Aabb\nabab", "a b", "line 1: the token Aabb"),
        ("NaN,1,1\n1,0,0", "0 1", "line 1: the token NaN"),
        ("id,label\n0,1\n1,1", "0 1", "no column"),
        ("1,0,0\n#DIV/0!,1,1\n1,1,0", "0 1", "line 2: the token #DIV"),
        ("aaxb\nabab", "a b", "line 1: the token aaxb"),
        ("src,tgt\nab,ba\naxb,ba\nbb,ba", "a b", "several readings"),
        ("input_ids,attention_mask\n0 1 0,1 0", "0 1", "line 2: the attention_mask"),
    ],
)
def test_a_slip_is_never_read_as_another_layout(text, vocab, cause, tmp_path):
    with pytest.raises(cm.CircuitMatchError, match=cause):
        read(tmp_path, "x.csv", text, vocab)


def test_an_archive_of_objects_is_refused(tmp_path):
    np.savez(tmp_path / "x.npz", np.array([[0, 1], [1]], dtype=object))
    with pytest.raises(cm.CircuitMatchError, match="more than arrays"):
        cm.read_inputs(tmp_path / "x.npz", VOCAB)


def test_a_data_frame_is_read_by_its_rows():
    frame = pd.DataFrame({"label": [1, 0], "text": TEXT.splitlines()})
    assert cm.read_inputs(frame, VOCAB).tokens(1) == WANTED[1]


def test_run_says_how_it_read_the_file_and_can_keep_the_empty_string(cli, tmp_path):
    program = written(tmp_path, "p.crasp", b"ANY := #[j <= i] Q_1 >= 1")
    command = "run", program, "--json", "--inputs", written(tmp_path, "x.txt", b"1\n\n0\n")
    _, out, notes = cli(*command)
    assert len(json.loads(out)) == 2 and "was read as 1" in notes and "skipped: 1" in notes
    assert [x["accepts"] for x in json.loads(cli(*command, "--keep-empty")[1])] == [
        True,
        False,
        False,
    ]
    command = *command[:-1], written(tmp_path, "y.txt", b"1001\tTRUE\n00\tFALSE")
    assert "--column 1 gives 1 0 0 1" in cli(*command)[2]
    assert [x["accepts"] for x in json.loads(cli(*command, "--column", 1)[1])] == [True, False]


@pytest.mark.parametrize("text", ["[0]\n[1]\n[2]\n[1]\n[0]", "ab\nba\n\n\n\na b\nb"])
def test_chunks_are_read_as_the_whole_file_is(text, tmp_path, monkeypatch):
    # Only the third row shows that the numbers are ids.
    vocab = cm.Vocab.parse("1 0 a b")
    (path := tmp_path / "x.csv").write_text(text)
    whole = read_lines(path, vocab, column="all")
    monkeypatch.setattr(reading, "CHUNK", 2)
    assert read_lines(path, vocab, column="all") == whole and len(whole[0]) >= 4


def test_a_long_file_is_checked_whole_and_sampled_whatever_its_order(examples, monkeypatch):
    monkeypatch.setattr(reading, "CHUNK", 7)
    monkeypatch.setattr(binding, "_MOST_KEPT", 10)
    model = cm.load_model(examples / "bin_majority.pt")
    program = cm.load_program(examples / "bin_majority.crasp")
    rows = [f"<bos> {' '.join(f'{n:b}')} <sep>" for n in range(100)] * 2

    def kept(inputs, seed=0):
        bound = binding.bind(model, program, None, inputs, cm.Settings(seed=seed))
        assert bound.notes == ["All 200 inputs were checked, and 10 different ones drawn."]
        return bound.batch.symbols.tolist()

    assert kept(rows) == kept(sorted(rows)) != kept(rows, seed=1)
    with pytest.raises(cm.CircuitMatchError, match="sequence 201: the token 2"):
        kept([*rows, "<bos> 2 <sep>"])
