import pytest

from uad_lightning.cohort.table import read_table
from uad_lightning.scoring.strata import strata_of
from uad_lightning.scoring.summaries import summary_of


@pytest.fixture
def records(tmp_path):
    people = ["19,9;female", "20; F", "39;Woman", "89+;m", "NA;unknown", ";2.0", "60;M"]
    lines = [f"p{n};{'AD' if n == 6 else 'CN'};{person};{n}.nii" for n, person in enumerate(people)]
    (tmp_path / "t.csv").write_text("\n".join(["participant_id;Diagnosis;Age (years);Gender;T1w", *lines]))
    return read_table(tmp_path / "t.csv")


def test_controls_are_divided_by_age_and_sex_as_users_write_them(records):
    assert [list(strata_of(record, None).values()) for record in records] == [
        ["0 to 19", "F"],
        ["20 to 39", "F"],
        ["20 to 39", "F"],
        ["80 or more", "M"],
        [],
        ["2"],
        [],
    ]


def test_the_summary_counts_false_alarms_and_divides_patients_by_lesion_load(records):
    rows = [
        {"participant_id": one.name, "detector": "d", "group": one.group, "site": "ab"[n % 2], "flagged": n in (1, 6)}
        for n, one in enumerate(records)
    ]
    rows[6] |= {"lesion_ml": 10.0, "dice": 0.5}
    lines = {(line["scope"], line["site"] or line.get("stratum")): line for line in summary_of(rows, [], records)}
    alarms = {key: (line["controls_flagged_mean"], line["controls"]) for key, line in lines.items() if line["controls"]}
    assert alarms["overall", None] == (1 / 6, 6)
    assert (alarms["site", "a"], alarms["site", "b"]) == ((0, 3), (1 / 3, 3))
    assert (alarms["age_band", "20 to 39"], alarms["sex", "F"], alarms["sex", "M"]) == ((1 / 2, 2), (1 / 3, 3), (0, 1))
    assert lines["lesion_load", "10 to 50 mL"]["dice_mean"] == 0.5
