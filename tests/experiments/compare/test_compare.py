"""Statistics are checked on folders of hand-made tables, and whatever needs images on real evaluations."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pypdfium2
import pytest
from phantoms import QUICK, lesion, read_rows, save, scan, write_cohort, write_rows
from photos import write_set
from PIL import Image
from scipy import stats

import uad_lightning as uad
from uad_lightning import UserError
from uad_lightning.cli import main
from uad_lightning.experiments.compare import report as reports
from uad_lightning.experiments.compare.tables import MEASURES
from uad_lightning.experiments.latex import escape

IDS = [f"p{index:02d}" for index in range(12)]
BASE = np.linspace(0.1, 0.5, 12) ** 2


@pytest.fixture
def undrawn(monkeypatch):
    """Figures take most of a comparison's time."""
    monkeypatch.setattr(reports, "write_figures", lambda *_: [])


def fake(folder, values, ids=IDS, seed=0, setting=1, blind=0.02, **cells):
    """A run whose default detector has the AU PR `values`. An id may be `participant session`."""
    (folder / "evaluation").mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format": 1, "finished": True}))
    config = {"seed": seed, "model": {"setting": setting}, "tracker": {"name": folder.name}}
    (folder / "config.yaml").write_text(json.dumps(config))
    (folder / "evaluation/results.json").write_text(json.dumps({"format": 1, "kind": "evaluation", "labels": "x"}))
    rows = []
    for name, value in zip(ids, values, strict=True):
        participant, _, session = name.partition(" ")
        about = {"participant_id": participant, "session_id": session or "n/a", "group": "patient"}
        about |= {"site": "NA" if participant < "p05" else "south", "flagged": "true", "prevalence": 0.01} | cells
        rows += [about | {"detector": "default", "aupr": value}, about | {"detector": "blind", "aupr": blind}]
    write_rows(folder / "evaluation/metrics.tsv", rows)
    return folder


def study(folder, *runs):
    write_rows(
        folder / "runs.tsv",
        [dict(zip(("method", "seed", "fold", "status", "folder"), run, strict=True)) for run in runs],
    )
    return folder


def summary(out, metric="aupr", scope="overall", stratum="n/a"):
    lines = read_rows(out / "summary.tsv")
    return {
        one["name"]: one for one in lines if (one["metric"], one["scope"], one["stratum"]) == (metric, scope, stratum)
    }


def compared(runs, out, **options):
    return " ".join(uad.compare(runs, out, **options).read_text().split())


