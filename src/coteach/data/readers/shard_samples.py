"""The members of a WebDataset shard, grouped into samples.

A member's key is its path up to the first dot of its name, and the rest is its extension. Two cases
that the `webdataset` package splits or merges wrongly are also read: members of one sample that are
not adjacent, and keys that contain dots.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from coteach.data.images import EXTENSIONS, OTHER_EXTENSIONS
from coteach.data.sources.archives.members import Member
from coteach.data.sources.archives.tar_format import TEXT_SUFFIXES


@dataclass
class Sample:
    files: dict[str, Member] = field(default_factory=dict)  # by extension, in lower case
    duplicate_name: str = ""  # of a member that contradicts another of the same name


def get_suffix(name: str) -> str:
    return os.path.splitext(f"_{name.rpartition('/')[2]}")[1].lower()


def is_image_name(name: str) -> bool:
    return (suffix := get_suffix(name)) in EXTENSIONS or suffix in OTHER_EXTENSIONS


def group_samples(
    members: list[Member], has_label: Callable[[Member], bool], image_extension: str | None
) -> list[Sample]:
    """Return the samples in order. `has_label` tells whether a text file gives a label, and
    `image_extension` is the extension that the user chose, if any."""
    by_prefix = defaultdict(list)
    for member in members:
        by_prefix[_list_prefixes(member.name)[-1]].append(member)
    keys: dict[str, str] = {}
    for prefix, group in by_prefix.items():
        extensions = [member.name[len(prefix) + 1 :].lower() for member in group]
        if image_extension not in extensions and any("." in e for e in extensions):
            keys |= _find_dotted_keys(group, has_label)
        else:
            keys |= dict.fromkeys((member.name for member in group), prefix)
    samples, latest = [], dict[str, Sample]()
    for key, adjacent in itertools.groupby(members, lambda member: keys[member.name]):
        sample, earlier = _build_sample(key, adjacent), latest.get(key)
        repeated = earlier.files.keys() & sample.files.keys() if earlier else set()
        if earlier and not repeated:
            earlier.files |= sample.files
            earlier.duplicate_name = earlier.duplicate_name or sample.duplicate_name
            continue
        # Concatenated shards repeat a key with complete samples. In any other repetition, it is
        # ambiguous which label belongs to which image.
        if earlier and not (_is_complete(sample) and _is_complete(earlier)):
            sample.duplicate_name = sample.files[min(repeated)].name
        samples.append(sample)
        latest[key] = sample
    return samples


def _build_sample(key: str, members: Iterable[Member]) -> Sample:
    sample = Sample()
    for member in members:
        if (extension := member.name[len(key) + 1 :].lower()) in sample.files:
            sample.duplicate_name = member.name
        sample.files[extension] = member
    return sample


def _is_complete(sample: Sample) -> bool:
    names = [member.name.lower() for member in sample.files.values()]
    return any(map(is_image_name, names)) and any(name.endswith(TEXT_SUFFIXES) for name in names)


def _list_prefixes(path: str) -> list[str]:
    """Return the path up to each dot of its name, longest first: `a.b`, `a` for `a.b.jpg`."""
    start = path.rfind("/") + 1
    return [path[:i] for i in reversed(range(start, len(path))) if path[i] == "."] or [path]


def _find_dotted_keys(members: list[Member], has_label: Callable[[Member], bool]) -> dict[str, str]:
    """Map the name of each member to its key: the longest prefix that a label's file shares with an
    image. So `a.1.jpg` and `a.1.cls` have the key `a.1`, and `a.rgb.png` and `a.cls` have `a`."""
    image_prefixes = {p for m in members if is_image_name(m.name) for p in _list_prefixes(m.name)}
    texts = [member for member in members if member.name.lower().endswith(TEXT_SUFFIXES)]
    texts = list(filter(has_label, texts)) or texts
    keys = {key for member in texts for key in _find_longest_prefix(member.name, image_prefixes)}
    # The label of a missing `a.1.jpg` must not pass to an unlabelled `a.2.jpg` through the key `a`.
    stems = {_list_prefixes(member.name)[0] for member in texts}
    keys -= {prefix for key in keys for prefix in _list_prefixes(f"{key}.")[1:]} - stems
    return {
        member.name: next(_find_longest_prefix(member.name, keys), _list_prefixes(member.name)[0])
        for member in members
    }


def _find_longest_prefix(path: str, candidates: set[str]) -> Iterator[str]:
    """Yield at most one prefix."""
    return itertools.islice((p for p in _list_prefixes(path) if p in candidates), 1)
