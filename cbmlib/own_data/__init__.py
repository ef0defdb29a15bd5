"""What the commands make of a user's table: a trained folder, predictions, or a comparison."""

RUN_FILES = LAYOUT, MODEL, METRICS, SPLITS, PAGE = (
    "layout.json",
    "model.safetensors",
    "metrics.json",
    "splits.csv",
    "audit.html",
)
COMPARISON_FILES = COMPARISON_TABLE, COMPARISON_PAGE = "comparison.csv", "comparison.html"
