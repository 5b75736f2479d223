"""Why a format hurts: sensitivity and lost values, by matrix."""
