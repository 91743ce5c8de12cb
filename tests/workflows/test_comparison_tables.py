"""Pooling over seeds and the output formats of `compare`, on runs with known errors."""

import io
import itertools
import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import yaml
from cli_process import SLOW_PACKAGES, run_cli
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

from echo_lightning import workflows
from echo_lightning.errors import UserError
from echo_lightning.evaluation.bootstrap import compute_scores, save_resamples
from echo_lightning.evaluation.ef import EF
from echo_lightning.evaluation.reporting import markup
from echo_lightning.evaluation.subgroups import compute_subgroups, flatten_scores

RELEASED_COLUMNS = [
    *("metric", "run", "data", "value", "low", "high", "baseline"),
    *("difference", "difference_low", "difference_high", "against"),
]
SPECIAL_TEXT = '[a] 50% & $x_1^2$ #{~} \\end{table} <b>|*c* _d_ "é" 北\n--'
MAE = EF.monitor("ef_mae")


def get_statistics(scores):
    return {name: score.statistics for name, score in scores.items()}


@pytest.fixture
def write_run(tmp_path):
    """A function that writes a run whose studies have the absolute EF errors `errors`."""
    run_indices = itertools.count()

    def write_run(errors, seed=0, sites=None, metrics=(MAE,), prefix="s", baseline=7, **settings):
        index = next(run_indices)
        directory = tmp_path / f"run{index}"
        directory.mkdir()
        ids = [f"{prefix}{study_index}" for study_index in range(len(errors))]
        rows = pd.DataFrame({"id": ids, "patient": ids, "ef": np.add(50.0, errors)})
        rows = rows.assign(ef_true=50.0, ef_baseline=50.0 + baseline)
        task = replace(EF, metrics=metrics)
        scores = compute_scores(task, rows)
        summary = {"n": len(rows), "synthetic": True, "metrics": get_statistics(scores)}
        summary |= {"paper": "net", "dataset": "camus", "split": "test"}
        if sites:  # otherwise the files are those of a release without subgroups
            subgroups, _ = compute_subgroups(task, rows.assign(**{"subgroup.site": sites}))
            entries = {
                subgroup.label: {
                    "n": subgroup.study_count,
                    "metrics": get_statistics(subgroup.scores),
                }
                for subgroup in subgroups["site"]
            }
            summary["subgroups"] = {"site": entries}
            scores |= flatten_scores(subgroups)
        config = {
            "seed_everything": seed,
            "trainer": {"default_root_dir": str(directory), "devices": index + 1},
            "model": {"class_path": "package.Net", "init_args": {"lr": 0.1} | settings},
            "data": {"init_args": {"split_from": str(directory / "patients.csv")}},
        }
        (directory / "config.yaml").write_text(yaml.safe_dump(config))
        (directory / "metrics.json").write_text(json.dumps(summary))
        save_resamples(scores, directory)
        return directory

    return write_run


@pytest.fixture
def seed_runs(write_run):
    """Two settings of three seeds each, with mean errors 2, 3, 4 and 3, 5, 7."""
    first_group = [write_run([1 + seed, 3 + seed], seed) for seed in range(3)]
    second_group = [write_run([1 + 2 * seed, 5 + 2 * seed], seed, lr=0.2) for seed in range(3)]
    return first_group + second_group


def test_seeds_are_pooled_and_groups_are_paired(seed_runs, capsys):
    table = workflows.compare(*seed_runs)

    assert list(table)[: len(RELEASED_COLUMNS)] == RELEASED_COLUMNS
    assert table.name.tolist() == ["Net (lr=0.1)", "Net (lr=0.2)"]
    # With two patients, an interval spans their two means over the seeds.
    actual = table[["value", "std", "run_count", "low", "high", "baseline"]].to_numpy()
    np.testing.assert_allclose(actual, [[3, 1, 3, 2, 4, 7], [5, 2, 3, 3, 7, 7]])
    actual = table.loc[1, ["difference", "difference_low", "difference_high"]].tolist()
    assert actual == pytest.approx([2, 1, 3])
    assert table.against[1] == str(seed_runs[0])
    assert "5.000 ± 2.000 (3.000 to 7.000)" in capsys.readouterr().out


def test_equal_seeds_other_studies_and_missing_configs_are_not_pooled(write_run):
    runs = [write_run([1, 3]), write_run([2, 4]), write_run([1, 3], seed=1, prefix="other")]
    runs.append(write_run([1, 3], seed=2))
    (runs[-1] / "config.yaml").unlink()

    table = workflows.compare(*runs)
    assert table.name.tolist() == ["Net #1", "Net #2", "Net #3", "net"]
    assert table.against.notna().tolist() == [False, True, False, True]


