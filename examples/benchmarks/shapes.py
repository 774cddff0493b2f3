"""The miniature's training set: one coloured shape on a coloured background, drawn in torch."""

import itertools

import torch

SIZE = 64
COLOURS = {
    "red": (220, 40, 40),
    "orange": (245, 140, 30),
    "yellow": (250, 220, 60),
    "green": (40, 160, 70),
    "blue": (40, 90, 220),
    "purple": (140, 60, 180),
    "white": (240, 240, 240),
    "black": (25, 25, 25),
}
SHAPES = ("circle", "square", "triangle", "cross")
PHRASINGS = ("a {colour} {shape} on {background}", "{colour} {shape} on a {background} background")

# A row per scene: the indices of its colour, its shape and its background.
SCENES = torch.tensor(
    [
        (colour, shape, background)
        for colour, background in itertools.permutations(range(len(COLOURS)), 2)
        for shape in range(len(SHAPES))
    ]
)


def captions() -> list[str]:
    """Every scene in every phrasing; caption `i` describes scene `i % len(SCENES)`."""
    names = list(COLOURS)
    return [
        phrasing.format(colour=names[colour], shape=SHAPES[shape], background=names[background])
        for phrasing in PHRASINGS
        for colour, shape, background in SCENES.tolist()
    ]


def draw(scenes: torch.Tensor, variety: float) -> torch.Tensor:
    """Pictures in [-1, 1] for rows of `SCENES`, each shape moved and resized at random by up to `variety` pixels."""
    count, device = len(scenes), scenes.device
    colour, shape, background = scenes.unbind(1)
    centre_x, centre_y = SIZE / 2 + variety * (2 * torch.rand(2, count, 1, 1, device=device) - 1)
    radius = 19.5 + variety * (torch.rand(count, 1, 1, device=device) - 0.5)
    pixels = torch.arange(SIZE, device=device) + 0.5
    x, y = (pixels[None, None, :] - centre_x).abs(), pixels[None, :, None] - centre_y
    far, near = torch.maximum(x, y.abs()), torch.minimum(x, y.abs())
    # Signed distances to each outline, in the order of SHAPES, give edges without staircases.
    distances = torch.stack(
        [
            torch.hypot(x, y) - radius,
            far - 0.85 * radius,
            torch.maximum(0.866 * x - 0.5 * (y + radius), y - 0.8 * radius),
            torch.maximum(far - radius, near - 0.36 * radius),
        ]
    )
    coverage = (0.5 - distances[shape, torch.arange(count, device=device)] / 1.5).clamp(0, 1)
    palette = torch.tensor(list(COLOURS.values()), device=device)[:, :, None, None] / 127.5 - 1
    return torch.lerp(palette[background], palette[colour], coverage[:, None])
