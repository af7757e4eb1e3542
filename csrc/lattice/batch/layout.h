// The tables of a lattice batch. Every index counts over the whole batch, and -1 means none.
//
//   cell   a distinct (frame, pdf, phone) of one lattice. Cells are sorted in that order.
//   piece  a stretch of frames with a cell for each, which many edges share. An edge is a list of pieces.
//   node   a state that lies on a complete path, as one of the two sweeps sees it. An item has its forward
//          nodes, from the start to the end, then its backward nodes, from the end to the start.
//   arc    an edge as one sweep sees it. A node's incoming arcs are consecutive.
//   round  consecutive nodes that do not depend on one another, few enough for one GPU block.
//
// Both links (edge to piece, piece to cell) are stored in both directions. Sums over them then need no
// atomics, and come out the same every time.
#pragma once

#include <array>

#include "core/views.h"

namespace torchext::lattice {

// A table is an int32 tensor [columns, rows].
enum Table : int8_t {
  kItems,
  kEdges,
  kNodes,
  kRounds,
  kPieces,
  kUses,
  kSlots,
  kHolders,
  kCells,
  kFrames,
  kUnits,    // word lattices only: a row for each piece
  kOptions,  // word lattices only: a row for each frame and HMM state of each piece
  kArcs,     // rows that are counted but have no columns
  kTableCount,
  kNoTable = -1,
};
constexpr int kLatticeTables = kUnits;

// A column whose name ends in End holds the ends of consecutive lists.
enum Column : int8_t {
  kItemFrameEnd,
  kItemEdgeEnd,
  kItemNodeEnd,
  kItemForwardRoundEnd,
  kItemRoundEnd,
  kEdgeSourceNode,  // forward; like the next three, -1 for a dead edge
  kEdgeTargetNode,  // backward
  kEdgeForwardArc,
  kEdgeBackwardArc,
  kEdgeWord,
  kEdgeUseEnd,
  kNodeArcEnd,
  kRoundFirstNode,
  kRoundShape,
  kPieceSlotEnd,
  kPieceUserEnd,
  kUsePiece,     // listed by edge
  kUserEdge,     // listed by piece
  kSlotCell,     // listed by piece
  kHolderPiece,  // listed by cell
  kCellFrame,
  kCellPdf,
  kCellPhone,
  kCellHolderEnd,
  kFrameCellEnd,
  kUnitMatrix,  // where its HMM's transitions begin
  kUnitStates,
  kUnitOptionEnd,
  kOptionCell,
  kOptionHolder,
  kColumnCount,
};

struct ColumnSpec {
  Table table;
  Table points_into;  // whose earlier rows concatenation adds to the values
};

constexpr std::array<ColumnSpec, kColumnCount> kColumns = {{
    {kItems, kFrames},  {kItems, kEdges},   {kItems, kNodes},   {kItems, kRounds},   {kItems, kRounds},
    {kEdges, kNodes},   {kEdges, kNodes},   {kEdges, kArcs},    {kEdges, kArcs},     {kEdges, kNoTable},
    {kEdges, kUses},    {kNodes, kArcs},    {kRounds, kNodes},  {kRounds, kNoTable}, {kPieces, kSlots},
    {kPieces, kUses},   {kUses, kPieces},   {kUses, kEdges},    {kSlots, kCells},    {kHolders, kPieces},
    {kCells, kFrames},  {kCells, kNoTable}, {kCells, kNoTable}, {kCells, kHolders},  {kFrames, kCells},
    {kUnits, kNoTable}, {kUnits, kNoTable}, {kUnits, kOptions}, {kOptions, kCells},  {kOptions, kHolders},
}};

// How many of a table's columns come before `column`; by default, all of them.
constexpr int columns_in(Table table, int column = kColumnCount) {
  int count = 0;
  for (int other = 0; other < column; ++other) count += kColumns[other].table == table ? 1 : 0;
  return count;
}

// The positions in LatticeBatch.tensors() that follow the tables. The last four are [n + kSizeBias, 0].
enum Extra : int8_t {
  kEdgeScores = kLatticeTables,  // float64 [2, edges]: graph scores, then stored acoustic scores
  kPieceScores,                  // float64 [pieces]: HMM transition scores; empty unless aligned
  kLongest,                      // frames of the longest lattice
  kMostWords,                    // on any path
  kPdfCount,                     // the largest pdf + 1
  kHasPhones,
  kLatticeTensors,
  // A word batch goes on:
  kUnitTable = kLatticeTensors,
  kOptionTable,
  kTransitions,  // float64: the HMMs' log transition matrices, each (states + 2) x (states + 2)
  kWordTensors,
};

// The phone of cells that are never correct: those of an edge that is one silence model.
constexpr int32_t kAlwaysWrong = -2;

// A GPU lane takes up to kArcsPerLane of a node's arcs, so a node gets 1, 4 or 32 lanes by its degree.
// A round lists its wide nodes, then the medium ones, then the narrow ones.
constexpr int kRoundLanes = 256;
constexpr int kArcsPerLane = 4;
constexpr int kMediumLanes = 4;
constexpr int kWideLanes = 32;

struct RoundShape {
  int32_t wide = 0;
  int32_t medium = 0;
  int32_t narrow = 0;

  TORCHEXT_HD int32_t lanes() const { return (wide * kWideLanes) + (medium * kMediumLanes) + narrow; }
  TORCHEXT_HD int32_t pack() const { return wide | (medium << 8) | (narrow << 16); }
  TORCHEXT_HD static RoundShape unpack(int32_t bits) {
    return {bits & 0xff, (bits >> 8) & 0xff, (bits >> 16) & 0xfff};
  }
};

// What kernels see, a group for each table.
struct Items {
  Lists frames;
  Lists edges;
  Lists nodes;
  Lists rounds;
  Array<const int32_t> forward_round_end;

  TORCHEXT_HD int32_t count() const { return frames.ends.size; }
};

struct Edges {
  Array<const int32_t> source_node;
  Array<const int32_t> target_node;
  Array<const int32_t> forward_arc;
  Array<const int32_t> backward_arc;
  Array<const int32_t> word;
  Array<const double> graph_score;
  Array<const double> stored_score;

  TORCHEXT_HD int32_t count() const { return word.size; }
};

struct Rounds {
  Array<const int32_t> first_node;
  Array<const int32_t> shape;
};

struct Cells {
  Array<const int32_t> frame;
  Array<const int32_t> pdf;
  Array<const int32_t> phone;

  TORCHEXT_HD int32_t count() const { return pdf.size; }
};

// For each row of one table, a list of rows of another.
struct Links {
  Lists lists;
  Array<const int32_t> entries;

  TORCHEXT_HD int32_t count() const { return lists.ends.size; }
};

struct Batch {
  Items items;
  Edges edges;
  Lists node_arcs;
  Rounds rounds;
  Cells cells;
  Lists frame_cells;
  Links edge_pieces;
  Links piece_edges;
  Links piece_cells;
  Links cell_pieces;
  Array<const double> piece_scores;
  int64_t longest = 0;
  int64_t most_words = 0;
  int64_t pdf_count = 0;
  bool has_phones = false;
};

}  // namespace torchext::lattice
