"""From a user's table to a dataset, a trained folder and explained predictions."""

RUN_FILES = MODEL, LAYOUT, METRICS, SPLITS, PAGE = (
    "model.safetensors",
    "layout.json",
    "metrics.json",
    "splits.csv",
    "audit.html",
)
