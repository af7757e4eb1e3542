// HTK's standard lattice format. docs/htk-formats.md describes what is read.
//
// `SlfParser` gathers a lattice's lines into a draft, and `assemble` checks and orders it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "io/htk/slf_fields.h"

namespace torchext::io {

struct SlfOptions {
  double frame_shift = 0.01;
  // Whether a link without a word takes its start node's, and not its end node's. If this is not given, the
  // lattices that name PocketSphinx as their writer do.
  std::optional<bool> words_on_start;
};

// Numbers names in the order of their first use.
class Names {
 public:
  int32_t id(std::string_view name);
  int32_t size() const { return static_cast<int32_t>(ids_.size()); }
  // The names in order, each followed by a zero byte.
  const std::string& text() const { return text_; }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  std::unordered_map<std::string, int32_t, Hash, std::equal_to<>> ids_;
  std::string text_;
};

// A lattice as its lines give it. Numbers that the file leaves out are -1.
struct SlfDraft {
  // What a node or a link says of its word. Scores that it leaves out are NaN.
  struct Content {
    double graph_score, acoustic_score, pronunciation_score;
    int32_t word;
    int32_t units_begin, units_end;
  };
  struct Node {
    int64_t line;
    double time;  // NaN if there is none
    int32_t number;
    Content content;
  };
  struct Link {
    int64_t line;
    int32_t number, start, end;
    Content content;
  };
  struct Unit {
    // `frames` is -1 if the file gives no durations.
    int32_t model, frames;
    // Whether its name is s<i>, so that it may be a state of the model before it.
    bool state_like;
  };

  SlfDraft() { words.id("!NULL"); }
  // Node lines are optional. Some alone may be missing only if no link relies on them for its word.
  bool may_lack_nodes() const { return !links.empty() && (nodes.empty() || !has_links_without_words); }
  bool has_all_lines() const {
    return num_links == std::ssize(links) && (num_nodes == std::ssize(nodes) || may_lack_nodes());
  }

  int64_t first_line = 0;
  bool from_pocketsphinx = false;
  bool has_links_without_words = false;
  int64_t num_nodes = -1, num_links = -1, start = -1, end = -1;
  // What turns a score into a natural logarithm; NaN where scores are probabilities.
  double log_base = 1;
  double time_scale = 1;
  std::vector<std::pair<std::string, std::string>> header;
  std::vector<Node> nodes;
  std::vector<Link> links;
  std::vector<Unit> units;
  Names words, models;
};

// State 0 starts and the highest ends. Edge e is the link J=e.
struct SlfLattice {
  int64_t first_line = 0, num_states = 0, num_frames = 0;
  // The first edge that lacks the units that alignment needs, or -1.
  int64_t bare_edge = -1;
  std::vector<int32_t> sources, targets, words, unit_ends, unit_models, unit_frames;
  std::vector<double> graph_scores, acoustic_scores, pronunciation_scores;
  std::vector<int64_t> lines;
  // In the form of `Names::text`. The header alternates names and values.
  std::string symbols, model_names, header;
};

// Rounds, as 0.29 / 0.01 is just under 29.
int32_t to_frames(double seconds, double frame_shift);

// On failure, `line` is where the fault lies.
SlfLattice assemble(const SlfDraft& draft, const SlfOptions& options, int64_t& line);

class SlfParser {
 public:
  // Reads a line, unless a lattice ends before it: then that is ready, and the line must be given again.
  bool ends_before(std::string_view line, const SlfOptions& options);
  // Ends the lattice in progress, and says whether there was one.
  bool finish(const SlfOptions& options);
  // Whether the lattice in progress has all the nodes and links that its header announced.
  bool has_all_lines() const { return draft_.has_all_lines(); }

  SlfLattice& lattice() { return lattice_; }
  // After a failure: its line, and its lattice's UTTERANCE= if that was read.
  int64_t fault_line() const { return fault_line_; }
  std::string_view utterance() const;

 private:
  using Line = std::span<const SlfField>;

  bool begins_another(Line fields) const;
  void read_header(Line fields);
  void read_header_field(std::string_view name, std::string_view value);
  void read_node(Line fields);
  void read_link(Line fields);
  SlfDraft::Content read_content(Line fields);
  void read_units(std::string_view text, double acoustic);
  double score(std::string_view text, const char* what) const;

  double frame_shift_ = 0;
  // Whether a comment since the last lattice began has named it.
  bool saw_pocketsphinx_ = false;
  SlfFields fields_;
  SlfDraft draft_;
  SlfLattice lattice_;
  int64_t lines_read_ = 0;
  int64_t fault_line_ = 0;
};

}  // namespace torchext::io
