from tests.audit.builds import builds, ranged

__all__ = ["builds", "ranged"]
