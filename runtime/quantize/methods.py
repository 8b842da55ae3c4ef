"""What `quick` and `full` calibration each spend. docs/quality.md gives the reasons."""

from dataclasses import dataclass

from orbitquant.runtime.quantize.error_feedback import Feedback


@dataclass(frozen=True)
class Method:
    """The settings of one amount of calibration."""

    feedback: Feedback
    thorough: bool  # Whether experts get error feedback too, and the backward pass covers all the text.


METHODS = {
    "quick": Method(Feedback(pull=0.6, group_columns=2048, scale_factors=(1.04,)), thorough=False),
    "full": Method(Feedback(pull=0.3, group_columns=4096, scale_factors=(0.97, 1.04, 1.12)), thorough=True),
}
