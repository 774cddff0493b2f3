from tests.comparison.support import offline, random_backbone  # noqa: F401
