"""`halfcheck diff` finds the first step and stage at which two runs of a script differ by more than rounding.

It reads only their fingerprints. `runs.py` loads those, `matching.py` gives the weights the same names, and
`alignment.py` finds the steps from which the runs can be compared. `walk.py` then takes one `StepPair` after the other
through the table in `stages/`. What rounding can explain is worked out in `allowance.py`.
"""
