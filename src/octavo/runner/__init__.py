"""Turns the scheduler's plans into work on the device: inputs, cache pools, graphs and sampling."""
