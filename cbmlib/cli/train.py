"""`cbmlib train`: from a table to a trained model, its scores and its audit."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from cbmlib.cli import options
from cbmlib.errors import CbmlibError, require_whole

IMAGE_SIZE = 224


def train(
    table: options.TableFile,
    label: Annotated[str, Option(metavar="COLUMN", help="The class to predict.")],
    concepts: Annotated[
        str, Option(metavar="PATTERN", help=f"The true concepts: {options.PATTERN}.")
    ],
    model: Annotated[
        str, Option(help="Such as benign-cem, independent-cbm, mixcem or hybrid-cbm+lint.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write.")],
    features: Annotated[str | None, Option(metavar="PATTERN", help="The input columns.")] = None,
    image: Annotated[
        str | None, Option(metavar="COLUMN", help="Image files, from the table's folder.")
    ] = None,
    split: Annotated[
        str | None, Option(metavar="COLUMN", help="Says train, val or test. Default: at random.")
    ] = None,
    group: options.Group = None,
    setting: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Of the model, such as epochs=50.")
    ] = None,
    backbone: Annotated[
        str | None, Option(help="A timm network for frozen features. Default: ResNet-18.")
    ] = None,
    image_size: Annotated[int | None, Option(help="In pixels. Default: 224.")] = None,
    weights: options.Weights = None,
    by_concept: Annotated[bool, Option(help="Audit each concept too, which is slow.")] = True,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    as_json: options.Json = False,
    overwrite: options.Overwrite = False,
    sheet: options.Sheet = None,
    decimal: options.Decimal = None,
) -> None:
    """Train a concept model on a table, and save it with its scores and its audit."""
    options.require_free(out, overwrite, table, folder=True)
    if (features is None) == (image is None):
        raise CbmlibError("Give either --features PATTERN or --image COLUMN.")
    if image is None and (backbone or image_size or weights):
        raise CbmlibError("--backbone, --image-size and --weights need --image. Leave them out.")
    size = IMAGE_SIZE if image_size is None else image_size
    require_whole("--image-size", size, 8, 2048)
    require_whole("--seed", seed, 0, 2**32 - 1)

    from cbmlib.backbones import RESNET18
    from cbmlib.device import choose_device
    from cbmlib.own_data.layout import Layout, dataset
    from cbmlib.own_data.run import Run, audited, fingerprint, frozen_features
    from cbmlib.tables import read_table
    from cbmlib.tuning import best_model, candidates

    choose_device(device)
    tried = candidates(model, setting or [], None if image is None else size)
    rows = read_table(table, [label, concepts, features or image or ""], sheet, decimal)
    roles = rows.roles(
        label=label, image=image, split=split, group=group, concepts=concepts, features=features
    )
    layout = Layout.of(rows, roles, backbone or RESNET18, size, fingerprint(weights))
    encode = None if tried[0].backbone else partial(frozen_features, layout, weights, device)
    data, splits = dataset(rows, layout, split, group, seed, encode)

    best = best_model(model, data, tried, seed, device, weights)
    audit, notes = audited(best, data, by_concept, seed)
    run = Run(best, layout, data, splits, audit, seed, [*rows.notes, *notes])
    options.require_free(
        out, overwrite, table, folder=True
    )  # another run may have taken it meanwhile
    run.save(out)
    saved = f"Saved in {out}. The report is audit.html."
    print(json.dumps(run.to_dict()) if as_json else f"{run.to_text()}\n\n{saved}")
