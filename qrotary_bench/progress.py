"""Whoever is told how a command is going."""

from typing import Protocol


class ProgressListener(Protocol):
    def say(self, message: str) -> None: ...
    def progress(self, done: float, total: int, description: str) -> None: ...


class Silent:
    def say(self, message: str) -> None:
        pass

    def progress(self, done: float, total: int, description: str) -> None:
        pass
