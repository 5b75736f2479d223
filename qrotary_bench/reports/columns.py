"""The figures of `summary.csv`, in order. A new one is a line here, and one in `docs/measuring.md`.

A `MEASURED` figure is read from each run's `metrics` under the same name, and combined over seeds.
`tables.py` works out the others.
"""

MEASURED, DERIVED = "measured", "derived"

# What the peak of memory is divided into.
COMPONENTS = [
    "packed_weights",
    "dense_weights",
    "active_weights",
    "gradients",
    "optimizer_state",
    "activations",
    "logits",
    "other",
]

FIGURES = {
    "frozen_bytes_per_param": MEASURED,
    "peak_device_bytes": MEASURED,
    "peak_rss_bytes": MEASURED,
    "master_bytes": MEASURED,
    "tokens_per_s": DERIVED,
    "initial_loss": MEASURED,
    "eval_loss": MEASURED,
    "export_loss": MEASURED,
    "loss_delta": DERIVED,
    "loss_delta_low": DERIVED,
    "loss_delta_high": DERIVED,
    "weight_error": MEASURED,
    "kl": MEASURED,
    "trained_fraction": MEASURED,
    "optimizer_bytes_per_param": MEASURED,
    "peak_reserved_bytes": MEASURED,
    "validation_loss": MEASURED,
    "tokens_per_s_low": DERIVED,
    "tokens_per_s_high": DERIVED,
    "speed_ratio": DERIVED,
    "speed_ratio_low": DERIVED,
    "speed_ratio_high": DERIVED,
    "update_survival": DERIVED,
    "lr": DERIVED,
    "seeds": DERIVED,
    "steps": DERIVED,
    **{f"{component}_bytes": DERIVED for component in COMPONENTS},
    "compile_seconds": MEASURED,
    "gradient_error": DERIVED,
    "gradient_error_low": DERIVED,
    "gradient_error_high": DERIVED,
    "padding_share": MEASURED,
}
