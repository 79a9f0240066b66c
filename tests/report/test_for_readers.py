"""What people read: the terminal, names, and the figures and tables for a paper."""

import io
import re
import shutil
import subprocess

import pytest
from matplotlib.text import Text
from rich.console import Console

import circuitmatch as cm
from circuitmatch.plots.figures import draw_all
from circuitmatch.plots.style import COLUMN
from circuitmatch.records.naming import expressions, in_words
from circuitmatch.records.report import StepRecord
from circuitmatch.report import viewer
from circuitmatch.report.explaining import answers
from circuitmatch.report.latex import PaperTable, escaped, to_latex
from circuitmatch.report.paper import paper_tables
from circuitmatch.report.terminal import summary
from circuitmatch.sites import by_layer, counted
from tests.conftest import ROOT

UNNAMED = """
task bin_majority
M := (#[j <= i] Q_1) > (#[j <= i] Q_0)
predict 1 when M
predict 0 when not M
score token where Q[<sep>]
"""


def printed(report, detail=False):
    console = Console(file=io.StringIO(), width=80)
    console.print(summary(report, detail))
    return console.file.getvalue()


def widened(report, layers, heads):
    """The same report, as if each step were spread over every head of a larger model."""
    report = report.model_copy(deep=True)
    report.model.layers, report.model.heads = layers, heads
    sites = [f"L{x}H{y}" for x in range(layers) for y in range(heads)]
    for step in report.steps:
        step.sites = step.tested_at = sites
        step.shapley = dict.fromkeys(sites, 1 / len(sites))
    return report


def test_the_demo_fits_on_a_screen_and_says_nothing_twice(analysed):
    report = analysed("unique_copy").report
    lines = [x for x in printed(report).splitlines() if x.strip()]
    assert len(lines) == len(set(lines)) <= 26
    assert lines[0] == "Verdict: implements" and "If it fails, at which step" in "".join(lines)
    assert any(re.match(r"PRED\[a\] := CP\[a\] >= 1 +implemented +[\d.]+ +L0H0", x) for x in lines)
    detail = printed(report, detail=True)
    assert "Faithfulness" in detail and "L0H0 reads j = i - 1" in detail


@pytest.mark.usefixtures("unrendered")
def test_a_count_with_no_name_is_shown_as_its_expression(trained, tmp_path):
    small = cm.Settings(pairs=96, sequences=300, lengths=(1, 16))
    result = cm.analyze(trained("bin_majority"), cm.parse_program(UNNAMED), settings=small)
    result.save(tmp_path)
    files = [tmp_path / "report.html", *(tmp_path / "tables").iterdir()]
    shown = [printed(result.report, True), repr(result), result._repr_html_()]
    shown += [x.read_text() for x in files]
    for ax in (result.plot_alignment(), result.plot_circuit(), result.plot_shares("M.1")):
        shown += [x.get_text() for x in ax.findobj(Text)]
    assert not [x for x in shown if re.search(r"\bM\.\d", x)]
    assert "its count #[j <= i] Q[1]" in shown[0] and "#[j <= i] Q[1]" in shown[1]
    assert [x.name for x in result.report.parts] == ["M.1", "M.2"]


def test_nested_and_equal_counts_get_expressions_that_tell_them_apart():
    lines = [
        "A.1[s] := #[j = i - 1] Q[s] for s in Sigma",
        "A.2[s] := #[j <= i] (A.1[s] >= 1) for s in Sigma",
        "B.1 := #[j <= i] Q[a]",
        "C.1 := #[j <= i] Q[a]",
    ]
    parts = [StepRecord(name=x[:3], definition=x, verdict="partial", reason="") for x in lines]
    names = expressions(parts)
    assert names["A.2"] == "#[j <= i] ((#[j = i - 1] Q[s]) >= 1)"
    assert (names["B.1"], names["C.1"]) == ("#[j <= i] Q[a] in B", "#[j <= i] Q[a] in C")
    assert in_words("Of A.1, 0.1 and A.10.", names) == "Of (#[j = i - 1] Q[s]), 0.1 and A.10."


