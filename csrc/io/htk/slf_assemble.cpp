// Checks an SLF lattice as a whole, and puts its nodes and links in order.
#include <cmath>
#include <optional>
#include <utility>

#include "io/htk/slf.h"
#include "io/input.h"

namespace torchext::io {
namespace {

using Node = SlfDraft::Node;
using Link = SlfDraft::Link;

constexpr double kAbsent = std::numeric_limits<double>::quiet_NaN();
// Stands for each node that has no line.
constexpr Node kPlainNode{0, kAbsent, -1, {kAbsent, kAbsent, kAbsent, -1, 0, 0}};

// A link's own score, else its node's, else 0.
double either(double own, double shared) {
  if (!std::isnan(own)) return own;
  return std::isnan(shared) ? 0 : shared;
}

class Assembler {
 public:
  Assembler(const SlfDraft& draft, const SlfOptions& options, int64_t& line)
      : draft_(draft), options_(options), line_(line) {}

  SlfLattice run() && {
    check_counts();
    lattice_.first_line = draft_.first_line;
    nodes_ = by_number(draft_.nodes, count_nodes(), "node I=");
    links_ = by_number(draft_.links, std::ssize(draft_.links), "link J=");
    std::ranges::replace(nodes_, nullptr, &kPlainNode);
    if (!nodes_.empty()) place_nodes();
    model_ids_.assign(draft_.models.size(), -1);
    for (const Link* link : links_) add_edge(*link);
    if (draft_.units.empty() && !links_.empty()) lattice_.bare_edge = 0;
    add_names();
    return std::move(lattice_);
  }

 private:
  void check_counts() const {
    const auto check = [](int64_t announced, int64_t found, const char* what) {
      require(announced < 0 || announced == found, "the header announces ", announced, what,
              ", and there are ", found, found < announced ? ": is the file cut off?" : "");
    };
    if (!draft_.may_lack_nodes()) check(draft_.num_nodes, std::ssize(draft_.nodes), " nodes");
    check(draft_.num_links, std::ssize(draft_.links), " links");
    require(
        !draft_.nodes.empty() || !draft_.links.empty() || (draft_.num_nodes == 0 && draft_.num_links == 0),
        "the lattice has no nodes (I=): is the file cut off?");
  }

  int64_t count_nodes() const {
    if (!draft_.may_lack_nodes()) return std::ssize(draft_.nodes);
    int64_t count = draft_.num_nodes;
    if (count < 0) {
      for (const Node& node : draft_.nodes) count = std::max<int64_t>(count, node.number + 1);
      for (const Link& link : draft_.links)
        count = std::max<int64_t>(count, std::max(link.start, link.end) + 1);
    }
    require(count <= std::ssize(draft_.nodes) + (2 * std::ssize(draft_.links)) + kMostUnusedStates,
            "the lattice has ", count, " nodes and ", draft_.links.size(), " links: more than ",
            kMostUnusedStates, " nodes are unused");
    return count;
  }

  template <class Item>
  std::vector<const Item*> by_number(const std::vector<Item>& items, int64_t count, const char* kind) {
    std::vector<const Item*> ordered(count, nullptr);
    for (const Item& item : items) {
      line_ = item.line;
      require(item.number < count, kind, item.number, " is not below their count, ", count);
      if (const Item* first = ordered[item.number]) fail(kind, item.number, " is also on line ", first->line);
      ordered[item.number] = &item;
    }
    return ordered;
  }

