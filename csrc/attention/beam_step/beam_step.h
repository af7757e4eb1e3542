// One step of beam search: the k best of beam_scores[b, parent] + log_softmax(logits[b, parent])[token].
//
// One read of the logits summarises each chunk of 512 tokens. A score never falls as its logit rises, and
// a chunk is a run of neighbouring candidates, so the k best candidates lie in the k chunks with the best
// maxima, ties included. Only those chunks are read again.
#pragma once

#include "math/exponentials.h"
#include "math/online_softmax.h"
#include "parallel/partial_sums.h"

namespace torchext::attention {

constexpr int kChunkTokens = 512;
constexpr int kMostSelected = 512;  // beyond it, all candidates are scored and sorted

template <class Real>
struct ChunkSummary : OnlineSoftmax<Real> {
  Real best;  // the largest logit that is not banned, or NaN if one of those is
};

// A chunk's part of its row's sum of exp(logit - row_peak).
template <class Real>
TORCHEXT_HD double rescaled_sum(const ChunkSummary<Real>& chunk, Real row_peak) {
  return chunk.sum * exponential(chunk.peak - shift_for(row_peak));
}

// What turns one hypothesis's logits into scores.
struct Hypothesis {
  double score = 0;
  double peak = 0;
  double log_sum = 0;
  bool finished = false;

  TORCHEXT_HD void normalise(double row_peak, double row_sum) {
    peak = row_peak;
    log_sum = std::log(row_sum);
  }
};

struct Candidate {
  double score;
  int64_t index;  // parent * V + token, or a chunk's number

  // NaN comes first, as in torch.topk, so that it is never hidden.
  TORCHEXT_HD bool precedes(const Candidate& other) const {
    if (score > other.score) return true;
    if (score < other.score) return false;
    return std::isnan(score) == std::isnan(other.score) ? index < other.index : std::isnan(score);
  }
};

struct BeamStep {
  Reals logits;       // [B, K, V]
  Reals beam_scores;  // [B, K]
  Strided banned;     // broadcast to [B, K, V]
  Strided finished;   // [B, K]
  int64_t eos = 0;
  bool normalize = true;
  int64_t k = 0;               // 0 asks for every candidate's score, in order of index
  Reals scores;                // [B, k] or [B, K * V], float32 or float64
  int64_t* parents = nullptr;  // [B, k]
  int64_t* tokens = nullptr;

  TORCHEXT_HD int64_t beams() const { return logits.sizes[1]; }
  TORCHEXT_HD int64_t vocabulary() const { return logits.sizes[2]; }
  TORCHEXT_HD int64_t row_chunks() const { return divide_up(vocabulary(), kChunkTokens); }

  TORCHEXT_HD Hypothesis hypothesis(int64_t sentence, int64_t parent) const {
    return {.score = beam_scores(sentence, parent),
            .finished = finished.given && *finished.at<uint8_t>(sentence, parent) != 0};
  }
  TORCHEXT_HD bool is_banned(int64_t sentence, int64_t parent, int64_t token) const {
    return banned.given && *banned.at<uint8_t>(sentence, parent, token) != 0;
  }

  // The best score among `count` tokens from `first` on, whose largest allowed logit is `logit`. Candidates
  // are ranked by their rounded scores, so scores that come out equal are in order of index.
  TORCHEXT_HD double score(const Hypothesis& h, double logit, int64_t first, int64_t count = 1) const {
    double sum = h.score;
    if (h.finished) {
      if (!in_range(eos - first, count)) return -kInfinity;
    } else {
      if (sum == -kInfinity || logit == -kInfinity) return -kInfinity;
      sum += (logit - h.peak) - h.log_sum;
    }
    if (std::isnan(sum)) return kNaN;  // with one sign, for radix sorts
    return scores.dtype == DType::kFloat32 ? static_cast<float>(sum) : sum;
  }

  TORCHEXT_HD void put_score(int64_t sentence, int64_t place, double value) const {
    flattened(scores).set(scores.offset(sentence, place), value);
  }
  TORCHEXT_HD void put(int64_t sentence, int64_t rank, const Candidate& candidate) const {
    put_score(sentence, rank, candidate.score);
    parents[(sentence * k) + rank] = candidate.index / vocabulary();
    tokens[(sentence * k) + rank] = candidate.index % vocabulary();
  }
};

void beam_step(const BeamStep& op, Workspace& work);

}  // namespace torchext::attention
