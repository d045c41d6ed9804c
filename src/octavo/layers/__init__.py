"""The parts that models are composed from."""
