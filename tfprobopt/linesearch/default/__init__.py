"""The default rule, in the symbols of docs/line-search.md.

`step_size`, `averaging` and `guard` each keep their own state and know nothing of one another.
`rule` passes scalars between them, and `search` joins that to a direction and the weights.
"""
