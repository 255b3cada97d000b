# ps with the score of Pinon 2024: minus the SVM's decision value, on latents as they are
extends: ps
estimator: {output: margin, standardize: false}
