"""The models that training steps are timed on, each with a batch."""

from collections.abc import Callable

import torch
from torch import nn

Workload = tuple[nn.Module, torch.Tensor]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(
                nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
                nn.BatchNorm2d(outputs),
                nn.ReLU(),
            ),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)),
        )
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + self.skip(x))


def small() -> Workload:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), torch.randn(32, 64)


def mlp() -> Workload:
    layers = [layer for _ in range(6) for layer in (nn.Linear(1024, 1024), nn.GELU())]
    return nn.Sequential(*layers), torch.randn(32, 1024)


def resnet() -> Workload:
    widths = [64, 64, 64, 128, 128, 256, 256, 256, 512, 512]
    blocks = [Residual(a, b, b // a) for a, b in zip(widths, widths[1:], strict=False)]  # noqa: RUF007
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))
    return nn.Sequential(nn.Conv2d(3, 64, 3, 2, 1), *blocks, *head), torch.randn(8, 3, 32, 32)


def transformer() -> Workload:
    layers = [nn.TransformerEncoderLayer(384, 6, 1536, 0, batch_first=True) for _ in range(6)]
    return nn.Sequential(*layers, nn.Linear(384, 10)), torch.randn(1, 128, 384)


def embedding() -> Workload:
    return nn.Sequential(nn.Embedding(100_000, 128), nn.Linear(128, 512)), torch.randint(
        100_000, (256,)
    )


def many_parameters() -> Workload:
    layers = [layer for _ in range(1250) for layer in (nn.Linear(16, 16), nn.LayerNorm(16))]
    return nn.Sequential(*layers), torch.randn(8, 16)


def large_mlp() -> Workload:
    layers = [layer for _ in range(15) for layer in (nn.Linear(2048, 2048), nn.GELU())]
    return nn.Sequential(*layers), torch.randn(32, 2048)


USUAL = (small, mlp, resnet, transformer, embedding)
MODELS: dict[str, Callable[[], Workload]] = {
    each.__name__: each for each in (*USUAL, many_parameters, large_mlp)
}
