"""Searches that try points until one meets the Wolfe conditions: App. D, and full-batch KFhess."""
