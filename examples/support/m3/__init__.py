"""Forecasting methods for the M3 study of Goyal et al."""
