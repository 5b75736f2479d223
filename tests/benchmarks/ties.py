"""How often one backend, entered twice, ties with itself on speed. Usage: ties.py"""

import tempfile

import qrotary_bench as qr

TRIALS = 10


def ties():
    with tempfile.TemporaryDirectory() as out:
        row = qr.compare(model="tiny", backends=["dense", "dense"], out=out).summary.iloc[1]
    print(f"{row.speed_ratio:.2f} ({row.speed_ratio_low:.2f} to {row.speed_ratio_high:.2f})")
    return row.speed_ratio_low <= 1 <= row.speed_ratio_high


if __name__ == "__main__":
    print(f"{sum(ties() for _ in range(TRIALS))} ties in {TRIALS}")
