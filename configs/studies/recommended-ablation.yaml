# The recommended preset on a quarter of its schedule, without each of its parts in turn; for `uad simulate lesions`
trainer.max_epochs: 6
methods:
  - {name: whole, extends: recommended, detectors.uncentred: own}
  - {name: no-levelling, extends: recommended, model.bias_degree: 0}
  - {name: no-scanner-changes, extends: recommended, model.scanner_changes: 0}
  - {name: no-vessels, extends: recommended, model.vessels: 0}
  - {name: no-anatomy-changes, extends: recommended, model.anatomy_changes: 0}
  - {name: no-dice, extends: recommended, model.dice_weight: 0}
