"""The directions that `ProbLineSearch` offers. A new one is a file here, and a line below."""

from tfprobopt.linesearch.directions import base, kfgrad, rmsprop, soap

DIRECTIONS: dict[str, base.Direction] = {
    "sgd": base.Direction(),
    "rmsprop": rmsprop.RMSprop(),
    "soap": soap.SOAP(),
    "kfgrad": kfgrad.FilteredGradient(),
}
