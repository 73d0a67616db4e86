"""The judge decides whether steps were right. It serves the suite and scripts alike, and knows no framework.

For each step it is given `Evidence`: a record from every rank, what was promised, and the step replayed in fp32.
`Judge` wraps that in `Facts`, runs the table in `checks` on them, and collects the findings in a `Verdict`.
"""
