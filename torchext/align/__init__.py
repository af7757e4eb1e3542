"""Edit distance, Needleman-Wunsch and Smith-Waterman on batches of sequences, and losses built on them."""

from torchext.align._error_counts import ErrorCounts, error_counts, word_error_rate
from torchext.align._risk import expected_risk, mwer_loss
from torchext.align._scores import edit_distance, global_score, local_score
from torchext.align._soft_score import soft_score
from torchext.align._traceback import Traceback, traceback
from torchext.structures import FormatError
from torchext.structures.substitution_matrix import SubstitutionMatrix

__all__ = [
    "ErrorCounts",
    "FormatError",
    "SubstitutionMatrix",
    "Traceback",
    "edit_distance",
    "error_counts",
    "expected_risk",
    "global_score",
    "local_score",
    "mwer_loss",
    "soft_score",
    "traceback",
    "word_error_rate",
]
