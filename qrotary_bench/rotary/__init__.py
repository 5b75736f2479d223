"""Rotation itself: layers that freeze and activate, and what decides when they do."""
