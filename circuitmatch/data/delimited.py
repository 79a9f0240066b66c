"""Text files and spreadsheets as tables."""

import csv
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from sys import intern

from circuitmatch.data.alphabet import Alphabet, is_marker, whole_number
from circuitmatch.data.cells import ENCLOSING, CellParser
from circuitmatch.data.headers import are_all_names, with_header
from circuitmatch.data.tables import Row, Table, check_rows, spread
from circuitmatch.errors import InputError

LINE = "line"
"""The `--column` which says that nothing separates columns."""

_SPREADSHEETS = {".csv": ",", ".tsv": "\t"}
_NOT_DATA = re.compile(r"```\w*|sep=.")
_REMARK = re.compile(r"(?<!\S)//.*")


def from_text(text: str, path: Path, alphabet: Alphabet, given: Collection[str]) -> list[Table]:
    """Return the tables that a text may be. `given` are the words of `--column`."""
    check_rows(text.count("\n"), str(path))
    source = _Text(text, path, alphabet)
    separator = source.separator()
    if separator:
        split = source.split_at(separator)
        is_doubtful = source.could_be_token(separator)
    else:
        split, is_doubtful = source.split_at_spaces()
    source.restore_header(split, separator or None)
    tables = with_header(split, alphabet, given, source.is_spreadsheet)
    if LINE in given and LINE not in tables[0].folded_names:
        return [replace(source.unsplit(), key=LINE)]
    if is_doubtful and not given and not tables[0].names:
        tables.append(replace(source.unsplit(), key=LINE))
    return tables


def _at_both_ends(line: str) -> list[str]:
    """Return the words of a line. Those in the middle of a very long one show nothing more."""
    words = line.split()
    return words if len(words) <= 2_000 else words[:1_000] + words[-1_000:]


