"""Whether a fine-tune worked: sample answers, exact match and forgetting, before and after.

`plan` prepares them before training and scores them after it. `outputs` is what runs on a model.
"""