@pytest.mark.usefixtures("undrawn")
class TestTables:
    def test_seeds_and_sessions_are_averaged_within_participants(self, tmp_path):
        ids, out = ["p00 a", "p00 b", "sub-p00 c", "p01 a"], tmp_path / "out"
        runs = [
            fake(tmp_path / "net-0", [0.1, 0.2, 0.3, 0.6], ids),
            fake(tmp_path / "net-1", [0.3, "n/a", 0.5, 0.8], ids, seed=1),
        ]
        page = compared([*runs, runs[0] / "evaluation"], out)
        lines = summary(out)
        assert list(lines) == ["net", "blind", "chance"]
        assert (lines["net"]["participants"], lines["net"]["seeds"]) == ("2", "2")
        found = [float(lines["net"][name]) for name in ("mean", "std", "seed_std")]
        assert found == pytest.approx([0.5, np.std([0.3, 0.7], ddof=1), np.std([0.4, 0.6], ddof=1)])
        assert float(lines["chance"]["mean"]) == 0.01
        assert "with 2, no paired test of AU PR can be significant" in page
        assert "Too few participants for Kruskal-Wallis" in page

    def test_a_cell_of_fewer_participants_says_so_in_latex_as_on_the_page(self, tmp_path):
        runs = [fake(tmp_path / "all", BASE), fake(tmp_path / "few", [*BASE[:3], *["n/a"] * 9], setting=2)]
        assert "(n = 3)" in compared(runs, tmp_path / "out")
        for name in ("voxels.tex", "voxels_ci.tex"):
            rows = {line.split(" &")[0]: line for line in (tmp_path / "out/latex" / name).read_text().splitlines()}
            assert "$n = 12$" in rows[""]
            assert "($n = 3$)" in rows["few"]
            assert "n =" not in rows["all"]

    def test_tests_and_sites_agree_with_scipy(self, tmp_path):
        rng, out = np.random.default_rng(0), tmp_path / "out"
        values = {"a": BASE.round(4), "b": (BASE + rng.normal(0.02, 0.03, 12)).round(6), "c": (0.9 - BASE / 9).round(4)}
        page = compared([fake(tmp_path / name, own, setting=name) for name, own in values.items()], out)
        values["blind"] = np.full(12, 0.02)
        assert "Too few" not in page
        pairs = [line for line in read_rows(out / "paired.tsv") if line["metric"] == "aupr"]
        assert len(pairs) == 6
        for line in pairs:
            first, second = values[line["first"]], values[line["second"]]
            assert float(line["p"]) == pytest.approx(stats.wilcoxon(first, second, method="exact").pvalue)
            assert float(line["difference"]) == pytest.approx((first - second).mean())
        assert min(float(line["p_holm"]) for line in pairs) == pytest.approx(6 * 2 / 2**12)
        line = read_rows(out / "kruskal_dunn.tsv")[0]
        assert (line["best"], float(line["kruskal_p"])) == ("c", pytest.approx(stats.kruskal(*values.values()).pvalue))
        dunn = pytest.importorskip("scikit_posthocs").posthoc_dunn(list(values.values()), p_adjust="bonferroni")[3]
        leading = [name for name, line in summary(out).items() if line["leading"] == "true"]
        assert leading == [name for name, p in zip(values, dunn, strict=True) if p >= 0.01] == ["b", "c"]
        assert float(summary(out, scope="site", stratum="NA")["a"]["mean"]) == pytest.approx(values["a"][:5].mean())
        assert rf"c & \textbf{{{values['c'].mean():.3f}}} $\pm$" in (out / "latex/voxels.tex").read_text()
        assert rf"b & {values['b'].mean():.3f}$^\dagger$ $\pm$" in (out / "latex/voxels.tex").read_text()
        assert f'<span class="leading">{values["c"].mean():.3f}</span> ' in page
        assert f"<span>{values['b'].mean():.3f}</span>†" in page
        assert "c & a & 12 & 0.7" in (out / "latex/paired.tex").read_text()
        assert "covers all 6 pairs" in (out / "latex/paired.tex").read_text()

        uad.compare([tmp_path / name for name in "abc"], out, reference="a")
        pairs = [line for line in read_rows(out / "paired.tsv") if line["metric"] == "aupr"]
        assert [(line["first"], line["second"]) for line in pairs] == [("b", "a"), ("c", "a"), ("blind", "a")]
        assert float(pairs[1]["p_holm"]) == pytest.approx(3 * 2 / 2**12)

    def test_equal_means_are_all_the_best(self, tmp_path):
        values = {"a": BASE + 0.5, "b": BASE[::-1] + 0.5, "c": BASE + 0.49}
        uad.compare([fake(tmp_path / name, own, setting=name) for name, own in values.items()], tmp_path / "out")
        assert [name for name, line in summary(tmp_path / "out").items() if line["best"] == "true"] == ["a", "b"]

    def test_blind_is_not_the_best_for_finding_nothing(self, tmp_path):
        for name, count in {"a": 1, "b": 5}.items():
            path = fake(tmp_path / name, BASE, setting=name) / "evaluation/metrics.tsv"
            write_rows(
                path, [row | {"false_clusters": count * (row["detector"] != "blind")} for row in read_rows(path)]
            )
        uad.compare([tmp_path / "a", tmp_path / "b"], tmp_path / "out")
        lines = summary(tmp_path / "out", "false_clusters")
        assert {name: line["best"] for name, line in lines.items()} == {"a": "true", "b": "false", "blind": "false"}

    @pytest.mark.parametrize(
        ("metric", "values"), [("hd95_mm", (2, 10, 40)), ("lesion_precision", (1, 0.5, 0.1))], ids=["hd95", "precision"]
    )
    def test_a_mean_over_only_the_easy_patients_is_not_the_best(self, tmp_path, metric, values):
        for name, count, value in zip(("shy", "good", "poor"), (8, 12, 12), values, strict=True):
            path = fake(tmp_path / name, BASE, setting=name) / "evaluation/metrics.tsv"
            rows = [row for row in read_rows(path) if row["detector"] == "default"]
            write_rows(path, [row | {metric: value if n < count else "n/a"} for n, row in enumerate(rows)])
        page = compared([tmp_path / name for name in ("shy", "good", "poor")], tmp_path / "out", metric=metric)
        marked = [name for name, line in summary(tmp_path / "out", metric).items() if line["leading"] == "true"]
        assert marked == ["good"]
        assert "(n = 8)" in page

    def test_fewer_false_clusters_are_better(self, tmp_path):
        runs = [fake(tmp_path / name, BASE, setting=n, false_clusters=n) for name, n in (("many", 9), ("few", 1))]
        uad.compare(runs, tmp_path / "out")
        lines = summary(tmp_path / "out", "false_clusters")
        assert (lines["few"]["leading"], lines["many"]["leading"]) == ("true", "false")

    def test_runs_that_finished_after_their_study_left_are_compared(self, tmp_path):
        fake(tmp_path / "a", BASE)
        (fake(tmp_path / "b", BASE) / "run.json").write_text(json.dumps({"format": 1, "finished": False}))
        study(tmp_path, ("a", 0, "n/a", "queued", "a"), ("b", 0, "n/a", "running", "b"))
        assert "b (running)" in compared([tmp_path], tmp_path / "out")
        assert list(summary(tmp_path / "out")) == ["a", "blind", "chance"]

    def test_a_study_keeps_its_failures_in_sight_and_folds_add_up(self, tmp_path):
        for name, part in (("a0", np.s_[:6]), ("a1", np.s_[6:]), ("b0", np.s_[:6])):
            fake(tmp_path / name, BASE[part], IDS[part])
        runs = [("b", 0, 0, "finished", "b0"), ("b", 0, 1, "failed", "b1"), ("c", 0, 0, "finished", "gone")]
        study(tmp_path, *runs, ("a", 0, 0, "finished", "a0"), ("a", 0, 1, "finished", "a1"))
        page, out = compared([tmp_path], tmp_path / "comparison"), tmp_path / "comparison"
        assert {name: line["participants"] for name, line in summary(out).items()} == {
            "b": "6", "a": "12", "blind": "12", "chance": "n/a"
        }  # fmt: skip
        assert "b (failed), c (missing)" in page
        assert "A fold is missing from b" in page
        assert read_rows(out / "paired.tsv")[0]["participants"] == "6"
        uad.compare([tmp_path, fake(tmp_path / "whole", BASE)], out)
        with pytest.raises(UserError, match="it lacks p00"):
            uad.compare([tmp_path, fake(tmp_path / "part", BASE[1:], IDS[1:])], out)

    def test_a_study_with_no_results_still_has_a_page(self, tmp_path):
        assert "a (pending)" in compared([study(tmp_path, ("a", 0, "n/a", "pending", "a"))], tmp_path / "out")

    def test_a_method_without_maps_is_undefined_and_never_zero(self, tmp_path):
        runs = [fake(tmp_path / "maps", BASE), fake(tmp_path / "verdicts", ["n/a"] * 12, setting=2)]
        uad.compare(runs, out := tmp_path / "out")
        line = summary(out)["verdicts"]
        assert [line[name] for name in ("participants", "mean", "ci_low")] == ["0", "n/a", "n/a"]
        assert summary(out, "patients_flagged")["verdicts"]["mean"] == "1"
        assert not [
            line for line in read_rows(out / "paired.tsv") if line["metric"] == "aupr" and "verdicts" in line.values()
        ]

    @pytest.mark.parametrize(
        ("runs", "names"),
        [
            ({"net/seed-0": (0, 1), "net/seed-1": (1, 1), "other/seed-0": (0, 2)}, ["net", "other"]),
            ({"net_s3": (3, 1), "net_s4": (4, 1), "net-0": (0, 2)}, ["net", "net-0"]),
            ({"x/run": (0, 1), "y/run": (0, 2)}, ["x/run", "y/run"]),
            ({"first": (0, 1), "copy": (0, 1)}, ["first", "copy"]),
            ({"blind": (0, 1), "chance": (0, 2)}, ["blind (2)", "chance (2)"]),
        ],
    )
    def test_loose_runs_are_grouped_and_named(self, tmp_path, runs, names):
        folders = [fake(tmp_path / name, BASE, seed=seed, setting=setting) for name, (seed, setting) in runs.items()]
        uad.compare(folders, tmp_path / "out")
        assert list(summary(tmp_path / "out")) == [*names, "blind", "chance"]

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"ids": [*IDS[1:], "new"]}, "it also has new; it lacks p00"),
            ({"prevalence": 0.011}, "other lesion masks.* for p00, p01, p02, p03, p04 and 7 more"),
            ({"group": "control"}, "another group"),
        ],
    )
    def test_other_subjects_are_refused(self, tmp_path, change, message):
        with pytest.raises(UserError, match=message):
            uad.compare([fake(tmp_path / "a", BASE), fake(tmp_path / "b", BASE, **change)], tmp_path / "out")
        assert not (tmp_path / "out").exists()

    def test_mistakes_name_their_remedy(self, tmp_path):
        run, out = fake(tmp_path / "a", BASE), tmp_path / "out"
        for options, message in (
            ({"metric": "au_pr"}, "Did you mean aupr"),
            ({"reference": "blnd"}, "Did you mean blind"),
            ({"show": ["p1"]}, "--show"),
        ):
            with pytest.raises(UserError, match=message):
                uad.compare([run], out, **options)
        shutil.rmtree(run / "evaluation")
        with pytest.raises(UserError, match=r"(?s)3 faults.*uad evaluate.*not a folder.*has no run\.json"):
            uad.compare([run, tmp_path / "absent", tmp_path], out)

    def test_it_replaces_only_its_own_files(self, tmp_path):
        run, out = fake(tmp_path / "a", BASE, psnr=30), tmp_path / "out"
        before = (run / "evaluation/metrics.tsv").read_bytes()
        (run / "evaluation/report.html").write_text("theirs")
        with pytest.raises(UserError, match="not written by this command"):
            uad.compare([run], run / "evaluation")
        assert (run / "evaluation/metrics.tsv").read_bytes() == before
        uad.compare([run], out)
        (out / "latex/notes.tex").write_text("mine")
        assert (out / "latex/reconstructions.tex").exists()
        uad.compare([fake(tmp_path / "b", BASE)], out)
        assert not (out / "latex/reconstructions.tex").exists()
        assert (out / "latex/notes.tex").read_text() == "mine"
        for name, message in (("latex/voxels.tex", "has been edited"), ("latex/reconstructions.tex", "not written")):
            (out / name).write_text("mine")
            with pytest.raises(UserError, match=message):
                uad.compare([run], out)
            assert (out / name).read_text() == "mine"
            (out / name).unlink()

    def test_an_interrupted_comparison_can_be_repeated(self, tmp_path, monkeypatch):
        runs, out = [fake(tmp_path / name, BASE) for name in "ab"], tmp_path / "out"
        uad.compare(runs[:1], out)
        replace = type(out).replace

        def failing(path, target):
            if target == out / "participants.tsv":
                raise KeyboardInterrupt
            return replace(path, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(type(out), "replace", failing)
            uad.compare(runs, out)
        uad.compare(runs, out)
        assert {line["name"] for line in read_rows(out / "participants.tsv")} == {"a", "b", "blind"}


def test_latex_keeps_names_as_text():
    assert escape("a_b & 5% \\input{x}\n\n[1]") == r"a\_b \& 5\% \textbackslash{}input\{x\} {[}1{]}"


def test_names_stay_text_in_every_file(tmp_path):
    name = "=<b>$\\frac{$_&"
    fake(tmp_path / "a", BASE, site=name)
    page = compared([study(tmp_path, (name, 0, "n/a", "finished", "a"))], out := tmp_path / "out")
    assert name not in page
    assert "=&lt;b&gt;$" in page
    assert f"'{name}" in summary(out)
    assert name not in (out / "latex/site.tex").read_text()
    assert (out / "figures/metrics.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs Debian's texlive-latex-recommended")
def test_the_latex_tables_compile_and_print_names_as_they_are(tmp_path):
    names = ["[1] a_b & 5% #x", "*\\input{x} $~^<>|", "β-VAE, Σ ≥ 2 µm at Pitié"]
    cells = dict.fromkeys(MEASURES, 0.0004) | {"site": names[0], "disease": names[1], "severity": 0.3}
    for index, values in enumerate((BASE, BASE / 2, [*BASE[:3], *["n/a"] * 9])):
        fake(tmp_path / f"run{index}", values, setting=index, **cells)
    runs = [(name, 0, "n/a", "finished", f"run{index}") for index, name in enumerate(names)]
    compared([study(tmp_path, *runs)], tmp_path / "out")
    tables = sorted(path.name for path in tmp_path.glob("out/latex/*.tex"))
    assert {"voxels.tex", "voxels_ci.tex", "threshold.tex", "site.tex", "paired.tex"} <= set(tables)
    body = "\n\n".join(rf"\input{{out/latex/{name}}}" for name in tables)
    source = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "paper.tex").write_text(source)
    command = ["pdflatex", "-no-shell-escape", "-halt-on-error", "-interaction=nonstopmode", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stdout[-2000:]
    text = "".join(sheet.get_textpage().get_text_bounded() for sheet in pypdfium2.PdfDocument(tmp_path / "paper.pdf"))
    for words in ("[1] a", "b & 5% #x", "input{x}", "β-VAE, Σ ≥ 2", f"{BASE.mean():.3f}"):
        assert words in text


def test_it_never_imports_torch(original, tmp_path):
    call = f"uad_lightning.compare([{str(original / 't1')!r}], {str(tmp_path)!r})"
    script = f"import sys, uad_lightning; {call}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Evaluated runs on two channels and on one, with a cohort beside them."""
    folder = tmp_path_factory.mktemp("original")
    table = write_cohort(folder / "cohort", ("T1w", "FLAIR"))
    settings = QUICK | {"evaluation.after_training": "test"}
    uad.train("intensity", folder / "both", table, settings)
    uad.train("zscore", folder / "t1", table, settings | {"data.channels": "T1w"})
    return folder


@pytest.fixture
def work(original, tmp_path):
    """A copy whose tables name the copied scans."""
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    for table in tmp_path.rglob("*.tsv"):
        table.write_text(table.read_text().replace(str(original), str(tmp_path)))
    return tmp_path


def make_older(evaluation):
    """As it was before results.json told of the run."""
    stored = json.loads((evaluation / "results.json").read_text())
    kept = ("format", "kind", "weights", "labels", "false-alarm rates")
    (evaluation / "results.json").write_text(json.dumps({name: stored[name] for name in kept}))


def curve_areas(out):
    points = {}
    for line in read_rows(out / "curves.tsv"):
        points.setdefault((line["name"], line["curve"]), []).append([float(line["y"]), float(line["x"])])
    return {key: np.trapezoid(*np.transpose(curve)) for key, curve in points.items()}


def assert_curves_have_the_tables_areas(out, rows):
    areas = curve_areas(out)
    assert {name for name, _ in areas} == set(rows)
    for (name, curve), area in areas.items():
        assert area == pytest.approx(float(summary(out, f"au{curve}")[name]["mean"]), abs=0.01)


def test_real_runs_give_curves_and_unmirrored_maps(original, tmp_path, capsys):
    assert (
        main(["compare", str(original / "both"), str(original / "t1"), "--out", str(tmp_path), "--show", "secret014"])
        == 0
    )
    assert capsys.readouterr().out.strip() == str(tmp_path / "report.html")
    own = read_rows(original / "t1/evaluation/summary.tsv")[0]
    assert float(summary(tmp_path)["t1"]["mean"]) == pytest.approx(float(own["aupr_mean"]))
    assert_curves_have_the_tables_areas(tmp_path, ["both", "t1", "blind"])
    assert "different channels" in (tmp_path / "report.html").read_text()
    # The lesion is on the subject's right and in front: at the top left of the second and third of four panels.
    picture = np.asarray(Image.open(tmp_path / "figures/maps.png").convert("RGB")).astype(int)[:-100, 40:]
    for panel in np.array_split(picture, 4, axis=1)[1:3]:
        for marked in (panel[..., 0] - panel[..., 2] > 200, panel[..., 2] - panel[..., 0] > 200):
            rows, columns = np.nonzero(marked)
            assert np.median(columns) < 0.4 * panel.shape[1]
            assert np.median(rows) < 0.55 * panel.shape[0]


@pytest.mark.usefixtures("undrawn")
class TestRealFolders:
    def test_tables_survive_the_loss_of_the_scans(self, work):
        uad.compare([work / "both", work / "t1"], out := work / "out")
        before = (out / "summary.tsv").read_bytes()
        shutil.rmtree(work / "cohort")
        assert "are left out" in compared([work / "both", work / "t1"], out)
        assert (out / "summary.tsv").read_bytes() == before
        assert not (out / "curves.tsv").exists()

    def test_a_detached_evaluation_needs_no_run(self, work):
        shutil.move(work / "t1/evaluation", work / "detached")
        shutil.rmtree(work / "t1")
        assert not re.search("not shown|left out", compared([work / "both", work / "detached"], work / "out"))
        assert_curves_have_the_tables_areas(work / "out", ["both", "detached", "blind"])

    def test_older_evaluations_compare_through_their_run(self, work):
        for run in ("both", "t1"):
            make_older(work / run / "evaluation")
            (work / run / "evaluation/scans.tsv").unlink()
        assert not re.search("not shown|left out", compared([work / "both", work / "t1"], work / "out"))
        assert_curves_have_the_tables_areas(work / "out", ["both", "t1", "blind"])

    def test_an_older_one_away_from_its_run_has_no_colours(self, work):
        make_older(work / "both/evaluation")
        shutil.move(work / "both/evaluation", work / "detached")
        assert "The maps of blind, detached are not shown" in compared([work / "detached"], work / "out")

    def test_an_evaluation_outside_its_run_joins_its_seeds(self, work):
        settings = QUICK | {"data.channels": "T1w", "seed": 1, "evaluation.after_training": "none"}
        run = uad.train("zscore", work / "runs/other", work / "cohort/subjects.tsv", settings)
        outside = uad.evaluate(run, out=work / "outside").folder
        text = (outside / "results.json").read_text()
        assert (json.loads(text)["seed"], json.loads(text)["run"]) == (1, "../runs/other")
        assert str(work) not in text
        make_older(work / "t1/evaluation")
        uad.compare([work / "t1", outside, work / "both"], work / "out")
        seeds = {name: line["seeds"] for name, line in summary(work / "out").items()}
        assert seeds == {"t1": "2", "both": "1", "blind": "n/a", "chance": "n/a"}

    def test_a_mask_that_changed_since_draws_no_curve(self, work):
        save(work / "cohort/lesion.nii.gz", np.roll(lesion(), 6, axis=0))
        assert "no longer give the AU ROC" in compared([work / "t1"], work / "out")
        assert not (work / "out/curves.tsv").exists()

    @pytest.mark.parametrize(
        ("run", "column", "image", "message"),
        [
            ("t1", "T1w", scan(99, patient=True), "other scans or brain masks for secret015"),
            ("both", "T1w", scan(99, patient=True), "other scans for secret015"),
            ("t1", "lesion", np.roll(lesion(), 6, axis=0), "other lesion masks for secret015"),
        ],
    )
    def test_other_files_under_the_same_ids_are_refused(self, work, run, column, image, message):
        rows = read_rows(work / "cohort/subjects.tsv")
        rows[-1][column] = save(work / "cohort/other.nii.gz", image)
        other = uad.evaluate(work / run, write_rows(work / "cohort/other.tsv", rows), work / run / "other").folder
        with pytest.raises(UserError, match=message):
            uad.compare([work / "t1", other], work / "out")

    def test_a_mask_that_was_edited_between_two_evaluations_is_refused(self, work):
        save(work / "cohort/lesion.nii.gz", lesion().astype(np.float32))
        uad.compare([work / "t1", uad.evaluate(work / "t1", out=work / "saved again").folder], work / "out")
        save(work / "cohort/lesion.nii.gz", np.roll(lesion(), 6, axis=0))
        moved = uad.evaluate(work / "t1", out=work / "moved").folder
        with pytest.raises(UserError, match="other lesion masks for secret014, secret015"):
            uad.compare([work / "t1", moved], work / "out")
        with pytest.raises(UserError, match="lesion mask of secret014 has changed"):
            uad.analyse(work / "t1", out=work / "analysis")

    def test_lesion_labels(self, work):
        labels = lesion()
        labels[14:17, 8:12, 2:4] = 2
        save(work / "cohort/lesion.nii.gz", labels)
        both, one = (
            uad.evaluate(work / "t1", out=work / "t1" / name, overrides=overrides).folder
            for name, overrides in (
                ("two", {"data.lesion_labels": [1, 2]}),
                ("one", {"data.lesion_labels": [1], "data.ignore_labels": [2]}),
            )
        )
        with pytest.raises(UserError, match=r"other data\.lesion_labels"):
            uad.compare([both, one], work / "out")
        uad.compare([one], work / "one")
        assert_curves_have_the_tables_areas(work / "one", ["t1/one", "blind"])
        uad.compare([both], work / "two")
        by_label = [summary(work / "two", scope="label", stratum=label)["t1/two"]["mean"] for label in "12"]
        assert by_label[0] == summary(work / "one")["t1/one"]["mean"]
        assert float(by_label[1]) < 0.1 < float(by_label[0])
        assert (work / "two/latex/label_site.tex").exists()


def test_pictures(tmp_path):
    table, out = uad.index(write_set(tmp_path / "photos"), tmp_path / "subjects.tsv"), tmp_path / "out"
    settings = QUICK | {"data.image_size": 24, "evaluation.after_training": "test"}
    runs = [uad.train("zscore", tmp_path / f"z-{seed}", table, settings | {"seed": seed}) for seed in (0, 1)]
    page = compared(runs, out)
    assert "left out" not in page
    assert_curves_have_the_tables_areas(out, ["z", "blind"])
    own = [read_rows(run / "evaluation/summary.tsv") for run in runs]
    for scope, defect in (("pooled", "n/a"), ("pooled_defect", "hole")):
        lines = [next(one for one in rows if (one["scope"], one["defect"]) == (scope, defect)) for rows in own]
        for metric in ("aupr", "scan_auroc"):
            expected = np.mean([float(line[f"{metric}_mean"]) for line in lines])
            assert float(summary(out, metric, scope, defect)["z"]["mean"]) == pytest.approx(expected)
    assert summary(out, scope="defect", stratum="stain")["z"]["participants"] == "2"
    assert (out / "latex/pooled.tex").exists()
    # The defects are on the right of the pictures.
    picture = np.asarray(Image.open(out / "figures/maps.png").convert("RGB")).astype(int)[:-100, 40:]
    panel = np.array_split(picture, 3, axis=1)[1]
    assert np.median(np.nonzero(panel[..., 2] - panel[..., 0] > 200)[1]) > 0.53 * panel.shape[1]
