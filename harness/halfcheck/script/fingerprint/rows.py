"""Joins the rows of data that the ranks and micro-batches of a step have read."""

import torch

from halfcheck.record.summaries import PROJECTIONS, TOKEN_MODULUS, InputRows
from halfcheck.replay.short_sketch import FEWEST_IN_A_BUCKET
from halfcheck.report.fingerprint import StoredRows

MOST_LISTED = 1024


def join(parts: list[InputRows]) -> StoredRows | None:
    parts = [part for part in parts if part.kind == parts[0].kind]
    if not parts:
        return None
    marks, kind = torch.cat([part.marks for part in parts]), parts[0].kind
    if not (len(marks) and marks.isfinite().all()):
        return None
    totals = marks.sum(0)
    # A row's marks are at most a quarter as many as its elements.
    width = min(PROJECTIONS, min(part.size for part in parts) // FEWEST_IN_A_BUCKET)
    if kind == "tokens":
        totals[0] %= TOKEN_MODULUS
    is_listed = width >= 2 and len(marks) <= MOST_LISTED
    return StoredRows(
        kind=kind,
        count=len(marks),
        totals=totals.tolist(),
        marks=sorted(marks[:, :width].tolist()) if is_listed else [],
        vocabulary=parts[0].vocabulary,
    )
