from dataclasses import replace

import pypdfium2
import pytest
from phantoms import read_rows, write_rows

from uad_lightning import evaluate, predict
from uad_lightning.reports.cohort_page import write_cohort_page
from uad_lightning.runs.folder import Run
from uad_lightning.runs.weights import Weights
from uad_lightning.scoring.results import ResultsFolder
from uad_lightning.scoring.scorer import Scorer

HOSTILE = "<img src=x onerror=alert(1)>#?%20"


def test_the_cohort_page_shows_the_metrics_and_links_each_scan(page, trained, table, tmp_path):
    rows = [row for row in read_rows(table) if row["group"] == "patient"]
    rows = [row | {name: table.parent / row[name] for name in ("T1w", "lesion")} for row in rows]
    rows[0] |= {"participant_id": HOSTILE, "site": HOSTILE}
    results = evaluate(trained, write_rows(tmp_path / "new.tsv", rows), tmp_path / "out")
    page.goto((results.folder / "report.html").as_uri())
    assert f"{results.summary[0]['aupr_mean']:.3f}" in page.locator("table").first.inner_text()
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
    page.get_by_role("link", name=HOSTILE).click()
    page.wait_for_selector("#viewer[aria-busy=false]")
    assert HOSTILE in page.locator("h1").inner_text()
    page.get_by_role("link", name="All scans").click()
    page.wait_for_selector("#scans")


@pytest.fixture(scope="module")
def crowd(trained, table, tmp_path_factory):
    """A page of 1,000 scans and one refusal. Scan n scores n, those from 900 are flagged, and 7 has a warning."""
    results = predict(trained, table.with_name("secret015_T1w.nii.gz"), out=tmp_path_factory.mktemp("crowd"))
    folder, rows = ResultsFolder(results.folder, "prediction", {}), []
    for number in range(1000):
        flagged = number >= 900
        found = {"volume_ml": number % 97 * flagged / 2, "side": ("left", "right")[number % 2] if flagged else None}
        rows.append(
            results.rows[0] | found | {"participant_id": f"p{number}", "scan_score": number, "flagged": flagged}
        )
        folder.picture(f"p{number}").hardlink_to(folder.picture("secret015_T1w"))
    unscored = [{"participant_id": HOSTILE, "session_id": None, "reason": HOSTILE}]
    run = Run.open(trained)
    scorer = Scorer(run, Weights.load(run, run.best_checkpoint), run.detectors, trust=False)
    write_cohort_page(scorer, replace(results, rows=rows, unscored=unscored, warnings={"p7": [HOSTILE]}), folder)
    return (results.folder / "report.html").as_uri()


def shown(page):
    return page.eval_on_selector_all("#scans tbody tr:not([hidden]) .name a", "links => links.map(a => a.text)")


def test_the_page_counts_the_scans_and_puts_the_worst_first(page, crowd):
    page.goto(crowd)
    counts = ["1001 submitted", "100 flagged", "900 not flagged", "1 not scored", "1 with a warning"]
    assert page.locator("#counts li").all_inner_texts() == counts
    assert page.locator("#unscored li").inner_text() == f"{HOSTILE}: {HOSTILE}"
    assert shown(page) == [f"p{number}" for number in reversed(range(1000))]
    cells = page.locator("#scans tbody tr").first.locator("td").all_inner_texts()
    assert (cells[2:4], cells[6:8]) == (["Flagged", "999"], ["14.5", "right"])
    assert "rgb(255, 255, 0))" in page.locator("#colour-bar span").evaluate("bar => bar.style.background")


def test_columns_sort_both_ways_and_filters_combine(page, crowd):
    page.goto(crowd)
    page.get_by_text("Volume (mL)").click()
    assert shown(page)[:2] == ["p969", "p968"]
    page.locator("th button", has_text="Scan").click()
    assert shown(page)[:11] == [f"p{number}" for number in range(11)]
    for first in ("p998", "p999"):
        page.locator("th button", has_text="Side").click()
        assert shown(page)[0] == first
    page.select_option("#show", "warned")
    assert (shown(page), page.locator(".warned .warnings").inner_text()) == (["p7"], HOSTILE)
    page.select_option("#show", "is-flagged")
    page.fill("#search", "LEFT p91")
    assert shown(page) == ["p918", "p916", "p914", "p912", "p910"]
    assert page.locator("#shown").inner_text() == "5 of 1000 shown"


@pytest.mark.slow
def test_each_printed_sheet_has_the_headings_and_the_pictures_of_its_scans(page, crowd):
    page.goto(crowd)
    page.fill("#search", "p1")
    sheets = pypdfium2.PdfDocument(page.pdf(format="A4"))
    text = sheets[1].get_textpage().get_text_bounded()
    assert all(heading in text for heading in ("Verdict", "Score", "Side"))
    pictures = list(sheets[1].get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))
    assert len(pictures) == text.count("Not flagged") > 0


def test_pictures_far_down_a_long_page_load_only_when_they_are_seen(page, crowd):
    page.goto(crowd)
    last = page.locator("#scans img").last
    assert last.evaluate("image => image.naturalWidth") == 0
    last.scroll_into_view_if_needed()
    assert last.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
