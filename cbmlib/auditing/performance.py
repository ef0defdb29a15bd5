"""Whether a model is any good: its skill against guessing, its recalls and its calibration.

To *guess* is to give every row the class frequencies of the scored rows, which no constant answer
beats. Skill is judged by log loss, since a good model of a rare disease may be no more accurate
than one that always says "healthy". `y` (rows,) numbers the classes from 0, and indexes the columns
of `probabilities` (rows, classes). Rows that share an entry in `groups` are not independent.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import scipy  # its parts are slow to import, and load when they are first used

from cbmlib.data import ConceptData
from cbmlib.measures import Estimate, Sample
from cbmlib.models import RECIPES, ConceptModel, predict
from cbmlib.models.inference import Prediction, decided
from cbmlib.scoring import auc_by_row

LEAST_PROBABILITY = 1e-7  # about the precision of float32; it keeps a log loss finite
USEFUL_SHARE = 0.1  # of guessing's log loss: while such a gain is possible, skill stays unknown
USEFUL_AUC = 0.55
LARGE_GAP = 0.05  # between a mean probability and the share of rows that it should equal
POOR_RECALL = 0.7
BINS = 10
SIMULATIONS = 200


@dataclass(frozen=True)
class Skill:
    """How a model compares with guessing."""

    beats_guessing: str  # "yes", "no" or "unknown"
    gain: Estimate  # guessing's log loss less the model's, in nats, paired by row
    separates_classes: bool  # whether its AUC is clearly above chance, as it may be without skill

    @classmethod
    def of(cls, gains: Sample, auc: Sample | None, y: np.ndarray) -> "Skill":
        """Judge a model by the values of `gains_over_guessing`, and by its mean AUC over classes.

        The interval is widened by three nats in all. A model that knows nothing gains that much in
        at most 1 of e^3 = 20 draws of independent rows, however few they are.
        """
        low, high = gains.interval
        gain = Estimate(gains.mean, low - 3 / len(y), high + 3 / len(y))
        if gain.low > 0:
            beats_guessing = "yes"
        elif len(np.unique(y)) < 2:  # guessing is then perfect, and says nothing of the model
            beats_guessing = "unknown"
        elif gain.high < USEFUL_SHARE * guessing_losses(y).mean():
            beats_guessing = "no"
        else:
            beats_guessing = "unknown"
        return cls(beats_guessing, gain, auc is not None and _is_above_chance(auc, y))

    @property
    def tone(self) -> str:
        """How a page shows this news."""
        return {"yes": "good", "no": "bad", "unknown": "unknown"}[self.beats_guessing]

    def warning(self, subject: str) -> str:
        """Return the sentence that says so if the `subject` does not beat guessing, or else ""."""
        if self.beats_guessing == "yes":
            return ""
        if self.beats_guessing == "unknown":
            return f"{subject} is not shown to be better than guessing: the rows are too few."
        if self.separates_classes:
            return (
                f"{subject} gives probabilities that are no better than guessing, although it does "
                "tell the classes apart."
            )
        return f"{subject} is no better than guessing."


@dataclass(frozen=True)
class Recall:
    """Of the `rows` that truly have a class or a concept, how many the model `found`."""

    found: int
    rows: int
    share: Estimate

    @classmethod
    def of(cls, is_found: np.ndarray, units: np.ndarray) -> "Recall":
        """Count the mask `is_found`, with Clopper and Pearson's interval for its distinct units."""
        share = float(is_found.mean())
        hits, misses = len(np.unique(units)) * np.array([share, 1 - share])
        low = scipy.special.betaincinv(hits, misses + 1, 0.025) if hits else 0
        high = scipy.special.betaincinv(hits + 1, misses, 0.975) if misses else 1
        return cls(int(is_found.sum()), len(is_found), Estimate(share, float(low), float(high)))


@dataclass(frozen=True, kw_only=True)
class Performance:
    """A model's unaided predictions, scored. A class or concept that no row has gets no recall."""

    rows: int
    skill: Skill
    log_loss: float
    guessing_log_loss: float
    accuracy: float
    majority_accuracy: float
    confidence: float  # the mean probability of the predicted class
    frequency_gap: float  # total variation between its mean probabilities and the class frequencies
    calibration_error: float  # the expected one, ECE
    calibration_noise: float  # which a calibrated model's error stays below in 95% of draws
    class_recall: dict[str, Recall]
    concept_recall: dict[str, Recall] = field(default_factory=dict)
    concept_specificity: dict[str, Recall] = field(default_factory=dict)  # its absence's recall

    @property
    def is_overconfident(self) -> bool:
        return self.confidence - self.accuracy > max(LARGE_GAP, self.calibration_noise)

    @property
    def expects_other_frequencies(self) -> bool:
        """Whether it fails to beat guessing as a model trained on balanced classes would."""
        return self.skill.beats_guessing == "no" and self.frequency_gap > LARGE_GAP

    @property
    def poor_classes(self) -> dict[str, Recall]:
        return _poor(self.class_recall)

    @property
    def poor_concepts(self) -> dict[str, Recall]:
        absences = {f"not {name}": recall for name, recall in self.concept_specificity.items()}
        return _poor(absences | self.concept_recall)


def performance_of_model(model: ConceptModel, data: ConceptData, split: str) -> Performance:
    """Score a model on one split. Its concepts are scored too, if it learns some and shows them."""
    return performance_of_prediction(predict(model, data[split].x), model, data, split)


