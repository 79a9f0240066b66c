"""Random sequences in random layouts are read back exactly, or refused."""

import ast
import csv
import io
import json
import random
from collections import Counter

import pandas as pd

import circuitmatch as cm
from tests.data_files.helpers import offered, read

VOCABS = [
    "0 1",
    "0..9",
    "a b",
    "a b 0 1",
    "( )",
    "<bos> 0 1 <sep>",
    "push pop top",
    "-1 1",
    "0..20",
]
SERIES = ["t{}", "x{}", "pos {}", "Token_{}"]


def draw_sequences(rng, tokens):
    letters = [x for x in tokens if x[0] != "<"]
    size = rng.randint(2, 7)
    is_ragged = rng.random() < 0.5
    lengths = [rng.randint(2, 7) if is_ragged else size for _ in range(rng.randint(3, 9))]
    rows = [rng.choices(letters, k=length) for length in lengths]
    if "3" in tokens and rng.random() < 0.3:
        rows[0] = [str(k) for k in range(max(lengths))]
    if "<bos>" in tokens:
        rows = [["<bos>", *row, "<sep>"] for row in rows]
    return rows


def in_one_column(rng, rows, tokens):
    forms = [" ".join, str]
    if all(len(x) == 1 or x[0] == "<" for x in tokens):
        forms.append("".join)
    form = rng.choice(forms)
    name = rng.choice(["seq", "Text", "tokens", "input", "my_items", "expr"])
    return [name], [[form(row)] for row in rows]


def a_token_a_cell(rng, rows, tokens):
    width, stem, start = max(map(len, rows)), rng.choice(SERIES), rng.randint(0, 1)
    numbered = [stem.format(k + start) for k in range(width)]
    names = rng.choice(
        [
            numbered,
            numbered,
            numbered,
            numbered[::-1],
            [str(k) for k in range(width)],
            ["start", *numbered[1:-1], "end"],
            [f"{'pq'[2 * k >= width]}{k % (width // 2 + 1)}" for k in range(width)],
        ]
    )
    padding = rng.choice(["", "-1"]) if all(map(str.isdecimal, tokens)) else ""
    return names, [row + [padding] * (width - len(row)) for row in rows]


def draw_table(rng, rows, tokens, has_header):
    """Return names and cells. Labels that no reader could tell from tokens are never drawn."""
    layout = rng.choice([in_one_column, a_token_a_cell])
    names, cells = layout(rng, rows, tokens)
    is_marked = has_header or layout is in_one_column
    if is_marked and rng.random() < 0.6:
        values = rng.choice([["0", "1"], ["True", "False"], tokens[1:3]])
        names = [*names, rng.choice(["label", "y", "Target", "out", "y1"])]
        cells = [[*row, rng.choice(values)] for row in cells]
    if rng.random() < 0.4:
        start = rng.randint(0, 1)
        names = [rng.choice(["id", "Index", "n", ""]), *names]
        cells = [[str(n), *row] for n, row in enumerate(cells, start)]
    return names, cells


def write_spreadsheet(rng, folder, rows, tokens):
    has_header = rng.random() < 0.7
    names, cells = draw_table(rng, rows, tokens, has_header)
    top = [names] if has_header else []
    if has_header and rng.random() < 0.2:
        top = [["Results from the lab"], [], names]
    ending = [""] * rng.choice([0, 0, 2])
    suffix, separator = rng.choice([("csv", ","), ("csv", ";"), ("tsv", "\t"), ("txt", "\t")])
    quoting = csv.QUOTE_ALL if suffix != "txt" and rng.random() < 0.2 else csv.QUOTE_MINIMAL
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting)
    writer.writerows(row + ending for row in top + cells)
    if suffix == "txt" and len(names) == 1:
        suffix = "tsv"
    path = folder / f"x.{suffix}"
    path.write_bytes(text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    return path


def write_json(rng, folder, rows, tokens):
    names, cells = draw_table(rng, rows, tokens, has_header=True)
    if "-1" not in tokens:
        cells = [["" if cell == "-1" else cell for cell in row] for row in cells]
    cells = [[ast.literal_eval(x) if x.startswith("[") else x for x in row] for row in cells]
    frame = pd.DataFrame(cells, columns=[name or "id" for name in names])
    orient = rng.choice(["columns", "index", "records", "split", "lines"])
    if orient == "lines":
        text = "\n".join(map(json.dumps, frame.to_dict("records")))
    else:
        text = frame.to_json(orient=orient)
    (path := folder / "x.json").write_text(text)
    return path


def write_text(rng, folder, rows, tokens):
    is_unspaced = all(len(x) == 1 or x[0] == "<" for x in tokens) and rng.random() < 0.5
    lines = [("" if is_unspaced else " ").join(row) for row in rows]
    if rng.random() < 0.5:
        mark = rng.choice(["\t", ", ", " -> ", " " if is_unspaced else "\t"])
        values = rng.choice([["0", "1"], ["yes", "no"]])
        lines = [line + mark + rng.choice(values) for line in lines]
    if rng.random() < 0.3:
        lines.insert(rng.randrange(len(lines)), rng.choice(["", "// Some remark", "# Some remark"]))
    (path := folder / "x.txt").write_text("\n".join(lines))
    return path


def outcome(seed, folder):
    rng = random.Random(seed)
    vocab = rng.choice(VOCABS)
    tokens = cm.Vocab.parse(vocab).tokens
    rows = draw_sequences(rng, tokens)
    write = rng.choice([write_spreadsheet, write_spreadsheet, write_json, write_text])
    path, wanted = write(rng, folder, rows, tokens), [" ".join(row) for row in rows]
    # A program with no vocab line names only some of the tokens.
    given = (vocab, ()) if rng.random() < 0.8 else (None, tokens[:2])
    try:
        return "read" if read(path, *given) == wanted else "misread"
    except cm.CircuitMatchError as error:
        return "settled" if wanted in offered(path, error, *given).values() else "refused"


def test_each_layout_is_read_back_exactly_or_refused(tmp_path):
    outcomes = {seed: outcome(seed, tmp_path) for seed in range(500)}
    assert [seed for seed in outcomes if outcomes[seed] == "misread"] == []
    counts = Counter(outcomes.values())
    assert counts["read"] > 300 and counts["read"] + counts["settled"] > 490, counts
