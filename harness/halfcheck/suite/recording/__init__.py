"""What is recorded on a rank while it trains, and how those records reach the judge."""