class _Text:
    """The lines of a file, without its comments."""

    def __init__(self, text: str, path: Path, alphabet: Alphabet) -> None:
        self._alphabet, self._cells, self._place = alphabet, CellParser(alphabet), f"{path}, line"
        self._own_separator = _SPREADSHEETS.get(path.suffix.lower(), "")
        self.is_spreadsheet = bool(self._own_separator)
        self._has_quotes = '"' in text
        self._lines = text.removesuffix("\n").split("\n") if text else []
        self._numbers: Sequence[int] = range(1, len(self._lines) + 1)
        stated = re.match(r"sep=(.)\n", text)
        self._stated_separator = stated[1] if stated else ""
        self._last_comment_at_top = ""
        if stated or any(marker in text for marker in ("//", "#", "```")):
            self._drop_comments()
        self._sample = [line for line in spread(self._lines) if line.strip()]

    def separator(self) -> str:
        """Return the mark that most lines have outside quotes and lists, or `""`."""
        if self._stated_separator:
            return self._stated_separator
        lines = [x for x in self._sample if self._cells.as_list(x.strip()) is None]
        if self.is_spreadsheet:
            lines = [re.sub(r'"[^"]*("|$)', "", line) for line in lines]
        counts = {}
        for mark in "\t;,":
            if mark == self._own_separator or not self._is_token(mark):
                counts[mark] = sum(mark in line for line in lines)
        # These stand between a typed sequence and its label.
        for mark in ("->", "|", ":"):
            sides = (line.split(mark) for line in lines)
            has_labels = all(len(x) == 2 and 1 in map(len, map(str.split, x)) for x in sides)
            if has_labels and not any(x in self._alphabet for x in (mark, *mark)):
                counts[mark] = len(lines)
        best = max(counts, key=counts.__getitem__, default="")
        if best and counts[best]:
            return best
        if self.is_spreadsheet and self._has_quotes:
            return self._own_separator
        # A few lines that were not sampled may have it. The commas of a list do not count.
        mark = (
            self._own_separator if self.is_spreadsheet and len(lines) == len(self._sample) else "\t"
        )
        return mark if any(mark in line for line in self._lines) else ""

    def could_be_token(self, separator: str) -> bool:
        """Return whether the lines could as well be sequences that have the separator in them."""
        if self._stated_separator or separator == "\t" or self._has_quotes:
            return False
        if not any(separator in line for line in self._sample):
            return False
        is_usual = self.is_spreadsheet and separator in ",;"
        return separator in self._alphabet or not (self._alphabet.vocab or is_usual)

    def split_at(self, separator: str) -> Table:
        if not self.is_spreadsheet or len(separator) > 1:
            return self._table([self._row(line.split(separator)) for line in self._lines])
        lines = (f"{line}\n" for line in self._lines)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        rows, numbers, start = [], [], 0
        try:
            for cells in reader:
                rows.append(self._row(cells))
                numbers.append(self._numbers[start])
                start = reader.line_num
        except csv.Error as error:
            cause = "it has an open quote" if "end of data" in str(error) else error
            raise InputError(
                f"{self._place} {self._numbers[start]} cannot be read: {cause}; a quoted cell "
                'starts and ends with ", and writes "" for a quote inside it'
            ) from None
        return replace(self._table(rows), numbers=numbers)

    def split_at_spaces(self) -> tuple[Table, bool]:
        """Return the table, and whether its lines could as well be whole sequences.

        Spaces separate tokens, unless the words show that they separate columns.
        """
        lines = (line for line in self._sample if self._cells.as_list(line.strip()) is None)
        rows = [_at_both_ends(line) for line in lines]
        if not rows:
            return self.unsplit(), False
        comment = self._last_comment_at_top.split()
        has_header = self._is_header(rows[0]) or (
            self._is_header(comment) and all(len(row) == len(comment) for row in rows)
        )
        if has_header or self._have_strings(rows):
            return self._table([self._row(line.split()) for line in self._lines]), False
        ends = {row[-1] for row in rows}
        are_labels = len(ends) > 1 and all(map(self._alphabet.is_label, ends))
        if are_labels and all(len(row) > 1 and self._alphabet.resembles(row[0]) for row in rows):
            table = self._table([self._row(line.rsplit(None, 1)) for line in self._lines])
            return table, any(end.isdecimal() for end in ends)
        return self.unsplit(), False

    def unsplit(self) -> Table:
        parse = self._cells.parse
        return self._table([[parse(line)] if line.strip() else [] for line in self._lines])

    def restore_header(self, table: Table, separator: str | None) -> None:
        """Put back a header that stands in a comment, which is how NumPy writes one."""
        names = [name.strip() for name in self._last_comment_at_top.split(separator)]
        if table.rows and len(names) == len(table.rows[0]) and self._is_header(names):
            table.rows.insert(0, names)
            table.numbers = [table.numbers[0] - 1, *table.numbers]

    def _table(self, rows: list[Row]) -> Table:
        return Table(rows, self._place, self._numbers, is_text=True)

    def _row(self, texts: list[str]) -> Row:
        if ENCLOSING.search("".join(texts)):
            row = [*map(self._cells.parse, texts)]
        else:
            row = [*map(intern, map(str.strip, texts))]
        while row and row[-1] == "":
            row.pop()
        return row

    def _is_token(self, mark: str) -> bool:
        if mark in self._alphabet:
            return True
        is_spaced = any(f" {mark} " in line for line in self._sample)
        return is_spaced and not (mark == "\t" or self._alphabet.vocab or self.is_spreadsheet)

    def _is_header(self, words: list[str]) -> bool:
        if not are_all_names(words):
            return False
        seen = self._alphabet.seen_in(self._sample[1:])
        return not any(word in seen for word in words)

    def _have_strings(self, rows: list[list[str]]) -> bool:
        """Return whether lines have unspaced strings beside other words, as in `0110 1`."""
        rows = [row for row in rows if len(row) > 1]
        words = {word for row in rows for word in row}
        if any(map(is_marker, words)):
            return False
        strings = {x for x in words if len(self._alphabet.cut(x)) > 1}
        if not self._alphabet.vocab:
            # With no vocabulary, a word may be a token. It is a string if the program says so.
            strings = {x for x in strings if any(y in self._alphabet for y in x)}
            strings = {x for x in strings if x.isdecimal() or whole_number(x) is None}
        count = sum(not strings.isdisjoint(row) for row in rows)
        if all(len(row) == 2 for row in rows):
            return count > 0
        is_even = self._alphabet.vocab or {len(row) for row in rows} == {3}
        return bool(is_even) and 2 * count > len(rows)

    def _drop_comments(self) -> None:
        unmarked = (x for x in spread(self._lines) if not x.lstrip().startswith(("#", "//")))
        seen = self._alphabet.seen_in(unmarked)
        has_remarks = "/" not in self._alphabet and "//" not in self._alphabet
        lines, numbers = list[str](), []
        for number, line in enumerate(self._lines, 1):
            if self._is_comment(line.strip(), seen):
                if not lines:
                    self._last_comment_at_top = line.strip("#/ ")
                continue
            remark = _REMARK.search(line) if has_remarks and "//" in line else None
            # In a spreadsheet, the rest of the line may be other cells.
            if remark and not (self.is_spreadsheet and re.search('[,;\t"]', remark[0])):
                line = line[: remark.start()]
            lines.append(line)
            numbers.append(number)
        self._lines, self._numbers = lines, numbers

    def _is_comment(self, line: str, seen: Alphabet) -> bool:
        """Return whether the line starts with a marker, and cannot be data."""
        if not line.startswith(("#", "//")):
            return bool(_NOT_DATA.fullmatch(line)) and not self._alphabet.spells(line)
        marker, *words = line.split()
        is_token = line[0] in self._alphabet or marker in self._alphabet
        if line[0] == "/" and not is_token:
            return True
        # A spreadsheet's errors, such as #N/A, start like a comment, and so does the string #ab#.
        if marker.strip("#/"):
            may_be_data = is_token or self.is_spreadsheet or not self._alphabet.vocab
            return not may_be_data and seen.is_prose([line.strip("#")])
        if self._alphabet.vocab and not is_token:
            return True
        has_long_words = any(len(word) > 2 and word not in seen for word in words)
        return has_long_words and seen.is_prose([" ".join(words)])
