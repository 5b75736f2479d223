"""Rotary training: layers that can be frozen and activated, and the schedule that drives them."""
