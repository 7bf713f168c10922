"""Plain, Nested and both stages, fine-tuning an ImageNet ResNet-18 on the clothing photos."""

import sys

import coteach
from benchmarks.common import RESULTS, parse_column

if __name__ == "__main__":
    data = parse_column("clothing:lookalike")
    table = coteach.compare(
        data.get_path("train"),
        {"method": ["ce", "nested", "nested-coteaching"]},
        seeds=int(sys.argv[1]) if sys.argv[1:] else 1,
        test=data.get_path("test"),
        out=RESULTS / "finetuning",
        label_column=data.name,
        finetune=True,
        backbone="resnet18.tv_in1k",
        image_size=64,
        forget_rate=0.3,
    )
    print(table)
