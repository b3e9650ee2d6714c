from tests.graph.conftest import path, seeded

__all__ = ["path", "seeded"]
