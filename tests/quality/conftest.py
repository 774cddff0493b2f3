from tests.quality.support import offline, random_backbone  # noqa: F401
