"""The estimators' accuracy and fit time on public data, compared with baselines."""
