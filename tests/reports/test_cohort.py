from phantoms import read_rows, write_rows

from uad_lightning import evaluate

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
