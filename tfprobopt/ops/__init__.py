"""Numerical building blocks."""

from tfprobopt.ops.normal import bivariate_normal_cdf

__all__ = ["bivariate_normal_cdf"]