def performance_of_prediction(
    prediction: Prediction, model: ConceptModel, data: ConceptData, split: str
) -> Performance:
    """Do as `performance_of_model`, given the model's `prediction` for that split."""
    rows = data[split]
    performance = performance_of(prediction.probabilities, rows.y, data.class_names, rows.groups)
    if model.is_opaque or not RECIPES[model.spec.recipe].learns_concepts:
        return performance
    return with_concepts(performance, prediction.concept_probabilities, data, split)


def performance_of(
    probabilities: np.ndarray, y: np.ndarray, class_names: Sequence[str], groups: np.ndarray | None
) -> Performance:
    """Score class probabilities against the labels."""
    units = np.arange(len(y)) if groups is None else np.unique(groups, return_inverse=True)[1]
    is_right = probabilities.argmax(1) == y
    confidence = probabilities.max(1).astype(float)
    gains = Sample(gains_over_guessing(probabilities, y), groups)
    one_hot = y[:, None] == np.arange(probabilities.shape[1])
    auc = auc_by_row(one_hot, probabilities)
    guessing_log_loss = float(guessing_losses(y).mean())
    return Performance(
        rows=len(y),
        skill=Skill.of(gains, Sample(auc, groups), y),
        log_loss=guessing_log_loss - gains.mean,
        guessing_log_loss=guessing_log_loss,
        accuracy=float(is_right.mean()),
        majority_accuracy=float(np.bincount(y).max() / len(y)),
        confidence=float(confidence.mean()),
        frequency_gap=float(np.abs(probabilities.mean(0) - one_hot.mean(0)).sum() / 2),
        calibration_error=_calibration_error(confidence, is_right),
        calibration_noise=_calibration_noise(confidence, units),
        class_recall={
            class_names[label]: Recall.of(is_right[y == label], units[y == label])
            for label in np.unique(y)
        },
    )


def with_concepts(
    performance: Performance, chances: np.ndarray, data: ConceptData, split: str
) -> Performance:
    """Add each concept's recall, from the model's `chances` (rows, k) that it is present.

    A *category* is several concepts, its states, of which one is present. Its states get no
    specificity, since a state that is wrongly seen is another state missed.
    """
    rows = data[split]
    categories = list(data.categories.values())
    states = {column for columns in categories for column in columns}
    is_present = decided(rows.states, categories)
    is_right = decided(chances, categories) == is_present
    is_known = ~np.isnan(rows.c)
    recall = {}
    specificity = {}
    for column, name in enumerate(data.concept_names):
        present = is_known[:, column] & is_present[:, column]
        absent = is_known[:, column] & ~is_present[:, column]
        if present.any():
            recall[name] = Recall.of(is_right[present, column], rows.units[present])
        if absent.any() and column not in states:
            specificity[name] = Recall.of(is_right[absent, column], rows.units[absent])
    return replace(performance, concept_recall=recall, concept_specificity=specificity)


def guessing_losses(y: np.ndarray) -> np.ndarray:
    """Return each row's log loss under the class frequencies."""
    return -np.log(np.bincount(y)[y] / len(y))


def gains_over_guessing(probabilities: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return a value for each row, whose mean is guessing's log loss less the model's.

    Every class is given the same mean, so that resampling holds the classes' sizes fixed. The
    number of a rare class's rows would otherwise widen the interval, and hide a good model.
    """
    of_label = probabilities[np.arange(len(y)), y].astype(float)
    gains = guessing_losses(y) + np.log(of_label.clip(min=LEAST_PROBABILITY))
    class_means = np.bincount(y, gains)[y] / np.bincount(y)[y]
    return gains - class_means + gains.mean()


def _is_above_chance(auc: Sample, y: np.ndarray) -> bool:
    """Say whether the mean AUC over the classes of `y` is clearly useful.

    Resampling cannot show the luck of a class with two or three rows. So the AUC must also lie two
    standard errors above 0.5, by Mann and Whitney's variance for scores that know nothing.
    """
    sizes = np.unique(y, return_counts=True)[1]
    if len(sizes) < 2:
        return False
    error_by_chance = np.sqrt((1 / (12 * sizes)).sum()) / (len(sizes) - 1)
    return bool(auc.interval[0] > USEFUL_AUC and auc.mean > 0.5 + 2 * error_by_chance)


def _poor(recalls: dict[str, Recall]) -> dict[str, Recall]:
    """Return the recalls that are poor, the most surely poor first."""
    ranked = sorted(recalls.items(), key=lambda item: item[1].share.high)
    return {name: recall for name, recall in ranked if recall.share.estimate < POOR_RECALL}


def _calibration_error(confidence: np.ndarray, is_right: np.ndarray) -> float:
    """Return the mean gap between confidence and accuracy, within equal bins of confidence."""
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - is_right)).sum() / len(bins))


def _calibration_noise(confidence: np.ndarray, units: np.ndarray) -> float:
    """Return the 95th percentile of the calibration error, were each confidence exactly right.

    `units` numbers each row's group from 0. A group's rows share their luck, as they may in truth.
    """
    rng = np.random.default_rng(0)
    errors = [
        _calibration_error(confidence, rng.random(units.max() + 1)[units] < confidence)
        for _ in range(SIMULATIONS)
    ]
    return float(np.quantile(errors, 0.95))
