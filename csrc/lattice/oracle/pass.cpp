// A node's row holds, for each j, the least distance to the reference's first j words, minus j. Leaving out a
// word of the reference then costs nothing, which makes it a prefix minimum. A long reference is taken in
// strips, each of which begins with the last column of the one before.
#include "lattice/oracle/oracle.h"
#include "lattice/skeleton/crew.h"
#include "lattice/skeleton/skeleton.h"

namespace torchext::lattice {
namespace {

// Rows are as wide as fits in so many cells, but no narrower than the next.
constexpr int64_t kRoom = int64_t{1} << (kOnGpu ? 26 : 22);
constexpr int64_t kLeastWidth = kOnGpu ? 16 : 64;

}  // namespace

void find_oracle_errors(Workspace& work, const Batch& batch, const OracleParams& p) {
  const Skeleton skeleton = bare_skeleton(work, batch);
  const int64_t most_nodes = larger(skeleton.nodes.size, 1);
  const int64_t cells =
      most_nodes * smaller(larger(kRoom / most_nodes, kLeastWidth), p.references.sizes[1] + 1);
  int32_t* rows = work.allocate<int32_t>(cells);
  for_each_crew(
      TORCHEXT_LAMBDA(int32_t item) {
        const int64_t length = p.lengths(item);
        const bool fits = in_range(length, p.references.sizes[1] + 1);
        if (!fits || !skeleton.has_path(item)) {
          if (crew_member() != 0) return;
          if (!fits) p.faults.report(1, item, 0, length);
          p.errors[item] = fits ? length : kInvalidInteger;
          return;
        }
        const int64_t stride = cells / skeleton.item_nodes[skeleton.items() - 1].end;
        int32_t width = 0;
        int64_t done = 0;
        const auto fill = [&](int32_t index) {
          const Node node = skeleton.nodes.data[index];
          int32_t* row = rows + (index * stride);
          if (node.is_start()) {
            for (int32_t j = own_lane(); j < width; j += kLanes) row[j] = 0;
            return;
          }
          const int32_t* from = rows + (node.first.node * stride);
          if (node.is_merge()) {
            const int32_t* other = rows + (node.second.node * stride);
            return walk_row(
                {0, width}, [&](int32_t j) { return smaller(from[j], other[j]); },
                [&](int32_t j, int32_t value, bool own) {
                  if (own) row[j] = value;
                });
          }
          int32_t least = done == 0 ? from[0] + 1 : row[stride - 1];
          sync_squad();
          if (own_lane() == 0) row[0] = least;
          const auto arriving = [&](int32_t j) {
            const int32_t matches = p.references(item, done + j - 1) == node.first.word ? 1 : 0;
            return smaller(from[j - 1] - matches, from[j] + 1);
          };
          walk_row({1, width}, arriving, [&](int32_t j, int32_t value, bool own) {
            value = least_so_far(value, least);
            if (own) row[j] = value;
          });
        };
        do {
          width = static_cast<int32_t>(smaller(stride, length - done + 1));
          skeleton.each_level(item, kForward, [&](const Range& nodes) { share_among_squads(nodes, fill); });
          done += width - 1;
        } while (done < length);
        if (crew_member() == 0)
          p.errors[item] = length + rows[(skeleton.ends[item].node * stride) + width - 1];
      },
      batch.items, work.queue());
}

}  // namespace torchext::lattice
