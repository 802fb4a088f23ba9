"""The probabilistic line search (Mahsereci, ch. 7 and App. D) as pure functions of tensors."""
