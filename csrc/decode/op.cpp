#include "core/batch_arguments.h"
#include "decode/results/results.h"

namespace torchext::decode {
namespace {

constexpr int64_t kMostRows = std::numeric_limits<int32_t>::max();

template <class T>
T* data_of(const Tensor& tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

// A graph's own tensors are aligned. Others, such as slices of one buffer, are copied.
template <class T>
const T* aligned(Call& call, const Tensor& tensor) {
  const Array<const T> values = call.array<const T>(tensor, "graph");
  if (reinterpret_cast<uintptr_t>(values.data) % kQuadAlignment == 0) return values.data;
  T* copy = call.allocate<T>(values.size);
  backend::copy_bytes(copy, values.data, values.size * sizeof(T), call.queue());
  return copy;
}

Scores view_scores(Call& call, const Tensor& tensor) {
  if (dtype_of(tensor) == DType::kFloat64) return {aligned<double>(call, tensor), true};
  return {aligned<float>(call, tensor), false};
}

Graph view_graph(Call& call, const TensorList& tensors, int64_t width) {
  require_intact(tensors.size() == kGraphTensors, "graph");
  const auto integers = [&](GraphTensor name) { return call.array<const int32_t>(tensors[name], "graph"); };
  const Graph graph{.states = static_cast<int32_t>(tensors[kFinals].numel()),
                    .arcs = integers(kTargets).size,
                    .offsets = aligned<int32_t>(call, tensors[kOffsets]),
                    .targets = aligned<int32_t>(call, tensors[kTargets]),
                    .pdfs = aligned<int32_t>(call, tensors[kPdfs]),
                    .words = aligned<int32_t>(call, tensors[kWords]),
                    .scores = view_scores(call, tensors[kScores]),
                    .finals = view_scores(call, tensors[kFinals]),
                    .phones = integers(kPhones),
                    .labels = integers(kLabels),
                    .score_range = call.array<const double>(tensors[kScoreRange], "graph").data};
  require_intact(graph.states <= kMostStates && graph.arcs <= kMostArcs &&
                     tensors[kOffsets].numel() == (2 * int64_t{graph.states}) + 1 &&
                     tensors[kScoreRange].numel() == 2,
                 "graph");
  for (const GraphTensor name : {kPdfs, kScores, kWords})
    require_intact(tensors[name].numel() == graph.arcs, "graph");
  const int64_t pdfs = size_in(tensors[kPdfCount], "graph");
  require(pdfs <= width, "scores: expected at least ", pdfs, " pdfs, as the graph has pdf ", pdfs - 1,
          ", got ", width, ". If its labels are Kaldi's transition-ids, read it with the model");
  return graph;
}

void require_width(double value, const char* name) {
  require(value >= 0, name, ": expected 0 or more, got ", value);
}

// Checks what both operators take, and searches.
class Decoding {
 public:
  Decoding(const Tensor& scores, const TensorList& graph, const Tensor& lengths,
           const OptionalTensor& log_prior)
      : call(scores, "scores") {
    job.acoustics = {call.reals(scores, "scores", 3, "[B, T, V]"),
                     call.reals(log_prior, "log_prior", 1, "[V]")};
    const auto& sizes = job.acoustics.scores.sizes;
    require(sizes[0] <= kMostRows / (smaller(sizes[1], kMostRows) + 1) && sizes[1] < kMostRows &&
                sizes[2] <= kMostStates,
            "scores: expected fewer than 2^31 frames in a batch and at most 2^29 pdfs, got shape ",
            shape_text(scores));
    if (log_prior) Call::require_shape(*log_prior, "log_prior", {sizes[2]});
    job.graph = view_graph(call, graph, sizes[2]);
    const Indices given = call.indices(lengths, "lengths", 1, "[B]");
    Call::require_shape(lengths, "lengths", {sizes[0]});
    frames = read_lengths(call, given);
  }

  void run(Options options, std::optional<int64_t> max_active, int64_t min_active, int64_t memory) {
    require_width(options.beam, "beam");
    require_width(options.lattice_beam, "lattice_beam");
    require(max_active.value_or(1) >= 1, "max_active: expected 1 or more, or None, got ",
            max_active.value_or(1));
    require(min_active >= 0, "min_active: expected 0 or more, got ", min_active);
    require_finite(options.acoustic_scale, "acoustic_scale");
    require_finite(options.graph_scale, "graph_scale");
    require_finite(options.word_penalty, "word_penalty");
    require(in_range(memory, int64_t{1} << 40), "memory: expected 0 to 2^40 bytes, got ", memory);
    options.max_active = static_cast<int32_t>(smaller(max_active.value_or(kMostStates), kMostStates));
    options.min_active = static_cast<int32_t>(smaller<int64_t>(min_active, options.max_active));
    job.options = options;

    // A best path on the GPU is NaN instead, as with every operator that can say so.
    const bool raises = options.lattices || call.fault_log().first != nullptr;
    const int64_t most = job.acoustics.scores.sizes[1];
    for (int64_t item = 0; item < std::ssize(frames) && raises; ++item) {
      require(in_range(frames[item], most + 1), "lengths: expected 0 to ", most, " frames, got ",
              frames[item], " for ", Item{item});
    }
    outcomes = search(call, job, frames, memory);
    for (Outcome& outcome : outcomes) {
      if (outcome.status != Status::kDone) outcome.count = 0;
    }
  }

  Call call;
  Job job;
  std::vector<int64_t> frames;
  std::vector<Outcome> outcomes;
};

// Returns the fields of DecodedPath. With `labels`, the graph's transition-ids, if any, replace its pdfs.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> best_path(
    const Tensor& scores, const TensorList& graph, const Tensor& lengths, double beam,
    std::optional<int64_t> max_active, int64_t min_active, bool allow_partial, double acoustic_scale,
    double graph_scale, double word_penalty, const OptionalTensor& log_prior, int64_t memory, bool labels) {
  Decoding decoding(scores, graph, lengths, log_prior);
  Call& call = decoding.call;
  const Graph& arcs = decoding.job.graph;
  decoding.job.units = labels && arcs.labels.size == arcs.arcs ? arcs.labels.data : arcs.pdfs;
  const int64_t items = scores.size(0);
  const Tensor pdfs = call.empty({items, scores.size(1)}, DType::kInt64);
  pad_pdfs(decoding.job.pdfs = data_of<int64_t>(pdfs), pdfs.numel(), call.queue());
  decoding.run({beam, 0, 0, allow_partial, acoustic_scale, graph_scale, word_penalty, false, 0}, max_active,
               min_active, memory);

  int64_t most_words = 0;
  for (const Outcome& outcome : decoding.outcomes) most_words = larger<int64_t>(most_words, outcome.count);
  const Tensor score = call.empty({items}, widened(dtype_of(scores)));
  const Tensor words = call.empty({items, most_words}, DType::kInt64);
  const Tensor word_frames = call.empty({items, most_words}, DType::kInt64);
  const Tensor word_lengths = call.empty({items}, DType::kInt64);
  const Tensor reached_final = call.empty({items}, DType::kBool);
  write_paths(arcs, call.upload<Outcome>(decoding.outcomes),
              {{strided(score)},
               data_of<bool>(reached_final),
               data_of<int64_t>(word_lengths),
               data_of<int64_t>(words),
               data_of<int64_t>(word_frames),
               most_words},
              call.queue());
  return {score, pdfs, words, word_frames, word_lengths, reached_final};
}

// Returns the fields of Lattices, in order.
TensorList lattice_edges(const Tensor& scores, const TensorList& graph, const Tensor& lengths,
                         double lattice_beam, double beam, std::optional<int64_t> max_active,
                         int64_t min_active, bool allow_partial, double acoustic_scale, double graph_scale,
                         double word_penalty, const OptionalTensor& log_prior, int64_t memory) {
  Decoding decoding(scores, graph, lengths, log_prior);
  decoding.run({beam, 0, 0, allow_partial, acoustic_scale, graph_scale, word_penalty, true, lattice_beam},
               max_active, min_active, memory);
  Call& call = decoding.call;
  const Job& job = decoding.job;

  std::vector<int32_t> edge_ends;
  std::vector<int32_t> row_ends;
  int32_t edges = 0;
  int32_t rows = 0;
  for (int64_t item = 0; const Outcome& outcome : decoding.outcomes) {
    require(outcome.status != Status::kNotANumber,
            "scores: expected finite scores or -inf, got NaN or +inf in ", Item{item});
    edge_ends.push_back(edges += outcome.count);
    row_ends.push_back(rows += static_cast<int32_t>(decoding.frames[item++]) + 1);
  }
  const Array<const Outcome> outcomes = call.upload<Outcome>(decoding.outcomes);
  const SortedEdges sorted = sort_edges(call, job.graph, outcomes, {call.upload<int32_t>(edge_ends), edges},
                                        {call.upload<int32_t>(row_ends), rows});
  const int32_t states = edges == 0 ? 0 : call.read(sorted.states_so_far.data + edges - 1) + 1;

  TensorList results;
  const auto result = [&]<class T>(int64_t count, T /*type*/) {
    return call.array<T>(results.emplace_back(call.empty({count}, dtype_of<T>())), "results");
  };
  const Lattices lattices{result(outcomes.size, 0),
                          result(outcomes.size, 0),
                          result(states, 0),
                          result(edges, 0),
                          result(edges, 0),
                          result(edges, 0),
                          result(edges, 0.0),
                          result(edges, 0.0),
                          result(edges, 0),
                          result(job.graph.phones.size > 0 ? edges : 0, 0),
                          result(job.graph.labels.size > 0 ? edges : 0, 0)};
  write_lattices(job.graph, job.acoustics, outcomes, sorted, lattices, call.queue());
  return results;
}

}  // namespace
}  // namespace torchext::decode

#define SEARCH_ARGUMENTS                                                                    \
  "float beam, int? max_active, int min_active, bool allow_partial, float acoustic_scale, " \
  "float graph_scale, float word_penalty, Tensor? log_prior, int memory"

TORCHEXT_OPERATORS({"_decode_best_path(Tensor scores, Tensor[] graph, Tensor lengths, " SEARCH_ARGUMENTS
                    ", bool labels) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
                    TORCH_BOX(torchext::decode::best_path)},
                   {"_decode_lattice_edges(Tensor scores, Tensor[] graph, Tensor lengths, "
                    "float lattice_beam, " SEARCH_ARGUMENTS ") -> Tensor[]",
                    TORCH_BOX(torchext::decode::lattice_edges)})
