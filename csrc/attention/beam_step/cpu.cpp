#include <algorithm>

#include "attention/beam_step/beam_step.h"
#include "parallel/log_sum_exp_cpu.h"

namespace torchext::attention {
namespace {

template <class Real>
ChunkSummary<Real> summarise(const BeamStep& op, int64_t sentence, int64_t parent, int64_t first,
                             Line<Real>& line) {
  const int64_t size = smaller<int64_t>(op.vocabulary() - first, kChunkTokens);
  const Real* logits =
      line.read(op.logits, op.logits.offset(sentence, parent, first), op.logits.strides[2], size);
  const OnlineSoftmax<Real> softmax = line_softmax(logits, size);
  const Real sum = softmax.sum;
  if (!op.banned.given) return {softmax, std::isnan(sum) ? sum : softmax.peak};

  const uint8_t* banned = op.banned.at<uint8_t>(sentence, parent, first);
  Real allowed[kChunkTokens];
  for (int64_t i = 0; i < size; ++i) {
    allowed[i] = choose(banned[i * op.banned.strides[2]] != 0, -static_cast<Real>(kInfinity), logits[i]);
  }
  const bool has_nan =
      std::isnan(sum) && std::any_of(allowed, allowed + size, [](Real x) { return std::isnan(x); });
  return {softmax, has_nan ? sum : max_line<Real>(size, [&](int64_t i) { return allowed[i]; })};
}

void keep_best(std::vector<Candidate>& candidates, int64_t k) {
  const auto end = candidates.begin() + smaller<int64_t>(k, std::ssize(candidates));
  std::ranges::partial_sort(candidates, end, &Candidate::precedes);
  candidates.erase(end, candidates.end());
}

template <class Real>
void select(const BeamStep& op, int64_t sentence, const ChunkSummary<Real>* summaries) {
  const int64_t row_chunks = op.row_chunks();
  std::vector<Hypothesis> hypotheses;
  std::vector<Candidate> chunks;
  for (int64_t parent = 0; parent < op.beams(); ++parent) {
    const ChunkSummary<Real>* row = summaries + (parent * row_chunks);
    Hypothesis& hypothesis = hypotheses.emplace_back(op.hypothesis(sentence, parent));
    if (op.normalize) {
      const Real peak = max_line<Real>(row_chunks, [=](int64_t c) { return row[c].peak; });
      hypothesis.normalise(
          peak, sum_line<double>(row_chunks, [=](int64_t c) { return rescaled_sum(row[c], peak); }));
    }
    for (int64_t c = 0; c < row_chunks; ++c) {
      chunks.push_back(
          {op.score(hypothesis, row[c].best, c * kChunkTokens, kChunkTokens), std::ssize(chunks)});
    }
  }
  const bool prunes = op.k > 0 && op.k <= std::ssize(chunks);
  if (prunes) keep_best(chunks, op.k);

  std::vector<Candidate> candidates;
  for (const Candidate& chunk : chunks) {
    const int64_t parent = chunk.index / row_chunks;
    const int64_t first = chunk.index % row_chunks * kChunkTokens;
    for (int64_t token = first; token < smaller(first + kChunkTokens, op.vocabulary()); ++token) {
      const double logit =
          op.is_banned(sentence, parent, token) ? -kInfinity : op.logits(sentence, parent, token);
      const Candidate candidate{op.score(hypotheses[parent], logit, token),
                                (parent * op.vocabulary()) + token};
      if (op.k == 0) {
        op.put_score(sentence, candidate.index, candidate.score);
      } else if (!prunes || !(candidate.score < chunks.back().score)) {
        candidates.push_back(candidate);
      }
    }
  }
  keep_best(candidates, op.k);
  for (int64_t rank = 0; rank < std::ssize(candidates); ++rank) op.put(sentence, rank, candidates[rank]);
}

}  // namespace

void beam_step(const BeamStep& op, Workspace& work) {
  const int64_t sentences = op.logits.sizes[0];
  const int64_t chunks = op.beams() * op.row_chunks();
  dispatch_wide(op.logits.dtype, [&]<class Real>() {
    auto* summaries = work.allocate<ChunkSummary<Real>>(sentences * chunks);
    parallel_lines(sentences * chunks, kChunkTokens, [&](int64_t begin, int64_t end) {
      Line<Real> line;
      for (int64_t i = begin; i < end; ++i) {
        summaries[i] =
            summarise(op, i / chunks, i % chunks / op.row_chunks(), i % op.row_chunks() * kChunkTokens, line);
      }
    });
    constexpr int64_t kGrain = 4;
    parallel_for(sentences, kGrain, [&](int64_t begin, int64_t end) {
      for (int64_t sentence = begin; sentence < end; ++sentence)
        select(op, sentence, summaries + (sentence * chunks));
    });
  });
}

}  // namespace torchext::attention
