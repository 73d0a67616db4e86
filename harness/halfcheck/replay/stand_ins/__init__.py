"""A stand-in runs in a replay in place of a kernel that has no fp32 form, or that would draw or choose anew.

One for an operator of torch's is called with the taped operator and its new arguments by name. `operators.py` says
which stands in for what.
"""
