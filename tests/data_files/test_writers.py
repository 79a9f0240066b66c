"""What the usual programs write is read with no flag."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
import torch

from tests.data_files.helpers import read

EVEN = [[1, 1, 0, 1], [0, 0, 1, 1], [1, 0, 0, 0], [1, 1, 1, 0]]
RAGGED = [[1, 1, 0], [0, 1] * 30, [1], [1, 0]]
LABELS = [1, 0, 0, 1]


def spaced(rows):
    return [" ".join(map(str, row)) for row in rows]


def column(cells, name="seq"):
    return pd.DataFrame({name: list(cells), "label": LABELS}), RAGGED


FRAMES = {
    "spaced": column(spaced(RAGGED)),
    "unspaced": column(x.replace(" ", "") for x in spaced(RAGGED)),
    "own name": column(spaced(RAGGED), "bits"),
    "lists": column(RAGGED),
    "tuples": column(map(tuple, RAGGED)),
    "lists of text": column([*map(str, row)] for row in RAGGED),
    "arrays": column(map(np.array, RAGGED), "input_ids"),
    "arrays of text": column(np.array(row).astype(str) for row in RAGGED),
    "lists of scalars": column([*np.array(row)] for row in RAGGED),
    "cells": (pd.DataFrame(EVEN).add_prefix("pos ").assign(label=LABELS), EVEN),
    "ragged cells": (pd.DataFrame(map(pd.Series, RAGGED)).add_prefix("t"), RAGGED),
    "numbered cells": (pd.DataFrame(EVEN).assign(label=LABELS), EVEN),
}


@pytest.mark.parametrize("vocab", ["0 1", None])
@pytest.mark.parametrize("name", FRAMES)
def test_pandas(name, vocab, tmp_path):
    frame, rows = FRAMES[name]
    if not vocab and name == "arrays":
        frame = frame.rename(columns={"input_ids": "tokens"})
    assert read(frame, vocab) == spaced(rows)
    for options in ({}, {"index": False}, {"sep": ";"}, {"quoting": csv.QUOTE_ALL}):
        frame.to_csv(tmp_path / "x.csv", **options)
        assert read(tmp_path / "x.csv", vocab) == spaced(rows), options
    for orient in ("columns", "index", "records", "split", "table"):
        frame.to_json(tmp_path / "x.json", orient=orient)
        assert read(tmp_path / "x.json", vocab) == spaced(rows), orient
    frame.to_json(tmp_path / "x.jsonl", orient="records", lines=True)
    assert read(tmp_path / "x.jsonl", vocab) == spaced(rows)
    for orient in ("dict", "list", "records", "split", "tight", "index"):
        assert read(frame.to_dict(orient), vocab) == spaced(rows), orient


@pytest.mark.parametrize("cells", [spaced(RAGGED), RAGGED], ids=["text", "lists"])
def test_a_series(cells, tmp_path):
    series = pd.Series(cells)
    assert read(series) == spaced(RAGGED)
    for orient in ("index", "records", "split", "table"):
        series.to_json(tmp_path / "x.json", orient=orient)
        assert read(tmp_path / "x.json") == spaced(RAGGED), orient
    for options in ({}, {"header": False}, {"header": False, "index": False}):
        series.to_csv(tmp_path / "x.csv", **options)
        assert read(tmp_path / "x.csv") == spaced(RAGGED), options


def excel(separator, encoding):
    rows = [["My strings, from May", "", "", ""], [""] * 4, ["ID", "Sequence", "Note", ""]]
    rows += [[n, text, "one; two\nthree", ""] for n, text in enumerate(spaced(EVEN))]

    def write(path):
        with path.open("w", newline="", encoding=encoding) as file:
            csv.writer(file, delimiter=separator).writerows([*rows, [""] * 4])

    return write


IDS = np.array(EVEN)
PADDED = np.pad(IDS, ((0, 0), (0, 2)))
MASK = np.pad(np.ones_like(IDS), ((0, 0), (0, 2)))
LABELLED = np.column_stack([IDS, LABELS])
WRITERS = {
    "floats.txt": lambda path: np.savetxt(path, IDS),
    "whole.txt": lambda path: np.savetxt(path, IDS, "%d", header="Some strings"),
    "floats.csv": lambda path: np.savetxt(path, PADDED + MASK - 1, delimiter=","),
    "header.csv": lambda path: np.savetxt(path, LABELLED, "%d", ",", header="x1,x2,x3,x4,y"),
    "header.txt": lambda path: np.savetxt(path, LABELLED, header="x1 x2 x3 x4 label"),
    "ids.npy": lambda path: np.save(path, IDS.astype(np.uint8)),
    "text.npy": lambda path: np.save(path, spaced(EVEN)),
    "unnamed.npz": lambda path: np.savez(path, IDS),
    "labelled.npz": lambda path: np.savez(path, X=IDS, y=LABELS),
    "masked.npz": lambda path: np.savez(path, input_ids=PADDED, attention_mask=MASK > 0),
    "tensor.pt": lambda path: torch.save(torch.tensor(EVEN), path),
    "tensors.pt": lambda path: torch.save([*map(torch.tensor, EVEN)], path),
    "labelled.pt": lambda path: torch.save({"x": torch.tensor(EVEN), "labels": LABELS}, path),
    "no header.csv": lambda path: pd.DataFrame(EVEN).to_csv(path, header=False),
    "no index.csv": lambda path: pd.DataFrame(EVEN).to_csv(path, index=False),
    "values.json": lambda path: pd.DataFrame(EVEN).to_json(path, orient="values"),
    "printed.txt": lambda path: path.write_text("\n".join(map(str, EVEN))),
    "noted.json": lambda path: path.write_text(json.dumps({"about": {"by": "me"}, "data": EVEN})),
    "excel.csv": excel(",", "utf-8-sig"),
    "semicolons.csv": excel(";", "utf-8"),
    "unicode.txt": excel("\t", "utf-16"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_other_writers(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert read(tmp_path / name) == spaced(EVEN)


@pytest.mark.slow
def test_hugging_face_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    masks = [[1] * len(row) + [0] for row in RAGGED]
    ids = [[*row, 9] for row in RAGGED]
    data = datasets.Dataset.from_dict({"input_ids": ids, "attention_mask": masks, "label": LABELS})
    data.to_csv(tmp_path / "x.csv")
    data.to_json(tmp_path / "x.json")
    for source in (data, {"train": data}, tmp_path / "x.csv", tmp_path / "x.json"):
        assert read(source) == spaced(RAGGED)
