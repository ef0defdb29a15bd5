"""Generated tables with an unused column, "code", which is known to be a group or to be none."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from numpy.random import Generator


def table(x: np.ndarray, y: np.ndarray, code: object) -> pd.DataFrame:
    features = pd.DataFrame(x).add_prefix("x")
    return features.assign(y=y.astype(int), c=np.arange(len(y)) % 2, code=code)


def patients(
    rng: Generator, count: int = 200, each: int = 4, features: int = 12, noise: float = 0.3
) -> pd.DataFrame:
    """Give each patient a point, rows around that point, and one coin flip as their label."""
    patient = rng.permutation(np.repeat(np.arange(count), each))
    x = rng.normal(size=(count, features))[patient]
    x += noise * rng.normal(size=x.shape)
    return table(x, rng.integers(2, size=count)[patient], patient)


def patients_in_few_features(rng: Generator) -> pd.DataFrame:
    """Add 46 features of pure noise, on a far larger scale, to four that show the patient."""
    rows = patients(rng, features=4, noise=0.2)
    return rows.join(pd.DataFrame(1000 * rng.normal(size=(len(rows), 46))).add_prefix("x_noise"))


def patients_with_blanks(rng: Generator) -> pd.DataFrame:
    """Write the ids as text, and blank out a fifth of them and of the features."""
    rows = patients(rng)
    rows["code"] = "P-" + rows["code"].astype(str)
    blanks = rng.random(rows.shape) < 0.2
    return rows.mask(blanks & ~rows.columns.isin(["y", "c"]))


def few_patients_return(rng: Generator) -> pd.DataFrame:
    """Keep a second row for only 60 of 600 patients."""
    rows = patients(rng, count=600, each=2)
    return rows[(rows["code"] < 60) | ~rows["code"].duplicated()]


def patients_with_changing_labels(rng: Generator) -> pd.DataFrame:
    rows = patients(rng)
    return rows.assign(y=(rows["x0"] + rng.normal(size=len(rows)) > 0).astype(int))


def patients_numbered_by_site(rng: Generator) -> pd.DataFrame:
    """Shift the patients by their site, which their id gives away."""
    rows = patients(rng)
    rows.iloc[:, :12] += 2 * rng.normal(size=(4, 12))[rows["code"] // 50]
    return rows


def ages(rng: Generator, rows: int = 1000, effect: float = 1.0) -> pd.DataFrame:
    """Let every feature, and the label, follow a smooth curve of the age."""
    age = rng.integers(18, 90, rows)
    curves = np.sin(age[:, None] * rng.uniform(0.02, 0.1, 12) + rng.uniform(0, 6, 12))
    return table(effect * curves + rng.normal(size=curves.shape), age > 55, age)


def dates_in_words(rng: Generator) -> pd.DataFrame:
    """Let the features drift with a date, whose spelling does not sort by time."""
    day = rng.integers(200, size=1000)
    x = day[:, None] / 10 * rng.normal(size=12) + rng.normal(size=(1000, 12))
    dates = pd.to_datetime(day, unit="D").strftime("%d %B")
    return table(x, day > 100, dates)


def sites(rng: Generator, count: int, effect: float) -> pd.DataFrame:
    """Let each site shift the features, and have its own share of positive labels."""
    site = rng.integers(count, size=1000)
    x = effect * rng.normal(size=(count, 12))[site] + rng.normal(size=(1000, 12))
    return table(x, rng.random(1000) < rng.uniform(0.2, 0.8, count)[site], site)


def finer_classes(rng: Generator, count: int, spread: float, kinship: float) -> pd.DataFrame:
    """Divide four classes into finer ones, which lie `spread` apart and share `kinship`."""
    fine = rng.integers(count, size=1200)
    x = spread * rng.normal(size=(count, 12))[fine] + kinship * rng.normal(size=(4, 12))[fine % 4]
    return table(x + rng.normal(size=x.shape), fine % 4, fine)


def rounded_feature(rng: Generator, features: int, step: float) -> pd.DataFrame:
    x = rng.lognormal(size=(600, features))
    return table(x, x[:, 0] > 1, (x[:, 0] / step).round() * step)


def unrelated(rng: Generator, rows: int, features: int) -> pd.DataFrame:
    x = rng.normal(size=(rows, features))
    return table(x, rng.integers(2, size=rows), rng.integers(rows // 3, size=rows))


World = Callable[[Generator], pd.DataFrame]
GROUPS: dict[str, World] = {
    "200 patients, 4 rows each": patients,
    "40 patients, 2 rows each": partial(patients, count=40, each=2),
    "25 patients, 40 rows each": partial(patients, count=25, each=40),
    "patients in 3 features": partial(patients, features=3, noise=0.15),
    "patients who differ as much as their rows do": partial(patients, features=30, noise=1.0),
    "patients in 4 of 50 features": patients_in_few_features,
    "patients with blanks and text ids": patients_with_blanks,
    "a tenth of the patients return": few_patients_return,
    "patients whose labels change": patients_with_changing_labels,
    "patients numbered by site": patients_numbered_by_site,
}
NO_GROUPS: dict[str, World] = {
    "age, with an effect": ages,
    "age, which all but fixes the inputs": partial(ages, effect=30.0),
    "age, in 150 rows": partial(ages, rows=150, effect=5.0),
    "dates in words, with a drift": dates_in_words,
    "sex, with a strong effect": partial(sites, count=2, effect=3.0),
    "8 sites, with a strong effect": partial(sites, count=8, effect=3.0),
    "40 sites, with a strong effect": partial(sites, count=40, effect=3.0),
    "100 sites, with an effect": partial(sites, count=100, effect=0.7),
    "12 finer classes, far apart": partial(finer_classes, count=12, spread=3.0, kinship=0.0),
    "40 finer classes that overlap": partial(finer_classes, count=40, spread=1.0, kinship=0.0),
    "40 finer classes within classes": partial(finer_classes, count=40, spread=2.0, kinship=3.0),
    "a rounded copy of the only feature": partial(rounded_feature, features=1, step=0.2),
    "a rounded copy of one of 3 features": partial(rounded_feature, features=3, step=0.01),
    "unrelated, in 90 rows of 300 features": partial(unrelated, rows=90, features=300),
    "unrelated, in 1,000 rows": partial(unrelated, rows=1000, features=5),
}
