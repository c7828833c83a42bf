"""What the estimators share: ensemble training, calibration, scores and the model-file writer."""