  void place_nodes() {
    std::vector<int32_t> entering(nodes_.size(), 0);
    std::vector<int32_t> leaving(nodes_.size(), 0);
    for (const Link* link : links_) {
      line_ = link->line;
      ++leaving[in_range(link->start, 0, std::ssize(nodes_) - 1, "a start node (S=)")];
      ++entering[in_range(link->end, 0, std::ssize(nodes_) - 1, "an end node (E=)")];
    }
    refuse_cycles(entering);
    line_ = draft_.first_line;
    start_ = terminal(draft_.start, entering, leaving, "start", "incoming");
    end_ = terminal(draft_.end, leaving, entering, "end", "outgoing");
    require(start_ != end_ || nodes_.size() == 1, "node ", start_, " is both the start and the end");

    for (const Node* node : nodes_) {
      line_ = node->line;
      frames_.emplace_back();
      if (!std::isnan(node->time))
        frames_.back() = to_frames(node->time * draft_.time_scale, options_.frame_shift);
    }
    lattice_.num_states = std::ssize(nodes_);
    lattice_.num_frames = std::max(span(start_, end_).value_or(0), 0);
  }

  void refuse_cycles(std::vector<int32_t> waiting) {
    // Each node's outgoing links, as a linked list.
    std::vector<int32_t> first(nodes_.size(), -1);
    std::vector<int32_t> next(links_.size());
    for (const Link* link : links_) next[link->number] = std::exchange(first[link->start], link->number);
    std::vector<int32_t> ready;
    for (int32_t node = 0; node < std::ssize(nodes_); ++node) {
      if (waiting[node] == 0) ready.push_back(node);
    }
    while (!ready.empty()) {
      const int32_t node = ready.back();
      ready.pop_back();
      for (int32_t link = first[node]; link >= 0; link = next[link]) {
        if (--waiting[links_[link]->end] == 0) ready.push_back(links_[link]->end);
      }
    }
    // A node that still waits has a link from another such, so walking backwards ends on a cycle.
    std::vector<const Link*> into(nodes_.size(), nullptr);
    const Link* stuck = nullptr;
    for (const Link* link : links_) {
      if (waiting[link->start] > 0) stuck = into[link->end] = link;
    }
    if (stuck == nullptr) return;
    for (size_t step = 0; step < nodes_.size(); ++step) stuck = into[stuck->start];
    line_ = stuck->line;
    fail("the lattice has a cycle through link J=", stuck->number, ", from node ", stuck->start, " to node ",
         stuck->end);
  }

  // The node that the header gives, or else the only one whose links are all on the `other` side.
  int32_t terminal(int64_t given, std::span<const int32_t> side, std::span<const int32_t> other,
                   const char* name, const char* direction) const {
    require(given < std::ssize(nodes_), "expected ", name, "= below the ", nodes_.size(), " nodes, got ",
            given);
    if (given >= 0) return static_cast<int32_t>(given);
    int32_t found = -1;
    for (int32_t node = 0; node < std::ssize(nodes_); ++node) {
      if (side[node] > 0 || (other[node] == 0 && !links_.empty())) continue;
      require(found < 0, "neither node ", found, " nor node ", node, " has an ", direction,
              " link, so the header needs ", name, "= to say which is the ", name);
      found = node;
    }
    return found;
  }

  int32_t state(int32_t node) const {
    if (node == start_) return 0;
    if (node == end_) return static_cast<int32_t>(nodes_.size()) - 1;
    return node + (node < start_ ? 1 : 0) - (node > end_ ? 1 : 0);
  }

  std::optional<int32_t> span(int32_t from, int32_t to) const {
    const std::optional<int32_t> first = frames_[from];
    const std::optional<int32_t> last = frames_[to];
    return first && last ? std::optional(*last - *first) : std::nullopt;
  }

