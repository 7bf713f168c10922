"""The names of readouts. `6:mean` is the mean of the patch tokens after a transformer's block 6."""

from collections.abc import Sequence

from coteach.errors import build_unknown_name_error

AUTO = "auto"
OUTPUT = "output"  # the backbone's own, which is the only one that every backbone has
TOKENS = "tokens"  # the input of the adapted blocks; not a readout that users choose
POOLINGS = ("mean", "max", "centre")
DEPTH_COUNT = 4


def list_readouts(block_count: int) -> tuple[str, ...]:
    depths = {max(1, block_count * step // DEPTH_COUNT) for step in range(1, DEPTH_COUNT + 1)}
    return OUTPUT, *(f"{depth}:{pooling}" for depth in sorted(depths) for pooling in POOLINGS)


def get_depth_share(readouts: Sequence[str], available: Sequence[str]) -> float:
    """The share of the backbone's blocks that `readouts` need."""
    depths = {name: int(name.partition(":")[0]) for name in available if name != OUTPUT}
    if not set(readouts) <= depths.keys():
        return 1
    return max(depths[name] for name in readouts) / max(depths.values())


def get_trunk_depth(block_count: int) -> int:
    """How many blocks stay frozen under the adapted ones."""
    return max(1, 2 * block_count // 3)


def parse_readouts(text: str, available: Sequence[str]) -> tuple[str, ...]:
    """The comma-separated names in `text`, in the order of `available`."""
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in available:
            raise build_unknown_name_error("readout", name, available)
    return tuple(name for name in available if name in names)
