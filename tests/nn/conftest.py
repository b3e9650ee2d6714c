from tests.capture.conftest import path, seeded

__all__ = ["path", "seeded"]
