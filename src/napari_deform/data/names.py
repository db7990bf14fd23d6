"""Structure names from files and layers, which vary in letter case and may contain a patient's name."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count

from napari_deform.core.errors import DeformError
from napari_deform.data.annotations import BACKGROUND_NAME, EMPTY_MASK, IGNORE, Annotation
from napari_deform.data.structures import DEFAULT_LINE_NAME, DEFAULT_NAME
from napari_deform.geometry.scan import Scan, get_patient_keys

WORD_PATTERN = re.compile(r"[^\W_]+")
# These tell the parts and sides of an organ apart, so they are kept even if only one case has them.
QUALIFIERS = "inner outer left right l r upper lower anterior posterior medial lateral wall lumen cavity"
RESERVED_WORDS = (IGNORE, EMPTY_MASK, BACKGROUND_NAME, DEFAULT_NAME, DEFAULT_LINE_NAME, *QUALIFIERS.split())

type NamedScan = tuple[Scan, str]  # a scan, and the name of one of its structures


def unify_letter_case(annotations: Sequence[Annotation]) -> list[Annotation]:
    """Return `annotations` with names that differ only in letter case set to their most common spelling.

    Spellings that occur together in one scan are different structures, and are unchanged.
    """
    named_scans = dict.fromkeys((annotation.scan, annotation.name) for annotation in annotations)
    counts_per_scan = Counter((scan, name.casefold()) for scan, name in named_scans)
    distinct_keys = {key for (_, key), spelling_count in counts_per_scan.items() if spelling_count > 1}
    spellings: dict[str, str] = {}
    for name, _ in Counter(name for _, name in named_scans).most_common():
        if name.casefold() not in distinct_keys:
            spellings.setdefault(name.casefold(), name)
    return [
        replace(annotation, name=spellings.get(annotation.name.casefold(), annotation.name))
        for annotation in annotations
    ]


def anonymize_names(annotations: Sequence[Annotation], typed_names: Collection[str] = ()) -> list[Annotation]:
    """Return `annotations` with the words that may name a patient removed from their names.

    The names in `typed_names`, which the user entered, are unchanged. So are those of a single case.
    `DeformError` is raised if the removal would merge a name with what may be another structure.
    """
    named_scans = list(dict.fromkeys((annotation.scan, annotation.name) for annotation in annotations))
    if len({scan for scan, _ in named_scans}) < 2:
        return list(annotations)
    public_words = _find_public_words(named_scans)
    used_names = set(named_scans)
    new_names = {}
    fallback_ids = count(1)
    for scan, name in named_scans:
        is_label_value = name.isdigit() and len(name) < 4
        if public_words[scan, name] == WORD_PATTERN.findall(name) or name in typed_names or is_label_value:
            continue
        public_name = " ".join(public_words[scan, name])
        if public_name and (scan, public_name) not in used_names:
            new_names[scan, name] = public_name
        else:
            new_names[scan, name] = f"structure {next(fallback_ids)}"
        used_names.add((scan, public_name))
    _check_unambiguous(new_names, named_scans)
    return [
        replace(annotation, name=new_names.get((annotation.scan, annotation.name), annotation.name))
        for annotation in annotations
    ]


def _find_public_words(named_scans: Sequence[NamedScan]) -> dict[NamedScan, list[str]]:
    """Return the words of each name that cannot identify a patient."""
    patients = get_patient_keys([scan for scan, _ in named_scans])
    patients_by_word = defaultdict(set)
    for scan, name in named_scans:
        for word in _get_word_set(name):
            patients_by_word[word].add(patients[scan])
    public_words = {}
    stems = set()  # what remains of the names that have a patient's word
    for scan, name in named_scans:
        words = WORD_PATTERN.findall(name)
        public_words[scan, name] = [
            word
            for word in words
            if len(patients_by_word[word.lower()]) > 1 or word.lower() in RESERVED_WORDS
        ]
        if public_words[scan, name] != words:
            stems.add(_get_word_set(" ".join(public_words[scan, name])))
        elif case_words := _get_word_set(name) & _get_word_set(scan.name):
            # Words of the case's own name are a patient's, if other patients have the rest of the name.
            rest = _get_word_set(name) - case_words
            first_word_patients = patients_by_word[min(case_words)]
            if all(patients_by_word[word] > first_word_patients for word in rest):
                stems.add(rest)

    # A patient with several scans has their words in several cases, where others have only the stem.
    word_sets_by_scan = defaultdict(list)
    for scan, name in named_scans:
        word_sets_by_scan[scan].append(_get_word_set(name))
    for stem in filter(None, stems):
        for (scan, name), words in public_words.items():
            if stem < _get_word_set(name) and sum(stem <= other for other in word_sets_by_scan[scan]) == 1:
                words[:] = [word for word in words if word.lower() in {*stem, *RESERVED_WORDS}]
    return public_words


def _get_word_set(text: str) -> frozenset[str]:
    return frozenset(WORD_PATTERN.findall(text.lower()))


def _check_unambiguous(new_names: Mapping[NamedScan, str], named_scans: Sequence[NamedScan]) -> None:
    """Raise `DeformError` for a rare variant of a name, unless its other words are in its case's name."""
    plain_counts = Counter(name for scan, name in named_scans if (scan, name) not in new_names)
    variant_counts = Counter(new_names.values())
    for (scan, name), new_name in new_names.items():
        removed_words = _get_word_set(name) - _get_word_set(new_name)
        if plain_counts[new_name] >= variant_counts[new_name] and not removed_words <= _get_word_set(
            scan.name
        ):
            raise DeformError(
                f"{scan.name}: {name} may be the {new_name} of other cases, or another structure; "
                "rename it, or select structures with --label"
            )
