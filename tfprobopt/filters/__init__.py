"""Kalman filters on gradients, Hessians and weights, as pure functions of tensors."""

from tfprobopt.filters.gradient import full_covariance_update

__all__ = ["full_covariance_update"]
