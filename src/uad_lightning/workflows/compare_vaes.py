"""`uad compare-vaes`."""

from collections.abc import Sequence
from pathlib import Path

from uad_lightning.cohort.columns import without_unused_columns
from uad_lightning.cohort.splits import split_if_needed
from uad_lightning.cohort.table import read_table, write_table
from uad_lightning.config import sources
from uad_lightning.config.run import Overrides, load_config
from uad_lightning.config.schema import resolve
from uad_lightning.core.errors import UserError, raise_faults, suggest
from uad_lightning.core.records import controls_in
from uad_lightning.detectors import ResidualZScore
from uad_lightning.experiments.study.plan import Design, Plan, PlannedRun
from uad_lightning.experiments.study.running import refuse_slurm_settings, run_study
from uad_lightning.experiments.study.slurm import SlurmSettings
from uad_lightning.experiments.vaes.folder import VaeStudy
from uad_lightning.experiments.vaes.report import OUTPUTS, write_comparison
from uad_lightning.io.outputs import OutputFolder
from uad_lightning.io.stored import SUBJECTS
from uad_lightning.reports.pages import PAGE
from uad_lightning.scoring.evaluations import Evaluation
from uad_lightning.workflows.simulate_hypometabolism import simulate_hypometabolism

FAMILY = "vae3d/"
SIMULATIONS = {
    "severities": (["AD"], [0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7]),
    "dementias": (["bvFTD", "lvPPA", "svPPA", "PCA"], [0.3]),
}


def compare_vaes(
    table: str | Path,
    out: str | Path,
    models: Sequence[str] | None = None,
    config: str | Path | None = None,
    simulate: bool = True,
    overrides: Overrides | None = None,
    trust: bool = False,
    jobs: int | None = None,
    slurm: bool = False,
) -> Path:
    """Train and evaluate the 3D VAEs on one split, and make Table 1 and Figures 1 and 2 of Hassanaly et al. (2023).

    Returns the page that shows them. Repeating the call goes on where it stopped.

    Args:
        table: A subjects table. Only its controls are used.
        out: The folder for the runs, the simulated scans, and the tables and figures.
        models: Names of `vae3d/` presets. By default, all.
        config: A preset or YAML file whose own settings, without those that it extends, apply to every model.
        simulate: Also evaluate on dementias simulated in the test controls, which must then be in MNI space.
        overrides: Settings for every model, by dotted name.
        trust: Allow class paths from outside this package, whose code is then run.
        jobs: How many models train at once. By default, one on this machine, and all that SLURM will take.
        slurm: Submit the runs to SLURM, with the `slurm` settings of a study.
    """
    out, known = Path(out), [name.removeprefix(FAMILY) for name in sources.preset_files() if name.startswith(FAMILY)]
    names = list(dict.fromkeys(name.removeprefix(FAMILY) for name in models or known))
    raise_faults("--models", (f"there is no {name}. {suggest(name, known)}" for name in names if name not in known))
    shared = sources.merge(sources.load(config, inherit=False) if config else {}, sources.nest(overrides or {}))
    shared = sources.merge(shared, {"evaluation": {"after_training": "none"}})
    resources = resolve(SlurmSettings, shared.pop("slurm", {}), "slurm")
    first = load_config(FAMILY + names[0], shared | {"data.subjects": table}, trust)
    channels = first.data.settings["channels"]

    records = split_if_needed(table, read_table(Path(table), channels), first.seed)
    records = [without_unused_columns(record) for record in records if record.group != "patient"]
    if not controls_in(records, "test"):
        raise UserError(f"{table} has no row with split test and group control, so there is nothing to compare on.")
    if len(controls_in(records, "val")) >= ResidualZScore.min_controls:
        darker = sources.load("residual-z", sources.DETECTORS) | {"residual": "darker"}
        shared = sources.merge({"detectors": {"z-scored": darker}}, shared)
    shared |= {"data.subjects": (controls := out.absolute() / VaeStudy.split_table)}
    runs = [PlannedRun(name, name, None, load_config(FAMILY + name, shared, trust), resources) for name in names]
    folder = VaeStudy(out, Plan(Design("compare-vaes"), controls, runs))
    if not slurm:
        refuse_slurm_settings(folder.plan, overrides or {})

    outputs = OutputFolder(out / "comparison.json", [*OUTPUTS, controls.name, SUBJECTS])
    outputs.reserve([[one.name, one.split] for one in records])
    write_table(controls, records)
    if simulate:
        for name, (diseases, severities) in SIMULATIONS.items():
            made = simulate_hypometabolism(controls, out / "simulated" / name, diseases, severities)
            records += [record for record in read_table(made, channels) if record.group == "patient"]
    write_table(folder.further_table(), records)

    with run_study(folder, trust, jobs, slurm):
        done = {name: Evaluation.open(folder.evaluation(name)) for name in names if folder.status(name) == "finished"}
        failures = [f"{name}: {folder.attempts[name].note}" for name in names if name not in done]
        if done:
            write_comparison(out, done, records, failures)
    raise_faults(f"The comparison in {out}", failures)
    return out / PAGE
