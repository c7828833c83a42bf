"""Hyperparameter search for the estimators."""
