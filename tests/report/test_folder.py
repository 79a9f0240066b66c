import json

import matplotlib
from matplotlib.figure import Figure

from circuitmatch.alignment import Report
from circuitmatch.report import render_summary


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


def test_names_stay_text_in_html(analysed):
    report = analysed("bin_majority").report.model_copy(update={"notes": ["<bos>"]})
    page = render_summary(report)
    assert "&lt;bos&gt;" in page and "<bos>" not in page


def test_plots_draw_on_the_axes_given_and_change_no_setting(analysed):
    result, before = analysed("bin_majority"), dict(matplotlib.rcParams)
    one, two, three = Figure().subplots(3)
    result.plot_alignment(one), result.plot_lengths(two), result.plot_probes("C_1", ax=three)
    assert one.images and two.lines and three.lines
    assert dict(matplotlib.rcParams) == before
