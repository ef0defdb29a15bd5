"""The scales at which a notebook runs. Each notebook holds its own table of settings for them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from cbmlib.data import ConceptData, load
from cbmlib.data.catalog import INCOMPLETE, SOURCES
from cbmlib.data.synthetic import STAND_INS
from cbmlib.environment import data_folder, parse_cap, parse_scale
from cbmlib.errors import CbmlibError

Value = TypeVar("Value")


@dataclass(frozen=True, kw_only=True)
class Scale:
    """How much a run trains, and on which data. `scale_of` makes one, and describes its fields.

    - "recorded" trains nothing, and reads what a standard run measured.
    - "quick" trains briefly, with generated stand-ins in place of real data.
    - "standard" trains on real data, with frozen backbones.
    - "paper" has the papers' full settings.
    """

    name: str
    max_steps: int | None = None
    max_rows: int | None = None
    image_size: int | None = None
    weights: Path | None = None
    quick_is_whole: bool = False

    @property
    def is_recorded(self) -> bool:
        return self.name == "recorded"

    @property
    def stand_ins(self) -> bool:
        """Whether generated data takes the place of real data."""
        return self.name == "quick"

    @property
    def is_capped(self) -> bool:
        return bool(self.max_steps or self.max_rows or self.image_size)

    @property
    def seeds(self) -> int:
        """The number of seeds, unless a study is given another."""
        return self.choose(quick=3, standard=5, paper=5)

    @property
    def label(self) -> str:
        """What tables call the scale of the measurements. Recorded ones are a standard run's."""
        measured_at = "standard" if self.is_recorded else self.name
        return f"capped {measured_at}" if self.is_capped else measured_at

    @property
    def why_no_verdicts(self) -> str:
        """The reason why a run at this scale cannot judge a claim, or nothing if it can."""
        if self.stand_ins and not self.quick_is_whole:
            return "only a smoke run at the quick scale"
        return "the run was capped" if self.is_capped else ""

    def choose(self, *, quick: Value, standard: Value, paper: Value) -> Value:
        """Return this scale's entry of a table of settings. A record's is the standard one.

        Examples
        --------
        >>> scale_of("recorded").choose(quick=6, standard=60, paper=300)
        60
        """
        return {"quick": quick, "paper": paper}.get(self.name, standard)

    def read(self, name: str) -> ConceptData:
        """Return a built-in dataset with its images or texts, or else its stand-in."""
        if name in INCOMPLETE:
            return INCOMPLETE[name](self.read(name.removesuffix("-incomplete")))
        data = STAND_INS[name]() if self._stands_in_for(name) else load(name)
        if self.max_rows is None:
            return data
        description = f"{data.description}, at most {self.max_rows} rows a split"
        return replace(data.subsample(self.max_rows), description=description)

    def absent(self, name: str) -> list[str]:
        """List the real datasets that a run at this scale would look for and not find."""
        if self.is_recorded or self._stands_in_for(name):
            return []
        return [part for part in name.split("+") if not SOURCES[part].find(data_folder())]

    def _stands_in_for(self, name: str) -> bool:
        """Say whether generated data takes the place of the dataset `name`.

        `STAND_INS` maps the name of each real dataset that has a stand-in to its generator.
        """
        return self.stand_ins and name in STAND_INS


def scale_of(
    name: str | Scale | None = None,
    *,
    max_steps: int | str | None = None,
    max_rows: int | str | None = None,
    image_size: int | str | None = None,
    weights: str | Path | None = None,
    quick_is_whole: bool = False,
) -> Scale:
    """Return the scale that a notebook's parameters ask for.

    Parameters
    ----------
    name : {"recorded", "quick", "standard", "paper"}, optional
        The default is `CBMLIB_SCALE`, or else quick. A `Scale` stands for its name.
    max_steps, max_rows : int, optional
        Caps on each training stage and on each split. A capped run gives no verdict.
    image_size : int, optional
        In pixels, in place of the notebook's own. It counts as a cap.
    weights : path, optional
        A state dict of the backbone, in place of the download.
    quick_is_whole : bool
        Says that the notebook's quick run has the standard data and training, so it gets verdicts.

    Examples
    --------
    >>> scale_of("standard", max_steps=5).label
    'capped standard'
    """
    file = None if weights is None else Path(str(weights)).expanduser().resolve()
    if file and not file.is_file():
        raise CbmlibError(f"There is no file {weights}. Give the weights as a state dict's path.")
    scale = Scale(
        name=parse_scale(name.name if isinstance(name, Scale) else name),
        max_steps=parse_cap("max_steps", max_steps),
        max_rows=parse_cap("max_rows", max_rows),
        image_size=parse_cap("image_size", image_size),
        weights=file,
        quick_is_whole=quick_is_whole,
    )
    if scale.is_recorded and (scale.is_capped or scale.weights):
        raise CbmlibError(
            "The recorded scale trains nothing, so it takes no max_steps, max_rows, image_size or "
            "weights. Leave them out, or choose the scale 'quick' or 'standard'."
        )
    return scale
