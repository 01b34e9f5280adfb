"""The parts of `llamavision batch`."""
