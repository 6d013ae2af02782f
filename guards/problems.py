"""Problems found by validating a submission."""

from typing import Literal

import msgspec

Effect = Literal["rejected", "misread", "breaks a rule"]


class Problem(msgspec.Struct, frozen=True):
    """One validation problem.

    Its `effect` is `rejected` if the server rejects the upload, and `misread` if the server scores something
    other than what was intended.
    """

    effect: Effect
    code: str
    file: str
    message: str  # the cause, then the fix

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"


def format_problems(problems: list[Problem]) -> str:
    return "".join(f"\n  - {problem}" for problem in problems)
