"""What every head stands on: inputs, labels, near-copies, folds and calibration."""
