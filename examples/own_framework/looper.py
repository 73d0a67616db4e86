"""A very small training framework."""


def fit(loss_of, optimizer, batches, accumulation):
    """Descend on the mean loss of each `accumulation` batches."""
    for number, batch in enumerate(batches, 1):
        (loss_of(batch) / accumulation).backward()
        if number % accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
