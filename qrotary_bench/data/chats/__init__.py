"""From the turns of a row to text, marked with what the model should produce."""
