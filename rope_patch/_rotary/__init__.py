"""Keeps the rotary settings in a config, and the frequencies that a model computes from them, correct."""