def test_metric_on_different_studies_per_seed_has_no_interval(write_run):
    metrics = (MAE, MAE.create_subset_metric("ef", "predicted studies"))
    runs = [write_run([1, 3, 5], 0, metrics=metrics), write_run([1, 3, np.nan], 1, metrics=metrics)]
    table = workflows.compare(*runs)
    assert table.value[1] == pytest.approx(2.5)
    assert table.low.notna().tolist() == [True, False]


def test_metric_of_some_seeds_states_their_number(write_run, capsys):
    runs = [write_run([1, 3], 0, metrics=(MAE, EF.monitor("ef_rmse"))), write_run([1, 3], 1)]
    assert workflows.compare(*runs, format="markdown").run_count.tolist() == [2, 1]
    assert "1 of 2 seeds" in capsys.readouterr().out


def test_markdown_has_models_baseline_and_differences(seed_runs, capsys):
    workflows.compare(*seed_runs, format="markdown")
    lines = capsys.readouterr().out.splitlines()
    assert "(synthetic)" in lines[0]
    assert lines[2] == "| Metric | Net (lr=0.1), 3 seeds | Net (lr=0.2), 3 seeds | Baseline |"
    assert lines[4] == "| ef_mae | 3.000 ± 1.000 | 5.000 ± 2.000 | 7.000 |"
    assert lines[-3] == "| Metric | Net (lr=0.2) minus Net (lr=0.1) |"
    assert lines[-1] == "| ef_mae | 2.000 (1.000 to 3.000) |"


def test_different_baselines_get_separate_columns(write_run, capsys):
    workflows.compare(write_run([1, 3]), write_run([1, 3], baseline=9, lr=0.2), format="markdown")
    output = capsys.readouterr().out
    assert "| Baseline of Net (lr=0.1) | Baseline of Net (lr=0.2) |" in output
    assert "| 7.000 | 9.000 |" in output


def test_by_pools_and_pairs_each_subgroup(write_run, capsys):
    sites = ["=a", "=a", "b", "b"]
    runs = [write_run([1, 3, 10, 20], 0, sites), write_run([3, 5, 20, 30], 1, sites)]
    runs += [write_run([2, 6, 10, 20], 0, sites, lr=0.2), write_run([1, 1, 1, 1], lr=0.3)]
    table = workflows.compare(*runs, by="site", format="csv")

    assert table.subgroup.tolist() == ["=a", "=a", "b", "b"]
    assert table.n.tolist() == [2] * 4
    assert table.value.tolist() == pytest.approx([3, 4, 20, 15])
    assert table.difference_low[[1, 3]].tolist() == pytest.approx([0, -5])
    assert table.difference_high[[1, 3]].tolist() == pytest.approx([2, -5])
    output = capsys.readouterr()
    assert f"{runs[3]} has no metrics by 'site'" in output.err
    assert pd.read_csv(io.StringIO(output.out)).subgroup.tolist() == ["'=a", "'=a", "b", "b"]


@pytest.mark.parametrize("format", ["table", "csv", "markdown", "latex"])
def test_out_receives_the_printed_text(format, seed_runs, tmp_path, capsys):
    workflows.compare(*seed_runs, format=format)
    expected = capsys.readouterr().out
    output_path = tmp_path / "tables" / "results"
    workflows.compare(*seed_runs, format=format, out=output_path)
    assert output_path.read_text("utf-8") == expected
    assert not capsys.readouterr().out


def test_invalid_arguments_raise_user_errors(write_run, tmp_path):
    run = write_run([1, 3], sites=["a", "b"])
    with pytest.raises(UserError, match=r"format must be one of .* got 'pdf'"):
        workflows.compare(run, format="pdf")
    with pytest.raises(UserError, match="by 'sex'; available: site"):
        workflows.compare(run, by="sex")
    with pytest.raises(UserError, match="out must be a file"):
        workflows.compare(run, out=tmp_path)
    (run / "metrics.json").write_text("{")
    with pytest.raises(UserError, match=r"invalid metrics.json"):
        workflows.compare(run)


