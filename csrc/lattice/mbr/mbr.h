// Minimum Bayes risk decoding, after Xu, Povey, Mangu and Zhu (2011).
#pragma once

#include "lattice/skeleton/skeleton.h"

namespace torchext::lattice {

struct RatedWord {
  double confidence = 0;
  int32_t word = 0;
  int32_t frame = 0;
};

struct Transcripts {
  Lists items;
  Array<const RatedWord> words;
  Array<const double> expected_errors;
  int32_t longest = 0;
};

// The most words that a transcript may start with or grow to.
constexpr int32_t kMostTranscriptWords = (1 << 26) - 1;

// Starts from `words` [B, W] and their `lengths`. With `improve` false it only rates those. It waits.
Transcripts minimize_risk(Workspace& work, const Batch& batch, const Skeleton& skeleton, const Indices& words,
                          const Indices& lengths, bool improve);

// The first three are [B, width], and are padded with 0.
struct TranscriptResults {
  int64_t width = 0;
  int64_t* words = nullptr;
  Reals confidences;  // flat
  int64_t* word_frames = nullptr;
  int64_t* word_lengths = nullptr;
  Reals expected_errors;
};

void write_transcripts(Workspace& work, const Transcripts& found, const TranscriptResults& out);

}  // namespace torchext::lattice
