// Lattices as plain arrays, from which the plan is derived and records are packed, on either device.
#pragma once

#include <functional>

#include "core/workspace.h"
#include "structures/lattice/layout.h"

namespace torchext::lattice {

// Limits of one lattice, far above any that a decoder writes.
constexpr int64_t kMostStates = int64_t{1} << 26;
constexpr int64_t kMostEdges = int64_t{1} << 26;
constexpr int64_t kMostEdgeFrames = int64_t{1} << 29;
// Of a batch's edges, states, pieces or cells. It leaves room for the kernels' small index arithmetic.
constexpr int64_t kMostRows = (int64_t{1} << 30) - 1;

using Ints = Array<const int32_t>;

// An array has the rows of all items, and belongs to the caller or to a workspace.
struct Draft {
  enum class Form : int8_t {
    kPacked,
    kPlain,
    kSameRow,  // no array: row i holds i
    kOneEach,  // no array: the ends of lists of one entry
  };
  struct Source {
    Ints values;
    Table table = kTableCount;
    Table counts = kTableCount;  // for indices that count over the whole batch, the table that they are of
    Form form = Form::kPacked;
  };

  Array<const Facts> facts;   // by item; packing fills in pdf_count
  Lists tables[kTableCount];  // each item's rows
  Source columns[kNameCount];

  void set(Name name, Table table, Ints values, Table counts = kTableCount) {
    columns[name] = {values, table, counts};
  }
  Ints operator[](Name name) const { return columns[name].values; }
};

void set_scores(Workspace& work, Draft& draft, Name name, const Reals& scores);

// Orders the states and edges for both sweeps. Levels count over the whole batch and rise along every edge.
// The start is alone in its item's first, the end in its last, and -1 keeps a state out of the sweeps.
void plan_sweeps(Workspace& work, Draft& draft, Ints state_levels, const Lists& item_levels);

// Claims on cells. Frames count over the whole batch, and -1 claims none.
struct Claims {
  Ints frames;
  Ints pdfs;
  Ints phones;              // may be empty
  int32_t least_phone = 0;  // or less
};

struct Cells {
  Array<int32_t> of_claim;
  Array<int32_t> claims;  // listed by cell
  Array<int32_t> ends;    // of those lists
};

// Sets the cells' table and what they are. It waits for their number.
Cells list_cells(Workspace& work, Draft& draft, const Claims& claims);

// For lattices whose edges have at most one frame, and so one claim: every cell is a piece. Sets all links.
void link_single_frames(Workspace& work, Draft& draft, const Claims& claims);

// Where the outer lists' entries end among those of the inner ones, `each` of which make one entry.
Lists nested_lists(Workspace& work, const Lists& outer, const Lists& inner, int32_t each = 1);

// What a batch's tensors are made from, besides the records.
struct Summary {
  Facts facts;
  int32_t rows[kBatchTables];

  TORCHEXT_HD static Summary of(const Header& header) {
    Summary summary{header.facts, {}};
    for (int table = 0; table < kBatchTables; ++table) summary.rows[table] = header.rows[table];
    // Pieces that are just the cells need no values of their own, so a batch of such skips their passes.
    if (header.columns[kSlotCell].step != 0) summary.rows[kPieces] = 0;
    return summary;
  }
};

// Writes the records, side by side, into what allocate(words) gives, and sets their table. It waits.
void pack(Workspace& work, Draft& draft, const std::function<uint32_t*(int64_t)>& allocate);

}  // namespace torchext::lattice
