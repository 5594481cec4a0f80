"""A verdict on each of the paper's claims, computed from a study's results."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from rcl_core.reporting.blocks import Table, Text
from rcl_core.reporting.claims import Claim, Contrast, Quantifier, list_claims
from rcl_core.reporting.intervals import MIN_VERDICT_SEEDS, Interval
from rcl_core.reporting.study_results import StudyResults

_OUTCOMES_FROM_WORST = ("contradicted", "inconclusive", "supported")


def decide_verdict(
    differences: list[Interval], seed_count: int, is_above_chance: bool, contradicted_by: Quantifier = any
) -> str:
    """Return the verdict on the claim that all `differences` are above 0, as "OUTCOME" or "OUTCOME: REASON"."""
    if seed_count < MIN_VERDICT_SEEDS:
        return f"inconclusive: under {MIN_VERDICT_SEEDS} seeds"
    if not is_above_chance:
        return "inconclusive: chance level"
    if contradicted_by(difference.excludes_zero and difference.value < 0 for difference in differences):
        return "contradicted"
    if all(difference.is_above(0) for difference in differences):
        return "supported"
    return "inconclusive"


@dataclass(frozen=True)
class ClaimResult:
    """The test of `claim` on one `contrast`, with one of `differences` per measure."""

    claim: Claim
    contrast: Contrast
    differences: list[Interval]
    verdict: str
    pretraining_epochs: float

    @property
    def outcome(self) -> str:
        """The verdict without its reason."""
        return self.verdict.partition(":")[0]


def _evaluate_contrast(results: StudyResults, claim: Claim, contrast: Contrast, comparison_count: int) -> ClaimResult:
    differences = [
        measure.compute_difference(results, contrast.first, contrast.second, comparison_count)
        for measure in claim.measures
    ]
    main_measure = claim.measures[0]
    is_above_chance = any(main_measure.is_above_chance(results, jobs) for jobs in (contrast.first, contrast.second))
    verdict = decide_verdict(differences, len(contrast.first), is_above_chance, claim.contradicted_by)
    job = contrast.first[0]
    pretraining_job = results.study.create_job(job.method, job.pretrain_data, job.seed, job.preset)
    return ClaimResult(claim, contrast, differences, verdict, results.compute_epoch_count(pretraining_job))


def _evaluate_claim(results: StudyResults, claim: Claim) -> ClaimResult | None:
    """Return the result of the contrast that is least favorable to `claim`, or None if the study has none."""
    contrasts = [
        contrast
        for contrast in claim.contrasts
        if contrast.first
        and contrast.second
        and all(measure.is_measured(results, contrast.first) for measure in claim.measures)
    ]
    # Any interval of any contrast can contradict the claim, so all of them must hold simultaneously.
    comparison_count = len(contrasts) * len(claim.measures)
    claim_results = [_evaluate_contrast(results, claim, contrast, comparison_count) for contrast in contrasts]
    return min(
        claim_results,
        key=lambda result: (_OUTCOMES_FROM_WORST.index(result.outcome), result.differences[0].value),
        default=None,
    )


def evaluate_claims(results: StudyResults) -> dict[str, ClaimResult | None]:
    """Return each claim's result by its text, or None if it is untested.

    An auxiliary study is used only for the claims that the main study has no runs for.
    """
    claim_results: dict[str, ClaimResult | None] = {}
    for study_results in (results, *results.auxiliary_results):
        for claim in list_claims(study_results):
            if claim_results.get(claim.text) is None:
                is_testable = study_results.has_evaluation_labels
                claim_results[claim.text] = _evaluate_claim(study_results, claim) if is_testable else None
    return claim_results


def summarize_claims(claim_results: dict[str, ClaimResult | None]) -> Text:
    """Return the number of claims with each outcome, and the claims that are untested."""
    counts = Counter(result.outcome for result in claim_results.values() if result)
    outcomes = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("supported", "contradicted", "inconclusive"))
    text = f"Of {counts.total()} claims tested at this scale: {outcomes}."
    if untested := [claim_text for claim_text, result in claim_results.items() if result is None]:
        text += f" This study has no runs for the others: {'; '.join(untested)}."
    return Text(text, "blockquote")


def _format_contrast(result: ClaimResult) -> str:
    measures = result.claim.measures
    footnote_mark = "" if measures[0].covers_test_sample else "†"
    return f"{result.contrast.name}: {'; '.join(measure.name for measure in measures)}{footnote_mark}"


def _format_published_differences(result: ClaimResult) -> str:
    if result.contrast.published_rows is None:
        return result.claim.source
    first, second = result.contrast.published_rows
    differences = [measure.compute_value(first) - measure.compute_value(second) for measure in result.claim.measures]
    values = "; ".join(f"{difference:+z.1f}" for difference in differences)
    return f"{values} ({result.claim.source})"


def _format_difference(difference: Interval) -> str:
    if not np.isfinite(difference.low):
        return f"{difference.value:+z.1f}"
    return f"{difference.value:+z.1f} ({difference.format_limits('+')})"


def _format_scale(result: ClaimResult) -> str:
    seed_count = len(result.contrast.first)
    unit = "seeds" if seed_count > 1 else "seed"
    return f"{result.pretraining_epochs:.0f} epochs, {seed_count} {unit}"


def build_claims_table(results: StudyResults, claim_results: dict[str, ClaimResult | None]) -> Table:
    """Return one row per tested claim, with the paper's difference, the measured one and the verdict."""
    rows = [
        {
            "Claim": result.claim.text,
            "Compared": _format_contrast(result),
            "The paper (quoted)": _format_published_differences(result),
            "Ours (95% interval)": "; ".join(map(_format_difference, result.differences)),
            "Scale": _format_scale(result),
            "Verdict at this scale": result.verdict,
        }
        for result in claim_results.values()
        if result
    ]
    model = results.study.resolve_settings().model
    backbone = model.architecture or f"a ViT of width {model.width} and depth {model.depth}"
    caption = (
        "Differences in points unless stated; a positive one agrees with the claim. "
        f"Ours are on {results.study.params.data.name} with {backbone} at "
        f"{model.image_size} px; the paper's are on ImageNet-LT with ViT-B/16. A row shows the baseline that is least "
        "favorable to the claim. Intervals cover the variation between seeds, if there are several, and without † "
        "the test sample. They hold simultaneously within a claim, and are not corrected for the number of claims."
    )
    return Table("claims", caption, pd.DataFrame(rows), is_prose=True)
