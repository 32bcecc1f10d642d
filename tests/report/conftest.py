from tests.report.builds import builds, ranged

__all__ = ["builds", "ranged"]
