"""An audit's measurements, which share one set of rows and folds, and one model of y from c."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed

from cbmlib.auditing import verdict
from cbmlib.auditing.case import Blocks, Case, Parts
from cbmlib.auditing.findings import Example
from cbmlib.auditing.page import Audit
from cbmlib.device import small_fits
from cbmlib.environment import parse_jobs, progress
from cbmlib.errors import require_known, require_whole
from cbmlib.measures import Estimate, arrays, benign, conditional_entropy, field_scores, leakage
from cbmlib.measures.benign import Sides
from cbmlib.measures.learners import MIN_ROWS, basis_of, residuals
from cbmlib.measures.nested import Gain, leaks_from

ESTIMATORS = ("nested", "predictor", "matrix")
ROWS_PER_CLASS = 30  # the fewest at which the estimator's accuracy was measured
SCORED_ROWS = 2000  # ICL depends on the number of rows, and costs a search for each pair
EXAMPLES, SWAPS = 8, 5
WORTH_WORKERS = 15  # seconds of work, since each process must first import PyTorch


class Auditor:
    def __init__(self, case: Case, estimator: str, seed: int) -> None:
        require_known("estimator", estimator, ESTIMATORS)
        require_whole("seed", seed, 0, 2**32 - 1)
        self.case, self.estimator = case, estimator
        self.notes: list[str] = []
        self.rows, self.truth = case.usable(int(seed), self.notes)
        self.folds, self.parts = self.truth.folds, case.parts[self.rows]

    def run(self) -> Audit:
        found, finding = self._measured()
        # Outside `small_fits`, since the model itself runs here.
        found = replace(found, what_if_agreement=self._agreement())
        return replace(found, **verdict.judged(found, finding, self.parts))

    @small_fits()
    def _measured(self) -> tuple[Audit, verdict.Finding]:
        case, truth, representation = self.case, self.truth, self.case.representation[self.rows]
        whole = truth.leakage(representation)
        label_entropy = conditional_entropy(truth.y, np.zeros(len(truth.y)))
        finding = verdict.finding_of(
            truth, whole, representation, label_entropy, case.groups is not None
        )
        blank = arrays.ConceptStates.of(case.concepts, len(case.labels)).blank
        lost_a_class = self.folds.classes < arrays.class_indices(case.labels).max() + 1
        finding = verdict.despite_blanks(finding, blank.sum(1) > 0, lost_a_class)
        self._warn(whole)
        ceiling = self._mean(whole.entropy)
        found = Audit(
            rows=len(case.labels),
            rows_used=len(truth.y),
            classes=self.folds.classes,
            concepts=len(truth.c.names),
            groups=None if self.folds.groups is None else int(self.folds.units.max()) + 1,
            blank_concepts=int(blank.sum()),
            estimator=self.estimator,
            seed=self.folds.seed,
            **case.subject,
            finding=finding.finding,
            reason=finding.reason,
            smallest_leak=finding.smallest_leak,
            ceiling=replace(ceiling, low=max(ceiling.low, 0.0)),
            label_entropy=label_entropy,
            lone_rows=float((truth.given_c.twins == 0).mean()),
            **self._leakage(whole, representation),
            sufficiency=self._sufficiency(whole),
            examples=self._examples(whole) if finding.finding == "found" else [],
            **({} if finding.finding == "uninformative" else self._by_concept()),
            notes=self.notes,
        )
        return found, finding

    def _by_concept(self) -> dict[str, Any]:
        truth, parts = self.truth, self.parts
        grouped = {name for members in parts.concept_groups.values() for name in members}
        units = parts.concept_groups | {n: [n] for n in truth.c.names if n not in grouped}
        own = _joined(parts.own, units)
        leaks = _each("leakage", {name: partial(_leak, truth, own[name]) for name in own})
        return {
            "by_concept": leaks,
            "between_concepts": self._between_concepts(own, units),
            "scores": self._field_scores(parts) if own else {},
            "localization": self._localization(parts, units),
        }

    def _sufficiency(self, whole: Gain) -> Sides | None:
        if self.case.features is None:
            return None
        residual = (
            self.parts.residual
        )  # with no aligned part, all of the representation is residual
        left = whole if residual is None else benign.sufficiency_left(self.truth, residual)
        x, has_groups = self.case.features[self.rows], self.case.groups is not None
        right = benign.sufficiency_right(self.truth, x)
        sides = benign.paired_sides(left, right, self.folds)
        # The input may hold more than was learned of it; and its gain may be as false as a leak's.
        most = right.interval[1] if right.reads_all else right.entropy.mean()
        low, high = min(sides.difference.low, float(left.mean - most)), sides.difference.high
        if high < 0 and verdict.judged_gain(self.truth, right, x, has_groups).finding != "found":
            high = 0.0
        return replace(sides, difference=replace(sides.difference, low=low, high=high))

    def _agreement(self) -> Estimate | None:
        """The model's change when a row gets another's concepts, over the change called for.

        Both are taken along the first model's change. The second is read off the true labels, so
        that the first model's own errors cancel.
        """
        if self.case.what_if is None:
            return None
        rng, c = np.random.default_rng(self.folds.seed), self.case.concepts.to_numpy(np.float32)
        donors = np.array([rng.permutation(len(self.rows)) for _ in range(SWAPS)])
        sets = c[self.rows][np.vstack([np.arange(len(self.rows)), donors])]
        answers = self.case.what_if(self.rows, sets)[..., np.unique(self.case.labels[self.rows])]
        expected = self.truth.given_c.log_p.unseen.exp().numpy()
        products = ((answers[1:] - answers[0]) * (expected[donors] - expected)).sum(2)
        made = products.mean(0)
        truth = np.eye(self.folds.classes)[self.truth.y]
        called_for = 2 * ((truth - truth.mean(0)) * (expected - expected.mean(0))).sum(1)
        if called_for.mean() <= 2 * self.folds.margin(called_for):
            self.notes.append("The concepts say too little about the label for a what-if test.")
            return None
        ratio = made.mean() / called_for.mean()
        as_donor = np.bincount(donors.ravel(), products.ravel()) / SWAPS
        margin = self.folds.margin(made + as_donor - ratio * called_for) / called_for.mean()
        return Estimate(float(ratio), float(ratio - margin), float(ratio + margin))

    def _examples(self, whole: Gain) -> list[Example]:
        """Rows whose label the concepts miss and the representation gives, the clearest first."""
        labels, y, (without, with_leak) = self.case.labels[self.rows], self.truth.y, whole.answers
        known, first = self.case.class_names, np.unique(y, return_index=True)[1]
        names = [known[own] if known else str(own) for own in labels[first]]
        turned = np.flatnonzero((with_leak == y) & (without != y))
        turned = turned[np.argsort(-whole.values[0, turned], stable=True)]
        # Round by round, so that each class shows.
        turn = pd.Series(y[turned]).groupby(y[turned]).cumcount().to_numpy()
        shown = turned[np.argsort(turn, stable=True)][:EXAMPLES]
        return [Example(int(self.rows[row]), names[y[row]], names[without[row]]) for row in shown]

    def _mean(self, values: np.ndarray) -> Estimate:
        mean, margin = float(values.mean()), self.folds.margin(values)
        return Estimate(mean, mean - margin, mean + margin)

    def _leakage(self, nested: Gain, representation: np.ndarray) -> dict[str, Any]:
        if self.estimator == "nested":
            return {"leakage": Estimate.of(nested), "held_out": nested.held_out}
        rows = self.truth.c.indicators(), self.truth.y, representation
        measure = partial(leakage, *rows, groups=self.folds.groups, seed=self.folds.seed)
        published = measure(estimator=self.estimator)
        found = {"leakage": Estimate.of(published), "held_out": nested.held_out}
        if self.estimator == "predictor":
            return found
        excess = published - measure(estimator="matrix-permuted")
        return found | {"above_permuted": Estimate.of(excess)}

    def _between_concepts(
        self, own: Blocks, units: dict[str, list[str]]
    ) -> dict[str, dict[str, Estimate]]:
        if not own or len(units) < 2 or self.truth.c.soft:
            return {}
        states = self.truth.c
        codes = np.column_stack([arrays.pattern_ids(states.indicators(n)) for n in units.values()])
        calls = {
            n: partial(leaks_from, list(units).index(n), own[n], codes, self.folds) for n in own
        }
        return {
            source: {
                n: self._mean(values)
                for n, values in zip(units, gains.T, strict=True)
                if n != source
            }
            for source, gains in _each("concept to concept", calls).items()
        }

    def _field_scores(self, parts: Parts) -> dict[str, float]:
        """CTL, ICL, OIS and NIS are for 0/1 concepts, so they skip others, and blank rows."""
        states, folds, notes = self.truth.c, self.folds, self.notes
        two_states = np.where(states.blank, 0, states.codes).max(0) == 1
        kept = [i for i, name in enumerate(states.names) if two_states[i] and name in parts.own]
        kept = [i for i in kept if states.names[i] not in states.soft]
        rows = np.flatnonzero(~states.blank[:, kept].any(1))
        rows = np.random.default_rng(folds.seed).permutation(rows)[:SCORED_ROWS]
        test, c, y = ~folds.train[0].numpy()[rows], states.codes[rows], folds.y.numpy()[rows]
        kept = [i for i in kept if len(set(c[test, i])) == len(set(c[~test, i])) == 2]
        if len(kept) < 2 or len(rows) < MIN_ROWS or len(set(y)) < 2:
            notes.append(
                "CTL, ICL, OIS and NIS were not measured. They need two 0/1 concepts that vary, "
                f"and {MIN_ROWS} rows without a blank."
            )
            return {}
        if (len(rows), len(kept)) != states.codes.shape:
            notes.append(
                f"CTL, ICL, OIS and NIS are from {len(rows):,} rows and {len(kept)} concepts. They "
                f"take at most {SCORED_ROWS:,} complete rows, and 0/1 concepts that vary."
            )
        names, c = [states.names[i] for i in kept], c[:, kept]
        blocks = [parts.own[name][rows] for name in names]
        read = [parts.aligned.get(name, parts.own[name])[rows] for name in names]
        scores = field_scores.scalar_scores(read, c)
        return {
            "ctl": field_scores.ctl(scores, c, y, folds.seed),
            "icl": field_scores.icl(scores, c, folds.seed),
            "ois": field_scores.ois(blocks, c, test, folds.seed),
            "nis": field_scores.nis(blocks, scores, c, test, folds.seed),
        }

    def _localization(self, parts: Parts, units: dict[str, list[str]]) -> dict[str, Sides]:
        aligned, residual = _joined(parts.aligned, units), parts.residual
        if not aligned or residual is None:
            return {}
        if parts.is_derived or _is_linear_in(residual, np.hstack([*aligned.values()])):
            self.notes.append(
                "The aligned part is computed from the residual. As predicted, localization's left "
                "side is therefore 0 by construction."
                + " With the true concepts in place, it counts only what the residual has wrong."
                * parts.takes_truth
            )
        return _each(
            "localization", {n: partial(_localized, self.truth, units, n, parts) for n in aligned}
        )

    def _warn(self, whole: Gain) -> None:
        rows = len(self.truth.y)
        if soft := list(self.truth.c.soft):
            self.notes.append(
                f"The concepts {soft[:5]} are soft, so a leak is what goes beyond their scores. "
                "They must be the true scores, and not the model's own. Leakage between concepts "
                "is not measured."
            )
        if rows < max(1000, ROWS_PER_CLASS * self.folds.classes):
            self.notes.append(
                f"With {rows:,} rows in {self.folds.classes} classes the estimate may be far too "
                f"low. Aim for 1,500 rows, and {ROWS_PER_CLASS} a class."
            )
        if not whole.reads_all:
            self.notes.append(
                f"The estimator read the first {whole.axes.shape[1]} principal axes. A leak along "
                "the others is missed."
            )
        if whole.set_aside:
            self.notes.append(
                f"A gain of {whole.set_aside:.3f} nats was set aside, and counts only in the "
                "interval's upper end. It shows in rows whose concepts no other row has, so it may "
                "be a function of the concepts that was too intricate to learn."
            )


def _joined(blocks: Blocks, units: dict[str, list[str]]) -> Blocks:
    found = {unit: [blocks[n] for n in names if n in blocks] for unit, names in units.items()}
    return {unit: np.hstack(parts) for unit, parts in found.items() if parts}


def _leak(truth: benign.Truth, columns: np.ndarray) -> Estimate:
    return Estimate.of(truth.leakage(columns))


def _localized(truth: benign.Truth, units: dict[str, list[str]], unit: str, parts: Parts) -> Sides:
    assert parts.residual is not None
    return benign.localization(
        truth,
        units[unit],
        parts.aligned,
        parts.residual,
        concepts="true" if parts.takes_truth else "predicted",
        only_shortfall=True,
        others=[name for other in units if other != unit for name in units[other]],
    ).sides


def _is_linear_in(residual: np.ndarray, aligned: np.ndarray) -> bool:
    is_narrow = 0 < residual.shape[1] < len(residual) / 2
    return is_narrow and not residuals(aligned, basis_of(residual))[1].any()


def _each(title: str, calls: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
    """Their results. Once it shows that the rest will take long, they go to all cores."""
    waiting, found, start = list(calls.values()), [], time.monotonic()
    jobs = parse_jobs(os.environ.get("CBMLIB_JOBS") or None) or cpu_count()
    with progress(None, f"audit, {title}", total=len(waiting)) as bar:
        while waiting:
            found.append(waiting.pop(0)())
            bar.update()
            if (time.monotonic() - start) / len(found) * len(waiting) > WORTH_WORKERS:
                break
        workers = Parallel(max(1, min(jobs, len(waiting))), return_as="generator")
        for result in workers(delayed(_alone)(call) for call in waiting):
            found.append(result)
            bar.update()
    return dict(zip(calls, found, strict=True))


def _alone(call: Callable[[], Any]) -> Any:
    with small_fits():
        return call()
