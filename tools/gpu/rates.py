"""How fast fine-tuning gets its images: against a constant batch, and against a DataLoader."""

from collections.abc import Callable, Iterable
from itertools import islice, repeat
from pathlib import Path
from typing import Any, cast

import torch
from joblib import cpu_count
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from cbmlib.data import ConceptData, Images, Split
from cbmlib.device import seeded
from cbmlib.models import Settings, Stage
from cbmlib.models.base import Batch
from cbmlib.training import train
from cbmlib.training.batches import rows_of
from cbmlib.training.descent import Descent
from tools.speed.timing import Row, compared, in_turn

TARGETS = {"constant batch": 0.8, "DataLoader": 2.0}  # the least that our rate is of theirs


class Files(Dataset):
    """The images as a plain training script reads them."""

    def __init__(self, rows: Split, size: int) -> None:
        self.paths = cast(Images, rows.x).paths
        self.c = rows.c
        self.y = rows.y
        augment = transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()
        self.view = transforms.Compose([*augment, transforms.PILToTensor()])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        pixels = self.view(Image.open(self.paths[row]).convert("RGB"))
        return pixels.permute(1, 2, 0), self.c[row], self.y[row]


def rates(
    data: ConceptData, settings: Settings, weights: Path | None, device: torch.device, rounds: int
) -> list[Row]:
    """Time an epoch of the same steps from each source of images, in turn."""
    model = train("hybrid-cbm", data, settings.changed(max_steps=1), device=device, weights=weights)
    rows = rows_of(data["train"], model.spec.backbone, device)
    descent = Descent(model.train(), Stage(), rows)
    size = min(settings.batch_size, len(rows.y))
    steps = len(rows.y) // size
    workers = min(8, cpu_count())
    loader = DataLoader(
        Files(data["train"], settings.image_size),
        size,
        shuffle=True,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        persistent_workers=True,
    )
    constant = Batch(*(part[:size].to(device) for part in (rows.x, rows.c, rows.y)))

    def epoch(batches: Callable[[], Iterable[Any]]) -> Callable[[], None]:
        def run() -> None:
            for batch in islice(batches(), steps):
                loss = descent.step(Batch(*(part.to(device, non_blocking=True) for part in batch)))
            loss.item()  # waits for the card

        return run

    def ours() -> Iterable[Batch]:
        return rows.for_training(torch.randperm(len(rows.y))[: steps * size], steps, steps)

    sources = {
        "ours": ours,
        "constant batch": lambda: repeat(constant),
        "DataLoader": lambda: loader,
    }
    epochs = {name: epoch(source) for name, source in sources.items()}
    with seeded(0, device):  # so that cuDNN is set as in training
        in_turn(epochs, 1)  # the first sets up cuDNN and the workers
        seconds = in_turn(epochs, rounds)
    note = f"{steps} steps of {size} images at {settings.image_size} px; {workers} loader workers"
    return [
        compared(name, seconds["ours"], seconds[name], "s", target, note)
        for name, target in TARGETS.items()
    ]
