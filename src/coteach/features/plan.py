"""All that decides an image's features."""

from dataclasses import dataclass, replace
from typing import Self

from coteach.config.readouts import OUTPUT
from coteach.config.settings import NO_CASCADE
from coteach.features.adapter import Adapter
from coteach.features.cascade.model import Cascade


@dataclass(frozen=True)
class FeaturePlan:
    """Field names, here and in the fields' types, are the stored keys.

    The features are the backbone's readouts, then those of its adapted blocks, then the output of
    the cascade's large backbone.
    """

    backbone: str
    image_size: int  # of the input, and of the large backbone
    first_pass_size: int  # to which the input is shrunk for `backbone`
    short_edge: int | None = None
    precision: str = "auto"  # or float32, which rules out int8
    pretrained: bool = True
    readouts: tuple[str, ...] = (OUTPUT,)
    adapter: Adapter | None = None
    cascade: Cascade | None = None
    key: str = ""  # a digest of the data and the settings for which it was made

    def list_backbones(self) -> list[str]:
        return [self.backbone, *([self.cascade.backbone] if self.cascade else [])]

    def relocate(self, draft: "FeaturePlan") -> Self:
        """This plan, with the paths that `draft` has for the same weights."""
        cascade = self.cascade
        if cascade and draft.cascade:
            cascade = replace(cascade, backbone=draft.cascade.backbone)
        return replace(self, backbone=draft.backbone, cascade=cascade)

    def get_settings(self) -> dict[str, object]:
        """The settings that give this plan again, on the same data."""
        cascade = self.cascade
        return {
            "backbone": self.backbone,
            "image_size": self.image_size,
            "first_pass_size": self.first_pass_size,
            "readouts": ",".join(self.readouts),
            "adapt": self.adapter is not None,
            "cascade": cascade.backbone if cascade else NO_CASCADE,
            "cascade_share": cascade.share if cascade else None,
            "time_limit": None,
        }
