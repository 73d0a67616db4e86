"""Turns a step of ranks that share one model into evidence of the kind that data parallelism gives.

`plan.py` joins the ranks' graphs and matches their messages, so that `reference.py` can have them replay together.
`axes.py` finds the mesh. `layout.py` tells copies from shards, with `readings.py`, and gives each weight one name on
all ranks. `edits.py` follows what the script does to gradients by hand, and `objective.py` finds how it has weighed the
ranks' losses. `evidence.py` calls them in turn. The judge then sees one model, as it does under FSDP.
"""
