"""The device that `pytest --device` names. Where it is not the CPU, results are compared more loosely.

A GPU rounds a batch's keys and values to 16 bits, even with F32 weights, and one token's it does not.
"""

import os

ON_CPU = os.environ.get("LLAMAVISION_DEVICE", "cpu") == "cpu"


def logit_tolerance(on_cpu):
    """A GPU's rounding moves logits by up to 0.12, and another picture or other positions by 1 or more."""
    return on_cpu if ON_CPU else 0.2
