// Checks the arguments that CTC's operators share.
#pragma once

#include "core/binding.h"
#include "graph/ctc/problem.h"

namespace torchext::graph::ctc {

// `scores` is a view [B, T, V] of the argument log_probs, whose own order `layout` spells. It raises at once
// what the check reports.
Problem problem_of(Call& call, const Reals& scores, const char* layout, const Tensor& targets,
                   const Tensor& input_lengths, const Tensor& target_lengths, int64_t blank);

}  // namespace torchext::graph::ctc
