"""What limits a mix's result, in words."""

from qrotary_bench.options import flags
from qrotary_bench.planning.mixing.result import Mix
from qrotary_bench.planning.mixing.settings import MixSettings


def data_notes(asked: int, available: int, calibrated_on: int) -> list[str]:
    """Each is a count of training sequences."""
    notes = []
    if asked > available:
        notes.append(f"The data has only {available} of the {asked} --sequences.")
    if calibrated_on and calibrated_on + asked > available:
        notes.append(
            "With so little data, a format is measured on sequences that it calibrated on, which "
            "flatters its sensitivity. The KL is still on other text."
        )
    return notes


def result_notes(mix: Mix, budget: float, pretrained: bool) -> list[str]:
    pure, own = mix.summary.iloc[:-1], mix.summary.iloc[-1]
    notes = [] if pretrained else ["The weights are random, so the choice means nothing."]
    better = pure[(pure["bytes_per_weight"] <= budget) & (pure["kl"] < own["kl"])]
    if len(set(mix.values())) == 1:
        notes.append(f"At this budget every matrix gets {mix['*']}.")
    if len(better):
        notes.append(
            f"{better.sort_values('kl').iloc[0]['backend']} alone fits too, and has a lower KL "
            "than the mix. Take it, or measure on more --sequences."
        )
    if unseen := list(mix.matrices["layer"][mix.matrices["sensitivity"].isna()].unique()):
        notes.append(
            f"These sequences did not reach {len(unseen)} matrices, such as {unseen[0]}, which get "
            "the smallest format. More --sequences may reach them."
        )
    return notes


def needed_flags(given: MixSettings) -> list[str]:
    """A map holds only formats, and these decide which matrices are packed at all."""
    embeddings = None if given.embeddings == MixSettings.embeddings else given.embeddings
    words = " ".join(flags({"embeddings": embeddings, "skip": given.skip}))
    return [f"Give {words} wherever you use this plan."] if words else []
