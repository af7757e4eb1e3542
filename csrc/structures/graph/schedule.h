// A graph of middling size, laid out for graph/resident, where one block of threads sweeps all of it.
//
// A class is the states that have the same leaving arcs and final scores, and so the same future. A port is
// a class with a pdf by which it is entered. Arcs then lead from classes to ports, and a frame's scores apply
// to ports. A block keeps one array of values: the ports', and then the classes'.
//
// Each stage of a frame is a set of lists, which are cut into tiles. A warp takes one tile at a time, and
// 1, 2, 4 ... neighbouring lanes share each of its lists.
#pragma once

#include "core/portable.h"

namespace torchext::graph {

constexpr int kTileLanes = 32;
constexpr int kScheduleWarps = 24;  // with more, a thread has too few registers
// No score in a graph with a schedule is larger, or NaN.
constexpr double kLargestScheduledScore = 13;

enum Stage : int8_t {
  kLeaving,   // each class's arcs
  kPdfs,      // each segment's ports. Lane l of row r is port 32 r + l
  kEntering,  // each port's arcs
  kMembers,   // each class's ports, as arcs that score 0
  kStages
};

constexpr uint16_t kNowhere = 0xffff;

struct alignas(16) Tile {
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t lanes = 1;                // of a list
  int32_t next = -1;                // the same warp's next tile, a later one
  uint16_t lists[kTileLanes] = {};  // the value or the segment that a lane works for, or kNowhere
};

// Two arcs for each lane. Those that pad a list score -inf.
struct ArcRow {
  struct alignas(16) Pair {
    double of[2];
  } weights[kTileLanes];
  uint32_t others[kTileLanes];  // the two values that they read, in 16 bits each
};

// Multiples of kTileLanes, or all 0 for a graph without a schedule.
struct ScheduleSizes {
  int32_t rows = 0;
  int32_t tiles = 0;
  int32_t ports = 0;
  int32_t classes = 0;

  TORCHEXT_HD int32_t values() const { return ports + classes; }

  // The sizes travel as the digits of one number below 2^28, and must stay below these.
  static constexpr int32_t kLimits[] = {4096, 1024, 8192, 8192};

  // 0 for sizes that are too large.
  int64_t packed() const {
    int64_t number = 0;
    const int32_t sizes[] = {rows, tiles, ports, classes};
    for (int i = 3; i >= 0; --i) {
      if (sizes[i] >= kLimits[i]) return 0;
      number = ((number * kLimits[i]) + sizes[i]) / kTileLanes;
    }
    return number;
  }
  static ScheduleSizes unpacked(int64_t number) {
    int32_t sizes[4] = {};
    for (int i = 0; i < 4; ++i) {
      sizes[i] = static_cast<int32_t>(number * kTileLanes % kLimits[i]);
      number = number * kTileLanes / kLimits[i];
    }
    return {sizes[0], sizes[1], sizes[2], sizes[3]};
  }
};

struct Schedule : ScheduleSizes {
  // The leaving arcs, from the shortest tile to the longest; the entering ones the other way; the members. So
  // each direction finds at its own end the rows that gain most from fast memory.
  ArcRow* arcs = nullptr;
  Tile* tile_list = nullptr;
  int32_t* first_tiles = nullptr;  // [stage, warp]
  // [direction, port]: exp(final) of its class, and the sum of exp(initial + score) over its arcs.
  double* starts = nullptr;
  double* masses = nullptr;        // [direction]: the sums of exp(initial + final), and of exp(initial)
  double* best_finals = nullptr;   // [class]
  uint16_t* owners = nullptr;      // [port]: its class's value. Padding has a last class, with no future
  uint16_t* classes_of = nullptr;  // [state]

  // Lays the arrays out from an address that is aligned to 16 bytes, if one is given. Returns their bytes.
  int64_t place(char* memory, int64_t states) {
    int64_t bytes = 0;
    const auto add = [&]<class T>(T*& array, int64_t count) {
      if (memory != nullptr) array = reinterpret_cast<T*>(memory + bytes);
      bytes += divide_up(count * int64_t{sizeof(T)}, 16) * 16;
    };
    add(arcs, rows);
    add(tile_list, tiles);
    add(first_tiles, int64_t{kStages} * kScheduleWarps);
    add(starts, 2 * int64_t{ports});
    add(masses, 2);
    add(best_finals, classes);
    add(owners, ports);
    add(classes_of, states);
    return bytes;
  }
};

}  // namespace torchext::graph
