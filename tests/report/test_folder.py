import io
import json
import shlex
from xml.etree import ElementTree

import matplotlib
import pytest
from matplotlib.figure import Figure

import circuitmatch as cm
from circuitmatch.plots.circuit import plot_circuit
from circuitmatch.records.report import Report
from circuitmatch.report.tables import tables


def test_the_folder_has_the_fixed_keys_and_the_same_bytes_each_time(analysed, tmp_path):
    result = analysed("bin_majority")
    contents = []
    for folder in (tmp_path / "one", tmp_path / "two"):
        result.save(folder)
        contents.append({path.name: path.read_bytes() for path in folder.rglob("*.*")})
    assert contents[0] == contents[1]
    assert {"report.html", "alignment.png", "probes.pdf", "lengths.png"} <= contents[0].keys()
    report = json.loads(contents[0]["report.json"])
    assert (report["format"], report["verdict"]) == (1, "implements")
    assert report["behaviour"]["agreement"] > 0.99
    assert [step["name"] for step in report["steps"]] == ["C_1", "C_0", "M"]
    assert report["steps"][0].keys() >= {"verdict", "sites", "score", "interval"}
    assert report["scores"][0].keys() >= {"steps", "sites", "score", "control", "pairs"}
    assert report["probes"][0].keys() >= {"step", "site", "encoding", "score", "control"}
    assert Report.model_validate(report).model_dump_json() == result.report.model_dump_json()


def test_names_stay_text_everywhere(analysed, tmp_path):
    text = analysed("bin_majority").report.model_dump_json()
    text = text.replace("C_1", "_{$^$<bos>}").replace("C_0", "=1+1")
    result = cm.Alignment(Report.model_validate_json(text))
    result.save(tmp_path)
    page, latex, csv = (
        (tmp_path / x).read_text() for x in ("report.html", "tables/steps.tex", "tables/steps.csv")
    )
    assert "&lt;bos&gt;" in page and "<bos>" not in page
    assert r"\_\{\$\textasciicircum{}\$\textless{}bos\textgreater{}\}" in latex
    assert "\n'=1+1," in csv
    figure, svg = Figure(), io.StringIO()
    legend = result.plot_lengths(figure.subplots()).get_legend()
    assert any("_{$^$<bos>}" in x.get_text() for x in legend.get_texts())
    figure.savefig(svg, format="svg")
    assert ElementTree.fromstring(svg.getvalue()).tag.endswith("svg")


@pytest.mark.usefixtures("unrendered")
def test_the_recorded_command_repeats_the_report(analysed, cli, tmp_path):
    report = analysed("bin_majority").report
    assert cli(*shlex.split(report.command)[1:], "--out", tmp_path, "--device", "cpu")[0] == 0
    assert cm.Alignment.load(tmp_path).report.model_dump_json() == report.model_dump_json()


def test_plots_draw_on_the_axes_given_and_change_no_setting(analysed):
    result, before = analysed("bin_majority"), dict(matplotlib.rcParams)
    one, two, three = Figure().subplots(3)
    result.plot_alignment(one), result.plot_lengths(two), result.plot_probes("C_1", ax=three)
    assert one.images and two.lines and three.lines
    assert dict(matplotlib.rcParams) == before


def test_figure_and_table_show_the_score_of_a_group_as_the_groups(analysed):
    result = analysed("bin_majority")
    ax = result.plot_alignment(Figure().subplots(), sites=["L0H0"])
    rows = [x.get_text() for x in ax.get_yticklabels()]
    shown = {rows[round(x.get_position()[1])]: x.get_text() for x in ax.texts}
    scores = result.scores.query("site == 'L0H0'").set_index("step").score
    assert shown["C_1"] == f"{scores['C_1']:.2f}" != shown["C_1, C_0"]
    assert tables(result.report)["steps"].tested_with.tolist()[:2] == ["C_0", "C_1"]
    with pytest.raises(cm.CircuitMatchError, match="L0MLP"):
        result.plot_alignment(ax, sites=["L9H9"])


def test_the_circuit_draws_a_step_above_those_that_it_reads(analysed):
    result = analysed("bin_majority")
    report = result.report.model_copy(deep=True)
    # The sites of learned locations overlap, so their depths need not follow the program.
    places = [["L1H0"], ["L1H1"], ["L0MLP", "L1H0", "L0H0"]]
    for step, sites in zip(report.steps, places, strict=True):
        step.sites = step.tested_at = sites
    ax = plot_circuit(report, Figure().subplots())
    rows = {x.get_text().split("\n")[0]: x.get_position()[1] for x in ax.texts}
    assert rows["C_1"] == rows["C_0"] < rows["M"]