def test_many_sites_are_counted_or_all_named():
    sites = ["embed.pos", "L0H1", "L0MLP", "L2H0.kv", "L2H11"]
    assert counted(sites) == "embed.pos, 3 heads, 1 MLP in L0–L2"
    assert by_layer(sites) == ["embed.pos", "L0: H1 MLP", "L2: H0.kv H11"]


@pytest.mark.parametrize(("layers", "heads"), [(1, 2), (4, 4), (12, 12)])
def test_figures_fit_a_column_and_hide_no_head(analysed, layers, heads):
    report = widened(analysed("bin_majority").report, layers, heads)
    report.attention_pictures = report.probes = []
    figures = draw_all(report)
    for name, figure in figures.items():
        figure.draw_without_rendering()
        box, texts = figure.get_tightbbox(), [x for x in figure.findobj(Text) if x.get_text()]
        assert box.x0 > -0.02 and box.x1 < COLUMN + 0.02, name
        assert min(x.get_fontsize() for x in texts) >= 6, name
        assert not any(re.search(r"\d+ more", x.get_text()) for x in texts), name
    named = " ".join(x.get_text() for x in figures["circuit"].axes[0].texts)
    assert len(re.findall(r"H\d+", named)) == layers * heads


def test_the_viewer_lists_no_minor_head_in_place_of_a_greater_one(analysed):
    report = analysed("bin_majority").report.model_copy(deep=True)
    report.steps[0].shapley = {"L0H0": 0.7, "L0H1": 0.5, "L0H2": 0.1, "L0H3": -0.6, "L0H4": 0.3}
    report.examples[0].attention = {x: [] for x in ("L0H0", "L0H1", "L0H2", "L0H3")}
    step = viewer.data(report)["steps"][0]
    assert [x["site"] for x in step["heads"]] == ["L0H0", "L0H1", "L0H3"]
    assert step["otherHeads"] == 2


def test_a_failed_description_is_said_only_of_the_heads_that_were_tried(analysed):
    report = analysed("bin_majority").report.model_copy(deep=True)
    report.verdict, report.heads = "inconclusive", report.heads[:1]
    report.heads[0].reads = "not described"
    assert answers(report)[0][1].endswith(f"the heads that were tried: {report.heads[0].site}.")


def test_the_table_of_steps_is_worded(analysed):
    table = paper_tables(widened(analysed("bin_majority").report, 4, 4))["steps"]
    assert table.headers == ["Step", "Verdict", "Where", "IIA [95%]", "Chance", "Control", "Pairs"]
    names, _, where, score, *_ = table.rows[0]
    assert names == "C_1, C_0" and where.startswith("16 heads in L0–L3")
    assert re.fullmatch(r"\d\.\d\d \[\d\.\d\d, \d\.\d\d\]", score)


def test_latex_is_ascii_whatever_the_names():
    assert escaped("φ_1 Δé 深") == r"\ensuremath{\phi}\_1 \ensuremath{\Delta}\'{e} {[}U+6DF1{]}"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex")
@pytest.mark.parametrize("columns", ["onecolumn", "twocolumn"])
def test_the_tables_compile_and_fit_the_page(columns, tmp_path):
    tables = {"odd": PaperTable("100% {", ["a_b", "φ"], [['*[x] \\input{y} ^~&#$"', "1"]] * 2)}
    for name in ("brackets", "unique_copy"):
        report = cm.Alignment.load(ROOT / f"analyses/results/report_{name}.json").report
        tables |= {f"{name}-{x}": y for x, y in paper_tables(report).items()}
    texts = [to_latex(x, name).decode("ascii") for name, x in tables.items()]
    # LaTeX has no table of several pages in two columns.
    texts = [x for x in texts if columns == "onecolumn" or "longtable" not in x]
    start = rf"\documentclass[{columns}]{{article}}\usepackage{{booktabs,longtable}}"
    start += r"\setlength{\textwidth}{5.5in}\begin{document}"
    (tmp_path / "paper.tex").write_text("\\clearpage\n".join([start, *texts, r"\end{document}"]))
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and len(texts) > 10, done.stdout
    assert "Overfull" not in done.stdout
