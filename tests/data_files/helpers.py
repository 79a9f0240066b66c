import re
import shlex

import circuitmatch as cm
from circuitmatch.data.batch import encode
from circuitmatch.data.inputs import read_lines


def read(source, vocab="0 1", named=("1",), **options):
    """Each sequence with spaces between its tokens. With no `vocab`, as `run` reads them."""
    vocab = cm.Vocab.parse(vocab) if vocab else None
    lines, _ = read_lines(source, vocab, named, **options)
    if vocab:
        encode(vocab, lines)
    return [" ".join(tokens) for tokens in lines.values()]


def offered(source, error, vocab="0 1", named=("1",)):
    """What each `--column` in a refusal reads, which must start with the sequence that it shows."""
    readings = {}
    for quoted, shown in re.findall(r"--column ('[^']*'|\S+) gives ([^;]*)", str(error)):
        (flag,) = shlex.split(quoted)
        readings[flag] = read(source, vocab, named, column=flag)
        assert readings[flag][0].startswith(shown.removesuffix(" ...")), (flag, error)
    return readings


def saved(folder, name, text):
    (path := folder / name).write_text(text)
    return path
