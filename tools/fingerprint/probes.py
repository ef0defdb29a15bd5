"""The results that the fingerprint hashes. It writes hashes.json into the current folder.

This program runs against other commits too, so it uses only what the manual shows. Each section
gives, by name, a function that computes one result.
"""

import hashlib
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

import cbmlib
from cbmlib import data, features, interventions, measures, models, training, tuning
from cbmlib.models import RECIPES, Settings

Probes = Iterator[tuple[str, Callable[[], Any]]]
BRIEF: dict[str, Any] = {"epochs": 2, "batch_size": 64, "samples": 2, "hidden": (8,)}
VARIATIONS: dict[str, dict[str, Any]] = {
    "plain": {},
    "L_int": {"lint_weight": 2},
    "RandInt": {"use_randint": True, "fixed_logits": True},
    "SGD": {"optimiser": "sgd", "weigh_by_rarity": True, "monitor": "loss", "dropout": 0.1},
}
WITH_PARTS = ("cem", "hybrid-cbm", "benign-cem", "chain-cbm")  # whose logits are sums of terms
NETWORK = "test_resnet"  # timm's smallest


def fruit_table(rows: int = 300, columns: int = 6) -> pd.DataFrame:
    """Generate a table with a category, blanks and groups, whose concepts are incomplete."""
    rng = np.random.default_rng(0)
    causes = rng.normal(size=(rows, 4))
    sensors = causes @ rng.normal(size=(4, columns)) + 0.3 * rng.normal(size=(rows, columns))
    is_ripe = causes[:, 0] > 0
    is_bruised = causes[:, 1] > 0.5
    table = pd.DataFrame(sensors.round(4)).add_prefix("x")
    return table.assign(
        tree=np.arange(rows) // 2,
        ripe=np.where(rng.random(rows) < 0.1, "", np.where(is_ripe, "yes", "no")),
        bruised=is_bruised,
        colour=np.array(["green", "yellow", "red"])[np.digitize(causes[:, 2], [-0.5, 0.5])],
        use=np.where(is_bruised, "discard", np.where(is_ripe & (causes[:, 3] > 0), "eat", "cook")),
    )


@cache
def fruit(columns: int = 6) -> Any:
    table = fruit_table(columns=columns)
    return data.from_table(table, "use", "ripe,bruised,colour", features="x*", group="tree")


@cache
def trig() -> Any:
    return data.load("trig").subsample(128)


@cache
def trained(recipe: str) -> Any:
    return training.train(recipe, fruit(), Settings(**BRIEF, learning_rate=0.02), device="cpu")


def weights_of(model: Any) -> dict[str, Any]:
    """Return a model's tensors without those of its anchor, which a what-if shows."""
    return {name: value for name, value in model.state_dict().items() if "anchor" not in name}


def weights_after(recipe: str, dataset: Any, settings: Any, **options: Any) -> dict[str, Any]:
    return weights_of(training.train(recipe, dataset, settings, seed=1, device="cpu", **options))


def training_section() -> Probes:
    for recipe in RECIPES:
        for name, changes in VARIATIONS.items():
            settings = Settings(**BRIEF | changes)
            yield f"{recipe}, {name}", partial(weights_after, recipe, trig(), settings)
        settings = Settings(**BRIEF, lint_weight=1, use_randint=True)
        yield f"{recipe}, categories and blanks", partial(weights_after, recipe, fruit(), settings)
    prototypes = Settings(**BRIEF, head="prototype", straight_through=True)
    yield "prototype head", partial(weights_after, "static-cem-bl", trig(), prototypes)


def defaults_section() -> Probes:
    datasets = {"a table": fruit(), "an embedding": fruit(80), "built-in data": trig()}
    for name, dataset in datasets.items():
        for recipe in ("sequential-cbm", "cem", "benign-cem"):
            capped = Settings(max_steps=4)
            yield f"{recipe} on {name}", partial(weights_after, recipe, dataset, capped)

    def tuned(dataset: Any) -> Any:
        return weights_of(tuning.tune("hybrid-cbm+lint", dataset, 1, "cpu", epochs=3)[0])

    def classified() -> Any:
        rows = trig()["train"]
        classifier = cbmlib.ConceptClassifier("cem", epochs=2).fit(rows.x, rows.y, concepts=rows.c)
        return classifier.predict_proba(rows.x)

    yield "the search on a table", partial(tuned, fruit())
    yield "the search on an embedding", partial(tuned, fruit(80))
    yield "scikit-learn", classified


