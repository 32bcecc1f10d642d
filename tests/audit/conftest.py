from tests.audit.builds import builds, chats, ranged

__all__ = ["builds", "chats", "ranged"]
