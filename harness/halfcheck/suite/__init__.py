"""The suite: it trains scenarios on strategies in isolated ranks, and has each case judged. It knows no pytest.

`adapter` is the interface that a strategy implements, and `catalog` has the scenarios and workloads. `recording`
runs on the ranks and sends their states, `reading` turns those into evidence for the judge, and `session` drives all.
"""
