"""What the name of a column or a file says that it holds, where its cells alone cannot tell.

Each pattern is matched against the whole name, as `words_of` writes it.
"""

import re
import unicodedata

_PEOPLE = (
    "annotator|applicant|author|caregiver|client|clinician|contact|customer|doctor|donor|driver|"
    "employee|father|grader|inspector|manager|member|mother|nurse|observer|operator|owner|"
    "participant|passenger|pathologist|patient|person|physician|player|radiologist|rater|reader|"
    "respondent|reviewer|speaker|student|surgeon|teacher|technician|user"
)
_RECORDS = (
    "account|accession|animal|case|chart|encounter|entry|exam|image|invoice|item|line|obs|order|"
    "pat|phone|record|row|sample|serial|specimen|study|subj|subject|ticket|transaction"
)
_PLACES = "cent(er|re)|city|clinic|country|county|district|hospital|region|school|site|state|ward"
_INDIVIDUALS = (
    "client|customer|donor|mouse|participant|patient|person|rat|respondent|speaker|subj|user|"
    "volunteer"
)
_KINDS_TOO = "animal|case|recording|slide|subject|video"  # in words, these are topics or species
_NUMBER = "id|no|nr|nbr|num|number|nummer|numero|code|key|#"

# Ids, from the surest name to the least sure.
PERSON_ID = re.compile(rf"({_PEOPLE}|subject) ?id")
ID = re.compile(
    rf"(.* )?(id|[epu]id|[gu]uid|identifier|mrn|ssn|seqn|barcode)|id ({_NUMBER}|{_PEOPLE})"
    rf"|(.* )?({_PEOPLE}|{_RECORDS})( ?({_NUMBER}|index))+"
    r"|index|idx|row|accession|serial|phone|patient|subject|participant|user"
)
POSSIBLE_ID = re.compile(
    rf"id( .*|\d+)|.* id .*|(r|s|pt|u?subj)id|(.* )?({_NUMBER})|{_RECORDS}|{_PEOPLE}|ref|编号|番号"
)
# Someone or something that may have given several rows.
INDIVIDUAL = re.compile(
    rf"({_INDIVIDUALS}) ?({_NUMBER}|name)?|({_KINDS_TOO}) ?({_NUMBER})|p?id|mrn|ssn"
)
INDIVIDUAL_IF_NUMBERED = re.compile(_KINDS_TOO)

# People's names, surely and possibly.
NAME = re.compile(
    rf"(.* )?((first|last|full|given|family|middle|maiden|fore|sur|nick|vor|nach|{_PEOPLE}) ?name"
    r"|e ?mail( address)?|prenom|apellidos?|фамилия|姓名|氏名)"
)
PERSON = re.compile(rf"names?|nom|nombre|nome|who|.* by|(.* )?({_PEOPLE})")

# Things that can be mistaken for ids, for people's names and for individuals.
MEASUREMENT = re.compile(
    r"(.* )?(age|amount|area|cost|count|date|day|depth|distance|dose|duration|height|hour|income|"
    r"length|level|mass|minute|month|price|pressure|rank|salary|score|size|temperature|time|"
    r"timestamp|volume|week|weight|width|year|cm|gram|kg|mg|ml|mm)s?( .*)?"
)
THING = re.compile(
    rf"(.* )?({_PLACES}|brand|breed|category|colou?r|company|department|diagnosis|disease|drug|"
    r"job|medication|model|occupation|product|species|team|treatment|type|variety)( name)?"
)
SETTING = re.compile(rf"(.* )?({_PLACES}|age|date|day|week|month|year)( (id|code|name))?")

# The words for each split.
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def splits_named_in(name: str) -> set[str]:
    """Return the splits that a name such as TrainSet2.csv or is_valid mentions."""
    return {SPLITS[word] for word in re.findall("[a-z]+", words_of(name)) if word in SPLITS}


def words_of(text: object) -> str:
    """Turn PatientID or Prénom into patient id or prenom."""
    unaccented = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", str(text)))
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unaccented)
    return " ".join(re.findall(r"[^\W_]+|#", parted.casefold()))
