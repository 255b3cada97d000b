# JeanZAD without its SVM term, and with the expander, the compactor or both; three seeds, on any table
seeds: [0, 1, 2]
methods:
  - {name: both, extends: jeanzad}
  - {name: no-svm, extends: jeanzad, model.ocsvm_weight: 0}
  - {name: expander, extends: jeanzad, model.expander: 1}
  - {name: compactor, extends: jeanzad, model.expander: 0}
