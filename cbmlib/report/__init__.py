"""Tables in; figures, verdicts and summaries out."""
