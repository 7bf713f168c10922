"""Groups of images, from their names."""

import re
from dataclasses import replace

from coteach.data.listing import Listing, ReadOptions, normalise_image_name
from coteach.errors import CoteachError, format_parameter, quote_name

# Roboflow names every augmented copy NAME.rf.HASH.
ROBOFLOW_PATTERN = re.compile(r"([^/]+)\.rf\.[0-9a-f]{8,}\b", re.IGNORECASE)


def assign_groups(listing: Listing, options: ReadOptions) -> Listing:
    """The group is what the pattern's groups capture, or else its whole match."""
    rows, pattern = listing.rows, options.group_pattern or options.default_group_pattern
    if "group" in listing.columns or (not pattern and any(rows.groups)):
        return listing
    if pattern:
        matches = map(re.compile(pattern).search, map(normalise_image_name, rows.names))
        groups = ["/".join(match.groups("")) or match[0] if match else "" for match in matches]
        if options.group_pattern and not any(groups) and rows.names:
            raise CoteachError(
                f"{format_parameter('group_pattern', pattern)} matches no image name, "
                f"such as {quote_name(rows.names[0])}"
            )
        groups = [found or own for found, own in zip(groups, rows.groups, strict=True)]
    else:
        groups = list(map(_find_roboflow_group, rows.names, rows.labels))
    return replace(listing, rows=replace(rows, groups=groups)) if any(groups) else listing


def find_roboflow_name(name: str) -> str:
    match = ROBOFLOW_PATTERN.search(normalise_image_name(name)) if ".rf." in name else None
    return match[1] if match else ""


def _find_roboflow_group(name: str, label: str) -> str:
    """The group includes the label, because sources of different classes often share a name."""
    return f"{label}/{source}" if (source := find_roboflow_name(name)) else ""
