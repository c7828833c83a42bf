"""The Classifier and the Regressor."""