def backbones_section() -> Probes:
    import timm
    from safetensors.torch import save_file

    torch.manual_seed(0)
    weights = Path("network.safetensors").resolve()
    save_file(timm.create_model(NETWORK, num_classes=0).state_dict(), weights)
    table = fruit_table(60).assign(photo=[f"{row}.png" for row in range(60)])
    for row, file in enumerate(table["photo"]):
        Image.fromarray(np.random.default_rng(row).integers(0, 255, (20, 24, 3), "u1")).save(file)
    table.to_csv("photos.csv", index=False)
    network: dict[str, Any] = {"backbone": NETWORK, "image_size": 32}
    photos = data.from_table(
        "photos.csv", "use", "ripe,bruised,colour", image="photo", weights=weights, **network
    )

    def logits_after(recipe: str, settings: Any, **options: Any) -> Any:
        model = training.train(recipe, photos, settings, device="cpu", **options)
        return weights_of(model), models.predict(model, photos["test"].x).logits

    brief = Settings(epochs=1, batch_size=20, samples=2, lint_weight=1)
    yield "features", lambda: features.extract(photos, NETWORK, 32, weights=weights)["test"].x
    for recipe in RECIPES:
        last_block = brief.changed(last_block=True)
        whole = brief.changed(**network)
        yield f"{recipe}, frozen", partial(logits_after, recipe, brief)
        yield f"{recipe}, last block", partial(logits_after, recipe, last_block)
        yield f"{recipe}, fine-tuned", partial(logits_after, recipe, whole, weights=weights)


def answers_section() -> Probes:
    test = fruit()["test"]

    def predictions(recipe: str) -> Any:
        answers = [models.predict(trained(recipe), test.x, known) for known in ({}, {"ripe": 1})]
        return [(seen.logits, seen.concept_probabilities, seen.representation) for seen in answers]

    def curves(model: Any, orders: tuple[str, ...]) -> Any:
        experts = [interventions.Expert(order=order, error_rate=0.1) for order in orders]
        return [interventions.intervention_curve(model, fruit(), e).points for e in experts]

    def curves_of(recipe: str) -> Any:
        return curves(trained(recipe), ("random", "uncertain"))

    def what_ifs(recipe: str) -> Any:
        ask = partial(interventions.what_if, trained(recipe), test.x, {"colour": "red"})
        return ask(), ask(answer="own", keep=0.5), models.effects(trained(recipe), test.x)

    def users_model(x: Any, concepts: Any, mask: Any) -> Any:
        return trained("hybrid-cbm")(x, concepts, mask).softmax(1)

    def users_what_if() -> Any:
        known = dict(zip(fruit().concept_names, np.nan_to_num(test.c).T, strict=True))
        anchor = interventions.fit_anchor(fruit())
        return interventions.what_if(users_model, test.x, {"ripe": 1}, known=known, anchor=anchor)

    for recipe in RECIPES:
        yield f"{recipe}, predictions", partial(predictions, recipe)
        yield f"{recipe}, curves", partial(curves_of, recipe)
        yield f"{recipe}, what-ifs", partial(what_ifs, recipe)
    yield "contributions", lambda: [models.contributions(trained(r), test.x) for r in WITH_PARTS]
    yield "a user's curve", partial(curves, users_model, ("random",))
    yield "a user's what-if", users_what_if


def measures_section() -> Probes:
    rows = data.load("dot").subsample(400)["test"]

    def estimate(estimator: str) -> Any:
        return measures.leakage(rows.c, rows.y, rows.features, estimator=estimator)

    def audit_of(recipe: str) -> Any:
        dot = data.load("dot").subsample(300)
        settings = Settings(epochs=10, hidden=(16,), learning_rate=0.02, embedding_size=2)
        return audited(cbmlib.audit_model(training.train(recipe, dot, settings, device="cpu"), dot))

    for estimator in ("nested", "predictor", "matrix"):
        yield f"the {estimator} estimate", partial(estimate, estimator)
    groups = np.arange(len(rows)) // 2
    yield "an audit of arrays", lambda: audited(cbmlib.audit(rows.c, rows.y, rows.x, groups=groups))
    for recipe in ("cem", "small-hybrid-cbm"):
        yield f"an audit of {recipe}", partial(audit_of, recipe)


