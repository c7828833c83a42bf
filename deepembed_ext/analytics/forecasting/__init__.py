"""The Forecaster, with its time grid, features and training."""