def test_markdown_renders_special_characters_as_text():
    cells = pd.DataFrame({SPECIAL_TEXT: ["1"]}, index=pd.Index(["ef_mae"], name="Metric"))
    text = markup.render_markdown(markup.TextTable("Caption", cells))
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    actual = [(child.type, child.content) for token in tokens for child in token.children or ()]
    expected = ["Caption", "Metric", SPECIAL_TEXT.replace("\n", " "), "ef_mae", "1"]
    assert actual == [("text", content) for content in expected]


def test_latex_escapes_special_characters():
    actual = markup.escape_latex("[5% & $\\x{}\né北 -1--")
    expected = r"{[}5\% \& \$\textbackslash{}x\{\} é(U+5317)\allowbreak{} $-$1-{}-"
    assert actual == expected


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_latex_of_three_seeds_compiles_and_fits_the_page(write_run, tmp_path):
    metrics = tuple(replace(MAE, name=f"assd_myo_{index}") for index in range(55))
    sites = [SPECIAL_TEXT, SPECIAL_TEXT]
    runs = [write_run([1 + seed, 3], seed, sites, metrics, backbone="a_b&c%") for seed in range(3)]
    runs.append(write_run([2, 5], metrics=metrics, backbone="resnet18"))
    workflows.compare(*runs, format="latex", out=tmp_path / "all.tex")
    workflows.compare(*runs, format="latex", by="site", out=tmp_path / "sites.tex")
    assert (tmp_path / "all.tex").read_text("utf-8").count(r"\begin{table}") == 2
    characters = markup.escape_latex(" ".join(map(chr, range(0x250))))
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,tabularx}\begin{document}"
        rf"\input{{all}}\input{{sites}}\raggedright {characters}\end{{document}}",
        "utf-8",
    )

    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    log = result.stdout.decode(errors="replace")
    assert result.returncode == 0, log
    assert "Overfull" not in log
    assert "Float too large" not in log


def test_models_trained_on_different_datasets_are_not_pooled(write_run):
    directories = [write_run([1, 3], seed) for seed in range(2)]
    for directory, dataset in zip(directories, ("unity", "manifest"), strict=True):
        summary = json.loads((directory / "metrics.json").read_text())
        summary["run"] = {"Trained on": dataset}
        (directory / "metrics.json").write_text(json.dumps(summary))

    table = workflows.compare(*directories)
    assert table.name.tolist() == ["Net (trained_on=unity)", "Net (trained_on=manifest)"]


@pytest.mark.parametrize("format", ["table", "csv", "markdown", "latex"])
def test_compare_command_avoids_slow_imports(write_run, capsys, format):
    runs = [
        write_run(np.add([1, 2, 4, 8], seed + lr), seed=seed, sites=list("aabb"), lr=lr)
        for lr in (0.1, 0.5)
        for seed in (0, 1)
    ]
    result, modules = run_cli("compare", *runs, "--by", "site", "--format", format)
    table = workflows.compare(*runs, by="site", format=format)
    assert table["difference"].dropna().tolist() == pytest.approx([0.4, 0.4])
    assert result.stdout == capsys.readouterr().out
    assert not modules & SLOW_PACKAGES


def test_plot_has_a_line_over_the_labeled_fraction_for_each_setting(
    write_run, tmp_path, monkeypatch
):
    runs = []
    for fraction, epochs, error in ((1.0, 0, 3), (0.1, 0, 9), (0.1, 5, 4), (1.0, 5, 2)):
        runs.append(write_run([error] * 5, pretrain_epochs=epochs))
        config = yaml.safe_load((runs[-1] / "config.yaml").read_text())
        config["data"]["init_args"]["labelled_fraction"] = fraction
        (runs[-1] / "config.yaml").write_text(yaml.safe_dump(config))
    workflows.compare(*runs, plot=tmp_path / "figures" / "labels.svg")
    assert "<svg" in (tmp_path / "figures" / "labels.svg").read_text()

    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    workflows.compare(*runs, plot=tmp_path / "labels.png")
    assert {line.get_label(): line.get_xydata().tolist() for line in figures[0].axes[0].lines} == {
        "Net (pretrain_epochs=0)": [[0.1, 9], [1, 3]],
        "Net (pretrain_epochs=5)": [[0.1, 4], [1, 2]],
        "Baseline": [[0.1, 7], [1, 7]],
    }
    with pytest.raises(
        UserError, match=r"several values of --data.labelled_fraction, got only 0.1"
    ):
        workflows.compare(*runs[1:3], plot=tmp_path / "labels.png")
    with pytest.raises(UserError, match="plot must end in"):
        workflows.compare(*runs, plot=tmp_path / "labels.csv")
