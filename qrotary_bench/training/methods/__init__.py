"""The fine-tuning methods: their interface in `base`, ours in `rotary`, others in `baselines`."""
