// The most that the parsers accept; docs/formats.md lists the same figures. Memory grows only as data
// arrives, so a header that claims a size within these costs nothing by itself.
#pragma once

#include <cstdint>
#include <limits>

namespace torchext::io {

// Some limits let a few bytes ask for much work. The fuzzers lower those, to reach them and to keep moving.
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
constexpr int kLowered = 11;
#else
constexpr int kLowered = 0;
#endif

constexpr int64_t kMostKeyBytes = 4096;
constexpr int64_t kMostWordBytes = 256;
constexpr int64_t kMostLineBytes = 1 << 16;
constexpr int64_t kMostBlankBytes = 1 << (20 - kLowered);

constexpr int64_t kMostStates = 1 << 26;
constexpr int64_t kMostEdges = 1 << 26;
constexpr int64_t kMostEdgeFrames = 1 << 29;
// A graph that keeps its frameless arcs, for decoding.
constexpr int64_t kMostUnfoldedStates = 1 << 29;
constexpr int64_t kMostUnfoldedArcs = 1 << 30;
// States beyond two for each line of text, or for each binary arc so far. In text they cost memory that no
// byte of the file pays for, and in binary a run of zero bytes would make millions.
constexpr int64_t kMostUnusedStates = 1 << (20 - kLowered);
constexpr int64_t kMostSymbols = 1 << 24;
constexpr int64_t kMostUnits = 1 << 29;

// A graph's arcs once frameless ones are folded, and likewise its final weights and the words on either. The
// second and third bound them by the size of the file: so many, and so many more for each arc or final
// weight.
constexpr int64_t kMostFoldedArcs = 1 << 27;
constexpr int64_t kFreeFoldedArcs = 1 << (22 - kLowered);
constexpr int64_t kMostFoldedGrowth = 64;

constexpr int64_t kMostAlignmentFrames = 1 << 24;
constexpr int64_t kMostMatrixValues = 1 << 30;

constexpr int64_t kMostPhones = 1 << (20 - kLowered);
constexpr int64_t kMostHmmStates = 1 << 16;
constexpr int64_t kMostTransitionIds = 1 << 24;

constexpr int64_t kLargestId = std::numeric_limits<int32_t>::max() - 1;

}  // namespace torchext::io