  void add_edge(const Link& link) {
    line_ = link.line;
    // What a node says belongs to the links that take its word.
    const bool on_start = options_.words_on_start.value_or(draft_.from_pocketsphinx);
    const SlfDraft::Content& own = link.content;
    const SlfDraft::Content& shared = nodes_[on_start ? link.start : link.end]->content;
    const SlfDraft::Content& divided = own.units_begin < own.units_end ? own : shared;
    const auto units =
        std::span(draft_.units).subspan(divided.units_begin, divided.units_end - divided.units_begin);

    const std::optional<int32_t> frames = span(link.start, link.end);
    bool bare = !units.empty() || frames != 0;
    if (!units.empty() && units[0].frames >= 0) {
      if (!frames) fail("link J=", link.number, " has d=, so its nodes need times (t=)");
      add_units(link, units, *frames);
      bare = false;
    } else if (units.size() == 1 && frames >= 0) {
      add_unit(units[0].model, frames.value_or(0));
      bare = false;
    }
    if (bare && lattice_.bare_edge < 0) lattice_.bare_edge = link.number;
    lattice_.sources.push_back(state(link.start));
    lattice_.targets.push_back(state(link.end));
    lattice_.words.push_back(own.word >= 0 ? own.word : std::max(shared.word, 0));
    lattice_.unit_ends.push_back(static_cast<int32_t>(lattice_.unit_models.size()));
    lattice_.graph_scores.push_back(either(own.graph_score, shared.graph_score));
    lattice_.acoustic_scores.push_back(either(own.acoustic_score, shared.acoustic_score));
    lattice_.pronunciation_scores.push_back(either(own.pronunciation_score, shared.pronunciation_score));
    lattice_.lines.push_back(link.line);
  }

  void add_unit(int32_t model, int32_t frames) {
    model_ids_[model] = 0;
    lattice_.unit_models.push_back(model);
    lattice_.unit_frames.push_back(frames);
  }

  void add_units(const Link& link, std::span<const SlfDraft::Unit> units, int32_t frames) {
    // A node's units are copied to each of its links, as a frameless route's arcs are.
    const int64_t given = std::ssize(draft_.units) + std::ssize(links_);
    const int64_t most = std::min(kMostUnits, kFreeFoldedArcs + (kMostFoldedGrowth * given));
    units_seen_ += std::ssize(units);
    require(units_seen_ <= most, "with their nodes' d=, the links have more than ", most, " units");
    int64_t all = 0;
    int64_t of_models = 0;
    for (const SlfDraft::Unit& unit : units) {
      all += unit.frames;
      of_models += unit.state_like ? 0 : unit.frames;
    }
    // HVite -f -m follows each model with its states.
    const bool drop_states = all > frames && !units[0].state_like;
    const int64_t total = drop_states ? of_models : all;
    require(total == frames, "the durations in d= add up to ", total, " frames, but link J=", link.number,
            " spans ", frames, ", from node ", link.start, " to node ", link.end);
    for (const SlfDraft::Unit& unit : units) {
      if (!(drop_states && unit.state_like)) add_unit(unit.model, unit.frames);
    }
  }

  void add_names() {
    lattice_.symbols = draft_.words.text();
    for (const auto& [name, value] : draft_.header) {
      lattice_.header.append(name).append(1, '\0').append(value).append(1, '\0');
    }
    // The names of dropped states are no models.
    std::string_view names = draft_.models.text();
    int32_t kept = 0;
    for (int32_t& id : model_ids_) {
      const size_t size = names.find('\0') + 1;
      if (id == 0) {
        id = kept++;
        lattice_.model_names += names.substr(0, size);
      }
      names.remove_prefix(size);
    }
    for (int32_t& model : lattice_.unit_models) model = model_ids_[model];
  }

  const SlfDraft& draft_;
  const SlfOptions& options_;
  int64_t& line_;
  std::vector<const Node*> nodes_;
  std::vector<const Link*> links_;
  std::vector<std::optional<int32_t>> frames_;
  // For each name in d=: -1 until a unit keeps it.
  std::vector<int32_t> model_ids_;
  int64_t units_seen_ = 0;
  int32_t start_ = 0;
  int32_t end_ = 0;
  SlfLattice lattice_;
};

}  // namespace

SlfLattice assemble(const SlfDraft& draft, const SlfOptions& options, int64_t& line) {
  return Assembler(draft, options, line).run();
}

}  // namespace torchext::io
