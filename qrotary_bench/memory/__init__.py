"""Counting the bytes of a training step, in a real run or in a dry one."""
