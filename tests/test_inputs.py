import numpy as np
import pytest
import torch

import circuitmatch as cm
from circuitmatch.files import write_atomically
from circuitmatch.inputs import with_bos, without_padding

VOCAB = cm.Vocab.parse("a b <bos> <sep> <eos> <pad>")
WANTED = [["<bos>", "a", "b", "<sep>"], ["<bos>", "b", "<sep>"]]
IDS = np.array([[2, 0, 1, 3], [2, 1, 3, 5]])
TEXT = "<bos> a b <sep>\n<bos> b <sep>\n"
FILES = {
    "bom.txt": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.txt": TEXT.encode("utf-16"),
    "spaces.txt": "\n// two\n<bos>\ta\xa0b  <sep>  \n\n<bos> “b” <sep>".encode(),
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
    ("given", "cause"), [(3, "the type int"), ([], "no sequences"), ([[0.5]], "sequence 1")]
)
def test_other_objects_are_refused(given, cause):
    with pytest.raises(cm.CircuitMatchError, match=cause):
        cm.read_inputs(given, VOCAB)


@pytest.mark.parametrize(
    ("name", "content", "vocab", "cause"),
    [
        ("x.jsonl", b"[0, 1]", "1 0", "could be the token 0 or the id of 1"),
        ("x.txt", b"110", "0..20", "cut in several ways"),
        ("x.csv", b"a b,a\nb a,b", "a b", "which is the sequence"),
        ("x.jsonl", b'{"x": "a", "y": "b"}', "a b", "is the sequence"),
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
