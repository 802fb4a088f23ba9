"""The default criterion: a shadow of the model trains without a holdout, and is evaluated on it."""