def audited(report: Any) -> Any:
    verdicts = report.finding, report.sufficient, report.localized, report.follows_concepts
    return verdicts, numbers_in(report.to_dict())


def numbers_in(value: Any) -> list[float]:
    """List the numbers in some JSON, so that rewording its text moves nothing."""
    if isinstance(value, dict):
        return numbers_in([value[key] for key in sorted(value)])
    if isinstance(value, list | tuple):
        return [number for item in value for number in numbers_in(item)]
    return [value] if isinstance(value, int | float) else []


def commands_section() -> Probes:
    from cbmlib.cli import app

    fruit_table().to_csv("fruit.csv", index=False, sep=";", decimal=",")
    table = "fruit.csv --label use --concepts ripe,bruised,colour --features x* --group tree"
    options = f"{table} --device cpu --setting epochs=3"

    def run(command: str) -> None:
        app(command.split(), standalone_mode=False)

    def train(recipe: str) -> Any:
        run(f"train {options} --model {recipe} --no-by-concept --out {recipe}")
        metrics = json.loads(Path(recipe, "metrics.json").read_text())
        scores = [metrics[part] for part in ("intervals", "baselines", "by_concept", "audit")]
        return numbers_in(scores), Path(recipe, "splits.csv").read_text()

    def predict(recipe: str) -> Any:
        run(f"predict {recipe} fruit.csv --set ripe=no --what-if colour=red --out {recipe}.csv")
        return Path(f"{recipe}.csv").read_text()

    def compare() -> Any:
        run(f"compare {options} --models black-box,joint-cbm+lint --seeds 2 --out comparison")
        rows = pd.read_csv("comparison/comparison.csv").sort_values(["model", "metric"])
        return rows[["model", "metric", "estimate", "low", "high"]].to_csv(index=False)

    for recipe in ("cem", "chain-cbm"):
        yield f"train {recipe}", partial(train, recipe)
        yield f"predict {recipe}", partial(predict, recipe)
    yield "compare", compare


def studies_section() -> Probes:
    from cbmlib.scorecard import Scorecard
    from cbmlib.study import Study, variant

    def scores(results: Any, dataset: Any, names: list[Any]) -> Any:
        metrics = "task_accuracy", "intervened_accuracy", "concept_auc"
        return [results[dataset.name, name, metric] for name in names for metric in metrics]

    def study(dataset: Any, settings: Any) -> Any:
        names: list[Any] = ["pcbm", variant("cem", embedding_size=2, max_steps=6)]
        results = Study("probe", settings=settings, seeds=2, jobs=1).run(dataset, names)
        return scores(results, dataset, names)

    def scorecard() -> Any:
        names = ["independent-cbm", "hybrid-cbm+lint"]
        preset = Scorecard("probe", Settings(**BRIEF), scale="standard", seeds=2, jobs=1)
        return scores(preset.compare(fruit(), names), fruit(), names)

    yield "a study of a table", partial(study, fruit(), Settings(**BRIEF))
    yield "a study with open settings", partial(study, data.load("xor").subsample(32), None)
    yield "a scorecard", scorecard


def digest(result: Any) -> str:
    """Hash arrays and tensors by their bytes, and a `Sample` by its values and its interval."""
    if isinstance(result, torch.Tensor):
        result = result.numpy(force=True)
    if isinstance(result, measures.Sample):
        result = result.values, [float(end) for end in result.interval]
    if isinstance(result, dict):
        result = sorted(result.items())
    if isinstance(result, list | tuple):
        content = "".join(map(digest, result)).encode()
    elif isinstance(result, np.ndarray):
        content = repr((result.shape, result.dtype)).encode() + result.tobytes()
    else:
        content = str(result).encode()
    return hashlib.sha256(content).hexdigest()[:12]


def main(checkout: str, *sections: str) -> None:
    assert Path(cbmlib.__file__).is_relative_to(checkout), f"Python imports {cbmlib.__file__}."
    warnings.simplefilter("ignore")
    hashes = {}
    with Path("log").open("w") as log:
        for section in sections:
            for name, compute in globals()[f"{section}_section"]():
                try:
                    with redirect_stdout(log), redirect_stderr(log):
                        hashes[f"{section}: {name}"] = digest(compute())
                except Exception as error:
                    hashes[f"{section}: {name}"] = f"failed ({error!r})"
    Path("hashes.json").write_text(json.dumps(hashes))


if __name__ == "__main__":
    main(*sys.argv[1:])
