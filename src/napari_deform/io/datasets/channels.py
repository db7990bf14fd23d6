"""Recognition, by name, of files that are channels of one scan."""

import re
from collections import defaultdict
from collections.abc import Iterable

NNUNET_DIRECTORIES = ("imagestr", "imagests")
NNUNET_CHANNEL = re.compile(r"(.+)_(\d{4})")
BRATS_CHANNEL = re.compile(r"(.+)[-_](flair|t1|t1ce|t1gd|t2|t2f|t1n|t1c|t2w)", re.I)
CONTRAST_ALIASES = {"t2f": "flair", "t1n": "t1", "t1c": "t1ce", "t1gd": "t1ce", "t2w": "t2"}


def group_channel_names(names: Iterable[str], allow_numbered: bool) -> dict[str, list[str]]:
    """Return for each scan the `names` of its channels, in an order that is the same for all scans.

    Endings such as `_0001` count only with `allow_numbered`, because they could also be case numbers.
    """
    channels_by_scan: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        match = BRATS_CHANNEL.fullmatch(name)
        if match is None and allow_numbered:
            match = NNUNET_CHANNEL.fullmatch(name)
        if match:
            ending = match[2].lower()
            channels_by_scan[match[1]][CONTRAST_ALIASES.get(ending, ending)] = name
    return {
        scan_name: [channels[ending] for ending in sorted(channels)]
        for scan_name, channels in channels_by_scan.items()
        if _is_complete(set(channels))
    }


def _is_complete(endings: set[str]) -> bool:
    """Return whether `endings` are all four BraTS contrasts, or consecutive indices from 0000.

    Two or three contrasts could equally be independent scans.
    """
    consecutive_indices = {f"{index:04}" for index in range(len(endings))}
    return endings in (set(CONTRAST_ALIASES.values()), consecutive_indices)
